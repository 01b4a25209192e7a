"""A tier's own instance of its rule, which lasts from round to round."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from flwr.serverapp.strategy import Strategy

from ..errors import RoundError
from ..messaging import Arrays, ModelSpec
from ..rules import Shares, Stateful, Vector, aggregate_with_stats, name_of, traits
from ..rules.filters import Chain, Filter, counts_after, steps_of
from ..rules.means import Mean, WeightedMean
from ..rules.traits import AnyRule
from ..state import RoundState, offers_state
from .flower_rule import FlowerAdapter
from .update import Step, Task, Update


class TierRule:
    """Any filters and then a rule or a Flower strategy, applied to one tier's updates.

    With ``samples``, the Flower strategy also chooses among the children, and may send each a
    model of its own.
    """

    def __init__(self, tier: str, rule: AnyRule, seed: int, *, samples: bool = False) -> None:
        self.given, self._samples = rule, samples
        self.steps = [_instance_for(tier, step, seed) for step in steps_of(rule)]
        last = self.steps[-1]
        self.adapter = FlowerAdapter(last, tier, seed) if isinstance(last, Strategy) else None
        self.is_running_mean = type(rule) in (Mean, WeightedMean)  # a subclass is any other rule
        self.is_weighted = type(rule) is WeightedMean

    @property
    def is_robust(self) -> bool:
        """Whether the rule may withstand bad updates. Flower's averaging strategies do not."""
        averages = isinstance(self.given, Strategy) and self.allowed(3) is None
        return not (averages or traits.is_mean(self.given))

    def allowed(self, updates: int) -> int | None:
        """Return how many bad ones among so many updates the rule withstands, if it says."""
        return traits.allowed(Chain(tuple(self.steps)), updates)

    def trimmed(self, updates: int) -> int | None:
        """Return how many of so many values the rule cuts from each end, if it is of that kind."""
        return traits.trimmed(Chain(tuple(self.steps)), updates)

    def for_sample(self, sampled: int) -> Self:
        """Return the rule for a step that sampled so many children. It shares this one's state."""
        fixed = copy.copy(self)
        fixed.steps = list(steps_of(traits.for_sample(Chain(tuple(self.steps)), sampled)))
        fixed.adapter = self.adapter if isinstance(fixed.steps[-1], Strategy) else None
        return fixed

    def spare(self) -> Self:
        """Return a copy whose calls leave this one's state as it is."""
        spare = copy.copy(self)
        spare.steps = [copy.deepcopy(s) if _may_hold_state(s) else s for s in self.steps]
        spare.adapter = copy.copy(self.adapter)
        if spare.adapter:
            spare.adapter.strategy = spare.steps[-1]
        return spare

    def tasks_for(
        self,
        sample: Sequence[Any],
        config: Mapping[str, Any],
        step: Step,
        model: Arrays,
        spec: ModelSpec,
    ) -> list[Task]:
        """Begin a step, and return the children's tasks with whatever a Flower strategy adds."""
        if not self.adapter:
            return [Task(child, model, config) for child in sample]
        if not self._samples:
            self.adapter.disable_sampling()
        ids = {child.name: child.id for child in sample}
        requests = self.adapter.configure("train", step.number, model, spec, ids, {})
        tasks = []
        for child in sample:
            entries, arrays = requests.get(child.name, ({}, None))
            if not self._samples:
                tasks.append(Task(child, model, {**config, **entries}))
            elif child.name in requests:
                tasks.append(Task(child, model | arrays if arrays else model, entries))
        return tasks

    def combine(
        self, spec: ModelSpec, base: Vector, models: list[Vector], senders: Sequence[Update]
    ) -> tuple[Vector | None, Shares | None]:
        """Return the change that the rule makes of ``models``, a list that it uses up."""
        *filters, last = self.steps
        counts: Sequence[float] = [sender.weight for sender in senders]
        shares: list[Shares | None] = []
        if filters or not self.adapter:
            for k in range(len(models)):  # one at a time, so that memory holds each once
                models[k] = _difference(models[k], base)
        for step in filters:
            after = counts_after(step, counts)
            result, left_out = _call("filter", step, models, counts)
            if not isinstance(result, Sequence | np.ndarray) or len(result) != len(after):
                raise RoundError(f"the filter {name_of(step)} must return {len(after)} updates")
            models[:], counts = [_checked("filter", step, each, base) for each in result], after
            shares.append(left_out)
        if not self.adapter:
            result, left_out = _call("rule", last, models, counts)
            return _checked("rule", last, result, base), self._left_out([*shares, left_out])
        if filters:
            models[:] = [np.add(base, update) for update in models]
        # A bucket goes by the name of one of the senders.
        senders = [s._replace(weight=n) for s, n in zip(senders, counts, strict=False)]
        model = self.adapter.combine(models, senders, spec)
        return None if model is None else model - base, self._left_out(shares)

    def _left_out(self, shares: list[Shares | None]) -> Shares | None:
        """Combine what each step left out, as far as an update is still one sender's."""
        kept = None
        for step, left_out in zip(self.steps, shares, strict=False):
            if left_out is not None:
                kept = (1 - left_out) * (1 if kept is None else kept)
            if not (isinstance(step, Filter) and step.keeps_senders):
                break
        return None if kept is None else 1 - kept


class Rules(dict[str, TierRule]):
    """The rules of a process's tiers, by the tier's name."""

    def of(
        self, tier: str, rule: AnyRule, state: RoundState, seed: int, *, samples: bool = False
    ) -> TierRule:
        """Return a tier's instance of a rule. A new one gets the state that was saved for it."""
        if tier not in self or self[tier].given is not rule:
            self[tier] = TierRule(tier, rule, seed, samples=samples)
            for place, step in enumerate(self[tier].steps):
                state.restore(f"{tier}/{place}", step)
        return self[tier]

    def save(self, state: RoundState) -> None:
        """Put the state of each rule into ``state``."""
        for tier, rule in self.items():
            for place, step in enumerate(rule.steps):
                state.save(f"{tier}/{place}", step)


def _instance_for(tier: str, step: Any, seed: int) -> Any:
    if isinstance(step, Stateful):
        return step.for_tier(tier, seed)
    return copy.deepcopy(step) if tier != "cloud" and _may_hold_state(step) else step


def _may_hold_state(step: object) -> bool:
    return isinstance(step, Strategy) or offers_state(step) or hasattr(step, "one_for_each_tier")


def _difference(model: Vector, base: Vector) -> Vector:
    with np.errstate(over="ignore"):
        update = model - base
    is_finite = np.isfinite(update).all()  # two float32s can differ by more than a float32
    return update if is_finite else np.subtract(model, base, dtype=np.float64)


def _call(
    kind: str, step: Any, updates: list[Vector], counts: Sequence[float]
) -> tuple[object, Shares | None]:
    try:
        return aggregate_with_stats(step, list(updates), counts)
    except Exception as error:
        raise RoundError(f"the {kind} {name_of(step)} raised {error!r}") from error


def _checked(kind: str, step: object, result: object, base: Vector) -> Vector:
    try:
        update = np.asarray(result)
    except ValueError:  # a ragged list
        update = np.asarray(result, object)
    if update.shape != base.shape or update.dtype.kind not in "fiu":
        raise RoundError(
            f"the {kind} {name_of(step)} returned {update.dtype} of shape {update.shape}, "
            f"not floats of shape {base.shape}"
        )
    return update

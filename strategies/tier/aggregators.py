"""An aggregator takes one step's updates as they come, and is all that the tier learns of them."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import BadReplyError, RoundError
from ..messaging import Arrays
from ..messaging.arrays import Checked
from ..report import Aggregation, Failure, Place, Suspect
from ..rules import Vector, name_of
from ..rules.means import Mean
from ..rules.traits import is_mean, updates_needed
from .checked import CheckedSum
from .children import Children
from .payloads import Reducer
from .rule import TierRule
from .update import MODEL, NoUpdate, Step, Task, Update

SUSPICIOUS_GROWTH = 1000


class Aggregate(NamedTuple):
    """The result of one step. Without ``changes`` the tier skips it.

    Attributes
    ----------
    changes
        The combined change of each payload.
    integers
        The model's new integer arrays.
    senders
        The updates that entered the changes, without their arrays.
    size
        The samples of all the tier's children, if that is known.
    lost
        Whether faults caused a skip. They did not if the children that abstained would have
        been enough.
    """

    place: Place
    changes: Mapping[str, Vector] = {}
    integers: Mapping[str, Any] = {}
    senders: Sequence[Update] = ()
    size: float = 0
    lost: bool = False


class Aggregator(ABC):
    """Aggregates the updates of ``children`` in one step, which starts from ``model``.

    ``rule`` returns the tier's rule, which a strategy's hook may replace until updates arrive.
    """

    def __init__(
        self, children: Children, rule: Callable[[], TierRule], step: Step, model: Arrays
    ) -> None:
        self._children, self._current_rule, self._step, self._model = children, rule, step, model
        self._context, self._place = children.context, children.place(step)
        self._report, self._busy = self._context.report, 0

    def tasks_for(self, sample: Sequence[Any], config: Mapping[str, Any]) -> list[Task]:
        """Return the task of each sampled child."""
        self._busy = max(0, self._children.sample_size - len(sample))
        rule, spec = self._current_rule(), self._context.spec
        return rule.tasks_for(sample, config, self._step, self._model, spec)

    @abstractmethod
    def add(self, update: Update | NoUpdate) -> None:
        """Take a child's update, or its failure."""

    @property
    def is_full(self) -> bool:
        """Whether the step ends now, without the children that have not answered."""
        return False

    @abstractmethod
    def finish(self) -> Aggregate:
        """Return the step's result."""


class RuleAggregator(Aggregator):
    """Has each payload's reducer combine a quorum of updates, and reports what it does."""

    def __init__(
        self,
        children: Children,
        rule: Callable[[], TierRule],
        quorum: int,
        step: Step,
        model: Arrays,
    ) -> None:
        super().__init__(children, rule, step, model)
        self._quorum, self._options = quorum, self._context.options
        self._senders: list[Update] = []
        self._integers: list[Arrays] = []
        self._abstentions = self._failures = 0

    def add(self, update: Update | NoUpdate) -> None:
        if isinstance(update, NoUpdate):
            self._failures += 1
            self._report.failures.append(Failure(self._place, *update))
            return
        update = self._children.screened(self._place, update)
        try:
            if update.weight:
                self._accept(update)
        except BadReplyError as fault:
            self.add(NoUpdate(update.sender, str(fault)))
            return
        self._abstentions += not update.weight
        self._children.record(self._place, update)

    def finish(self) -> Aggregate:
        updates, too_few = len(self._senders), self._options.too_few
        replies = updates + self._abstentions
        sampled = replies + self._failures + self._busy
        if self._quorum > 1 and replies < self._quorum:
            return self._skip(f"below its quorum ({replies} of {self._quorum} replies)", lost=True)
        rule = self._rule if updates == sampled else self._rule.for_sample(sampled)
        if updates < (needed := updates_needed(self._rule.given, sampled)):
            why = self._why_too_few(needed)
            if updates and too_few == "error":
                raise RoundError(f"{self._place}: {why}, and too-few is 'error'")
            if not (updates and too_few == "mean"):
                return self._skip(why, lost=replies < (1 if too_few == "mean" else needed))
            self._note(f"{why}; took their plain mean instead")
            rule = TierRule(self._place.tier, Mean(), self._options.seed)
        reduced = {name: each.finish(rule, self._senders) for name, each in self._reducers.items()}
        self._report.suspects += [Suspect(self._place, *each) for each in self._suspects()]
        change, left_out = reduced[MODEL]
        if change is None or not np.isfinite(change).all():
            fault = "is no model" if change is None else "has non-finite values"
            return self._skip(f"the rule's output {fault} ({name_of(rule.given)})", lost=True)
        shares = None
        if left_out is not None:
            pairs = zip(self._senders, left_out.round(4).tolist(), strict=True)
            shares = {update.sender: share for update, share in pairs}
        done = Aggregation(self._place, updates, rule.trimmed(updates), shares)
        self._report.aggregations.append(done)
        changes = {name: change for name, (change, _) in reduced.items() if change is not None}
        size = self._children.size()
        return Aggregate(self._place, changes, self._lower_medians(), self._senders, size)

    def _suspects(self) -> list[tuple[str, str]]:
        """Return who has failed a check, and why."""
        checked = (each for each in self._reducers.values() if isinstance(each, CheckedSum))
        return [suspect for each in checked for suspect in each.suspects.items()]

    def _accept(self, update: Update) -> None:
        self._require_plausible(update)
        with np.errstate(over="ignore", invalid="ignore"):  # the result is checked
            for name, arrays in update.payloads.items():  # only the model, which is first, can fail
                self._reducers[name].add(arrays, update.weight)
        model = update.payloads[MODEL]
        self._integers.append({n: model[n].copy() for n in self._context.spec.integers})
        carried: dict[str, Arrays] = {name: {} for name in update.payloads}
        self._senders.append(Update(update.sender, update.weight, update.metrics, carried))

    def _require_plausible(self, update: Update) -> None:
        """Under a mean, refuse finite values that would overflow in any model that they enter."""
        if not (growth := self._options.limits.growth) or not is_mean(self._rule.given):
            return
        model, usual = update.payloads[MODEL], SUSPICIOUS_GROWTH * self._scale
        if isinstance(model, Checked) and model.norm < usual:
            return
        if (largest := _largest_value(model)) > usual:
            found = f"values up to {largest:.3g}, where the model's end at {self._scale:.3g}"
            if largest > growth * self._scale:
                raise BadReplyError(f"it has {found}")
            self._note(f"{update.sender} sent {found}")

    @functools.cached_property
    def _rule(self) -> TierRule:
        return self._current_rule()

    @functools.cached_property
    def _reducers(self) -> dict[str, Reducer]:
        payloads = self._children.payloads.items()
        return {name: payload.reducer(self._rule, self._model) for name, payload in payloads}

    @functools.cached_property
    def _scale(self) -> float:
        return max(1.0, _largest_value(self._model))

    def _lower_medians(self) -> Arrays:
        middle = (len(self._integers) - 1) // 2
        return {
            name: np.asarray(np.sort([each[name] for each in self._integers], axis=0)[middle])
            for name in self._context.spec.integers
        }

    def _why_too_few(self, needed: int) -> str:
        updates = len(self._senders)
        why = f"too few updates for the rule ({updates} of {needed})" if updates else "no update"
        if self._abstentions:
            why += f", as {self._abstentions} abstained with 0 examples to train on"
        return why

    def _skip(self, why: str, *, lost: bool) -> Aggregate:
        self._note(f"{why}; its model is unchanged")
        return Aggregate(self._place, size=self._children.size(), lost=lost)

    def _note(self, text: str) -> None:
        self._report.notes.append(f"{self._place}: {text}")


def _largest_value(arrays: Arrays) -> float:
    floats = (each for each in arrays.values() if each.dtype.kind == "f" and each.size)
    return max((max(float(each.max()), -float(each.min())) for each in floats), default=0.0)

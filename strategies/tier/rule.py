"""A tier's own instance of its rule, which lasts from round to round."""

import copy
from typing import Any

from flwr.serverapp.strategy import Strategy

from ..adapters.flower import FlowerAdapter
from ..messaging import Arrays, ModelSpec
from ..rules import Stateful, Vector
from ..rules.filters import steps_of
from ..rules.means import Mean, WeightedMean
from ..rules.traits import AnyRule
from .aggregators import Aggregator, Buffered, RunningMean
from .options import Options
from .rule_state import load_state, offers_state, save_state


class TierRule:
    """The rule of one tier. An edge gets a copy of any step that may hold state."""

    def __init__(self, tier: str, rule: AnyRule, memory: Arrays, options: Options) -> None:
        self.rule, self._tier = rule, tier
        self.steps = [_own(step, tier, options.seed) for step in steps_of(rule)]
        last = self.steps[-1]
        self.adapter = None
        if isinstance(last, Strategy):
            self.adapter = FlowerAdapter(last, tier, options.seed, options.secret_noise)
        for place, step in enumerate(self.steps):
            load_state(step, memory, f"{tier}/{place}")

    def aggregator(self, spec: ModelSpec, base: Vector) -> Aggregator:
        """Return the aggregator for one step. A subclass of a mean is called like any rule."""
        if type(self.rule) in (Mean, WeightedMean):
            return RunningMean(spec, base, weighted=type(self.rule) is WeightedMean)
        return Buffered(spec, base, self.steps, self.adapter)

    def spare(self) -> tuple[list[Any], FlowerAdapter | None]:
        """Return the steps and the adapter, as copies where a call could change their state."""
        steps = [copy.deepcopy(step) if _may_hold_state(step) else step for step in self.steps]
        if adapter := copy.copy(self.adapter):
            adapter.strategy = steps[-1]
        return steps, adapter

    def save(self, memory: Arrays) -> None:
        """Put the state of each step into ``memory``."""
        for place, step in enumerate(self.steps):
            save_state(step, memory, f"{self._tier}/{place}")


def _own(step: Any, tier: str, seed: int) -> Any:
    if isinstance(step, Stateful):
        return step.for_tier(tier, seed)
    return copy.deepcopy(step) if tier != "cloud" and _may_hold_state(step) else step


def _may_hold_state(step: object) -> bool:
    return isinstance(step, Strategy) or offers_state(step) or hasattr(step, "one_for_each_tier")

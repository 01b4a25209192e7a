"""A tier's own instance of its rule, which lasts from round to round."""

import copy

from flwr.serverapp.strategy import Strategy

from ..adapters.flower import FlowerAdapter
from ..messaging import Arrays, ModelSpec
from ..rules import Vector
from ..rules.filters import steps_of
from ..rules.means import Mean, WeightedMean
from ..rules.traits import AnyRule
from .aggregators import Aggregator, Buffered, RunningMean
from .rule_state import load_state, offers_state, save_state


class TierRule:
    """The rule of one tier. An edge gets a copy of any step that may hold state."""

    def __init__(self, tier: str, rule: AnyRule, memory: Arrays, seed: int) -> None:
        self.rule, self._tier = rule, tier
        self.steps = [
            copy.deepcopy(step) if tier != "cloud" and _may_hold_state(step) else step
            for step in steps_of(rule)
        ]
        last = self.steps[-1]
        self.adapter = FlowerAdapter(last, tier, seed) if isinstance(last, Strategy) else None
        for place, step in enumerate(self.steps):
            load_state(step, memory, f"{tier}/{place}")

    def aggregator(self, spec: ModelSpec, base: Vector) -> Aggregator:
        """Return the aggregator for one step. A subclass of a mean is called like any rule."""
        if type(self.rule) in (Mean, WeightedMean):
            return RunningMean(spec, base, weighted=type(self.rule) is WeightedMean)
        return Buffered(spec, base, self.steps, self.adapter)

    def save(self, memory: Arrays) -> None:
        """Put the state of each step into ``memory``."""
        for place, step in enumerate(self.steps):
            save_state(step, memory, f"{self._tier}/{place}")


def _may_hold_state(step: object) -> bool:
    return isinstance(step, Strategy) or offers_state(step) or hasattr(step, "one_for_each_tier")

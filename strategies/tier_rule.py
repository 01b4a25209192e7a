"""A tier's own instance of its rule, which lasts from round to round."""

import copy

from flwr.serverapp.strategy import FedAvg, Strategy

from . import rules, stock
from .aggregators import Aggregator, Collected, RunningMean
from .foreign import Foreign
from .layout import Arrays, Layout
from .rules import Rule
from .rules.filters import Chain, Filter, steps_of
from .rules.means import Mean, WeightedMean
from .state import load_state, offers_state, save_state

AnyRule = Rule | Strategy | Chain


class TierRule:
    """The rule of one tier. An edge gets a copy of any step that may hold state."""

    def __init__(self, tier: str, rule: AnyRule, memory: Arrays, seed: int) -> None:
        self.rule, self._tier = rule, tier
        self.steps = [
            copy.deepcopy(step) if tier != "cloud" and _may_hold_state(step) else step
            for step in steps_of(rule)
        ]
        last = self.steps[-1]
        self.foreign = Foreign(last, tier, seed) if isinstance(last, Strategy) else None
        for place, step in enumerate(self.steps):
            load_state(step, memory, f"{tier}/{place}")

    def aggregator(self, layout: Layout) -> Aggregator:
        """Return the aggregator for one step. A subclass of a mean is called like any rule."""
        if type(self.rule) in (Mean, WeightedMean):
            return RunningMean(layout, weighted=type(self.rule) is WeightedMean)
        return Collected(self.steps, self.foreign, layout)

    def save(self, memory: Arrays) -> None:
        """Put the state of each step into ``memory``."""
        for place, step in enumerate(self.steps):
            save_state(step, memory, f"{self._tier}/{place}")


def rule_or(name: str, rule: AnyRule | None, default: Rule) -> AnyRule:
    """Return an argument that must be a rule, or the default where there is none."""
    if rule is None:
        return default
    last = steps_of(rule)[-1]
    if isinstance(last, Filter):
        raise TypeError(f"{name} ends in a filter; add a rule to it, as in {rule!r} + Mean()")
    if isinstance(last, type) or not (callable(last) or isinstance(last, Strategy)):
        raise TypeError(
            f"{name} must be a callable (updates, counts) like Median(), or a Flower strategy "
            f"like FedAdam(), not {rule!r}"
        )
    return rule


def min_updates(rule: AnyRule) -> int:
    """Return the fewest updates that a rule of any kind works on."""
    return max(max(rules.min_updates(step), stock.min_updates(step)) for step in steps_of(rule))


def trimmed(rule: AnyRule, updates: int) -> int | None:
    """Return how many of so many values the rule cuts from each end, if it is of that kind."""
    last = steps_of(rule)[-1]
    own = getattr(last, "trimmed", None)
    return own(updates) if callable(own) else stock.trimmed(last, updates)


def is_mean(rule: AnyRule) -> bool:
    """Tell whether a rule is known to be a plain or a weighted mean."""
    return type(rule) in (Mean, WeightedMean, FedAvg)


def _may_hold_state(step: object) -> bool:
    return isinstance(step, Strategy) or offers_state(step) or hasattr(step, "one_for_each_tier")

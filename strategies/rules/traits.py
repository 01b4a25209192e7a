"""What is known of a rule of any kind: a function, a chain or a Flower strategy."""

from typing import Any

from flwr.serverapp.strategy import FedAvg, FedTrimmedAvg, Strategy

from .. import internals
from . import Rule, min_updates
from .allowance import Allowance
from .filters import Chain, Filter, steps_of
from .geometric import GeometricMedian
from .means import Mean, WeightedMean
from .trimmed import TrimmedMean

AnyRule = Rule | Strategy | Chain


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


def trimmed(rule: AnyRule, updates: int) -> int | None:
    """Return how many of so many values the rule cuts from each end, if it is of that kind."""
    last, updates = _with_inputs(rule, updates)[-1]
    own = getattr(last, "trimmed", None)
    return own(updates) if callable(own) else internals.trimmed(last, updates)


def allowed(rule: AnyRule, updates: int) -> int | None:
    """Return how many bad ones among so many updates the rule is set to withstand, if it says."""
    if is_mean(rule):
        return 0
    numbers = [_allowed_by(step, n) for step, n in _with_inputs(rule, updates)]
    return min((number for number in numbers if number is not None), default=None)


def for_sample(rule: AnyRule, sampled: int) -> AnyRule:
    """Return the rule with each fraction fixed as a count of the children that were sampled.

    Those who send no update may all be honest, so the allowance must not shrink without them.
    """
    steps = [_fixed(step, n) for step, n in _with_inputs(rule, sampled)]
    fixed: AnyRule = Chain(tuple(steps)) if isinstance(rule, Chain) else steps[0]
    return fixed


def updates_needed(rule: AnyRule, sampled: int) -> int:
    """Return the fewest updates that a tier gives the rule, of so many children.

    A rule that would withstand a bad one among them all never gets so few that it withstands none.
    """
    fixed = for_sample(rule, sampled)
    least = min_updates(fixed)
    if not allowed(rule, sampled):
        return least
    return next((n for n in range(least, sampled) if allowed(fixed, n)), max(least, sampled))


def _fixed(step: Any, sampled: int) -> Any:
    if isinstance(step, Allowance | TrimmedMean):
        return step.for_sample(sampled)
    if type(step) is FedTrimmedAvg:  # which computes the same, but takes only a fraction
        return TrimmedMean(count=trimmed(step, sampled))
    return step


def _allowed_by(step: Any, updates: int) -> int | None:
    if isinstance(step, Allowance | GeometricMedian):
        return step.allowed(updates)
    stated = trimmed(step, updates), internals.byzantine_allowance(step), getattr(step, "f", None)
    return next((number for number in stated if isinstance(number, int)), None)


def _with_inputs(rule: AnyRule, updates: int) -> list[tuple[Any, int]]:
    """Return each step of a rule, with the number of updates that reach it."""
    pairs = []
    for step in steps_of(rule):
        pairs.append((step, updates))
        updates = step.outputs(updates) if isinstance(step, Filter) else updates
    return pairs


def is_mean(rule: AnyRule) -> bool:
    """Tell whether a rule is known to be a plain or a weighted mean."""
    return type(rule) in (Mean, WeightedMean, FedAvg)

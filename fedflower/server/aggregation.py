"""The rule that a setting spells: a built-in, a plug-in or a Flower strategy, after any filters."""

from typing import Any

from flwr.serverapp.strategy import Strategy

from fedflower import strategies
from fedflower.core import registry
from fedflower.core.import_paths import is_plugin
from fedflower.core.plugins import Plugin, load
from fedflower.errors import wrong
from fedflower.strategies import base, compression, rules, tier_rule

RULES: registry.Catalogue[Any] = {
    "weighted-mean": strategies.WeightedMean,
    "mean": strategies.Mean,
    "trimmed-mean": strategies.TrimmedMean,
    "median": strategies.Median,
    "krum": strategies.Krum,
    "multi-krum": rules.krum.multi_krum,
    "geometric-median": strategies.GeometricMedian,
    "clip": strategies.Clip,
    "nnm": strategies.NearestNeighbourMixing,
}
COMPRESSORS: registry.Catalogue[compression.Compressor | None] = {
    "none": lambda: None,
    "sparsify": strategies.Sparsify,
    "stochastic-rounding": strategies.StochasticRounding,
}


def build_rule(key: str, spelling: str) -> tier_rule.AnyRule:
    """Return the rule, or the chain of filters and a rule, that the setting ``key`` spells."""
    spelt = registry.steps_of(spelling)
    *filters, last = steps = [_step(key, each) for each in spelt]
    if isinstance(last, rules.filters.Filter):
        raise wrong(key, spelling, f"a filter needs a rule after it, as in {spelling}+mean.")
    for name, step in zip(spelt, filters, strict=False):
        if not (isinstance(step, rules.filters.Filter) or (is_plugin(name) and callable(step))):
            advice = (
                f"{registry.name_of(name)} is a rule, so it must come last; filters: clip, nnm."
            )
            raise wrong(key, spelling, advice)
    return rules.filters.Chain(tuple(steps)) if filters else last


def require_enough(key: str, spelling: str, rule: tier_rule.AnyRule, updates: int, of: str) -> None:
    """Refuse a rule that needs more updates than its tier can ever have."""
    if updates >= (needed := tier_rule.min_updates(rule)):
        return
    if isinstance(rule, strategies.TrimmedMean):
        advice = f"the trim leaves nothing of {updates} updates, and needs at least {needed}. "
        advice += f"Use count={(updates - 1) // 2} or less, or raise {of}."
    else:
        advice = f"it needs {needed} updates and gets {updates}. Allow for fewer bad ones, "
        advice += f"or raise {of}."
    raise wrong(key, spelling, advice)


def require_honoured(plugin: Plugin, strategy: object) -> None:
    """Refuse a strategy that promises privacy only if clients do what ours do not."""
    if any(
        kind.__name__.startswith("DifferentialPrivacyClientSide") for kind in type(strategy).__mro__
    ):
        raise plugin.refusal("fedflower's clients do not clip; use the ServerSide wrapper.")


def _step(key: str, spelling: str) -> Any:
    if not is_plugin(spelling):
        return registry.build(key, spelling, RULES)
    plugin = load(key, spelling)
    if isinstance(plugin.target, type) and issubclass(plugin.target, base.RoundStrategy):
        raise plugin.refusal("this has tiers of its own; give it as strategy.")
    step = plugin.bound(("updates", "counts"))
    if not (callable(step) or isinstance(step, Strategy)):
        raise plugin.refusal(
            "it must be a function (updates, counts), or a flwr.serverapp.strategy."
        )
    require_honoured(plugin, step)
    return step

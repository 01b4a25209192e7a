"""From settings to a strategy's arguments: its rules, its compression and its tiers' options."""

from collections.abc import Collection
from typing import Any

from flwr.serverapp import strategy as flower

from fedflower import strategies
from fedflower.config.privacy import Gaussian, mechanism_of
from fedflower.config.secure import secure_sums_of
from fedflower.config.settings import AggregationSettings
from fedflower.core import registry
from fedflower.core.import_paths import is_plugin
from fedflower.core.plugins import Plugin, load
from fedflower.core.specs import name_of, steps_of
from fedflower.errors import setting_error
from fedflower.strategies import base, compression, messaging, rules, tier

RULES: registry.Registry[Any] = {
    "weighted-mean": strategies.WeightedMean,
    "mean": strategies.Mean,
    "trimmed-mean": strategies.TrimmedMean,
    "median": strategies.Median,
    "krum": strategies.Krum,
    "multi-krum": rules.krum.multi_krum,
    "geometric-median": strategies.GeometricMedian,
    "centred-clipping": strategies.CentredClipping,
    "caf": strategies.CAF,
    "clip": strategies.Clip,
    "arc": strategies.AdaptiveRobustClipping,
    "bucketing": strategies.Bucketing,
    "nnm": strategies.NearestNeighbourMixing,
}
FILTERS = "clip, arc, bucketing, nnm"
COMPRESSORS: registry.Registry[compression.Compressor | None] = {
    "none": lambda: None,
    "sparsify": strategies.Sparsify,
    "stochastic-rounding": strategies.StochasticRounding,
}
SCHEDULES: registry.Registry[tier.Schedule | None] = {
    "synchronous": lambda: None,
    "over-select": tier.OverSelect,
    "buffered": tier.Buffered,
}
# What the replies in a run of ours may hold.
LIMITS = messaging.Limits(1024, {"accuracy": (0, 1), "accepted": (0, 1)}, growth=1e6)


def build_rule(key: str, spec: str) -> rules.traits.AnyRule:
    """Return the rule, or the chain of filters and a rule, that the setting ``key`` names."""
    specs = steps_of(spec)
    *filters, last = steps = [_step(key, each) for each in specs]
    if isinstance(last, rules.filters.Filter):
        raise setting_error(key, spec, f"a filter needs a rule after it, as in {spec}+mean.")
    for name, step in zip(specs, filters, strict=False):
        if not (isinstance(step, rules.filters.Filter) or (is_plugin(name) and callable(step))):
            advice = f"{name_of(name)} is a rule, so it must come last; filters: {FILTERS}."
            raise setting_error(key, spec, advice)
    return rules.filters.Chain(tuple(steps)) if filters else last


def tier_options(settings: AggregationSettings, buffers: Collection[str]) -> dict[str, Any]:
    """Return the strategy's arguments that the tier above the clients works by."""
    return {
        "fraction_train": settings.fraction_sampled,
        "client_compression": registry.build(
            "client-compression", settings.client_compression, COMPRESSORS
        ),
        "edge_quorum": settings.edge_quorum,
        "too_few": settings.too_few,
        "buffers": buffers,
        "seed": settings.seed,
    }


def edge_options(settings: AggregationSettings) -> dict[str, Any]:
    """Return the further arguments of an edge, simulated or real."""
    return {
        "edge_rounds": settings.edge_rounds,
        "edge_rule": build_rule("edge-rule", settings.edge_rule),
        "edge_compression": registry.build(
            "edge-compression", settings.edge_compression, COMPRESSORS
        ),
    }


def privacy_of(settings: AggregationSettings) -> tier.Privacy | None:
    """Return what edges need to know of the setting ``privacy``."""
    if not isinstance(mechanism := mechanism_of(settings), Gaussian):
        return None
    is_repeatable = mechanism.repeatable == "yes"
    return tier.Privacy(clip=mechanism.clip, noise=mechanism.noise, repeatable=is_repeatable)


def secure_options(settings: AggregationSettings, *, deployed: bool) -> dict[str, Any]:
    """Return the strategy's argument for the setting ``secure-aggregation``, if that is on."""
    if not (sums := secure_sums_of(settings.secure_aggregation)):
        return {}
    kind = strategies.SecureAggregation if deployed else tier.SimulatedSums
    return {"secure_aggregation": kind(group=sums.group)}


def require_honoured(plugin: Plugin, strategy: object) -> None:
    """Refuse a strategy that promises privacy only if clients do what ours do not."""
    fixed = flower.DifferentialPrivacyClientSideFixedClipping
    if isinstance(strategy, fixed | flower.DifferentialPrivacyClientSideAdaptiveClipping):
        raise plugin.refusal("fedflower's clients do not clip; use the ServerSide wrapper.")


def _step(key: str, spec: str) -> Any:
    if not is_plugin(spec):
        return registry.build(key, spec, RULES)
    plugin = load(key, spec)
    if isinstance(plugin.target, type) and issubclass(plugin.target, base.RoundStrategy):
        raise plugin.refusal("this has tiers of its own; give it as strategy.")
    step = plugin.bound(("updates", "counts"))
    if not (callable(step) or isinstance(step, flower.Strategy)):
        raise plugin.refusal(
            "it must be a function (updates, counts), or a flwr.serverapp.strategy."
        )
    require_honoured(plugin, step)
    return step

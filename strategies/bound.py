"""How many bad clients two tiers of trimming are sure to withstand.

An edge that cuts b values from each end stays, in every coordinate, within its honest
clients' range until it has b + 1 bad ones. A cloud that cuts B stays within the sound edges'
range until B + 1 edges are spoiled. So it takes the sum of the B + 1 smallest b + 1 to break it.
"""

from collections.abc import Mapping
from typing import NamedTuple

from .rules import name_of
from .rules.filters import Chain, steps_of
from .rules.geometric import GeometricMedian
from .rules.krum import Krum
from .tier_rule import AnyRule, is_mean, min_updates, trimmed


class Bound(NamedTuple):
    """The bad clients that are tolerated wherever they sit, if any number is sure, in words too."""

    clients: int | None
    statement: str | None
    warnings: list[str]


def two_tier_bound(
    edge_rule: AnyRule,
    drawn: Mapping[str, int],
    cloud_rule: AnyRule | None,
    hostile_edges: int = 0,
) -> Bound:
    """Return the bound for edges that draw so many clients. Plain means get no statement."""
    sizes = sorted(drawn.values())
    tiers = [("edge", edge_rule, sizes[0])]
    tiers += [("cloud", cloud_rule, len(sizes))] if cloud_rule else []
    warnings = [
        f"the {tier} rule {name_of(rule)} trims none of {updates} updates, so it is a plain mean"
        for tier, rule, updates in tiers
        if trimmed(rule, updates) == 0
    ]
    if all(is_mean(rule) for _, rule, _ in tiers):
        return Bound(0, None, warnings)
    for _, rule, updates in tiers:
        if _cut(rule, updates) is None:
            resists = isinstance(rule, Chain) or type(steps_of(rule)[-1]) in (Krum, GeometricMedian)
            kind = "" if resists else ", as far as is known"
            text = f"No number of bad clients is sure to be tolerated: {name_of(rule)} has no"
            return Bound(None, f"{text} such bound{kind}.", warnings)
    spare = (_cut(cloud_rule, len(sizes)) or 0 if cloud_rule else 0) - hostile_edges
    if spare < 0:
        text = f"The cloud's rule does not tolerate {hostile_edges} hostile edge(s)."
        return Bound(None, text, warnings)
    breaking = sorted((_cut(edge_rule, size) or 0) + 1 for size in sizes)
    clients = sum(breaking[: spare + 1]) - 1
    beside = f" beside {hostile_edges} hostile edge(s)" if hostile_edges else ""
    text = f"Sure to tolerate {clients} bad client{'s' * (clients != 1)}{beside}, wherever they sit"
    return Bound(clients, f"{text}, while all drawn clients reply.", warnings)


def _cut(rule: AnyRule, updates: int) -> int | None:
    if is_mean(rule):
        return 0
    cut = None if isinstance(rule, Chain) else trimmed(rule, updates)
    return 0 if cut and updates < min_updates(rule) else cut  # too few fall back on a mean

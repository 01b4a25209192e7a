"""How many Byzantine clients two tiers of trimming are sure to withstand.

An edge that cuts b values from each end stays, in every coordinate, within its honest
clients' range until it has b + 1 bad ones. A cloud that cuts B stays within the honest edges'
range until B + 1 edges are spoiled. So it takes the sum of the B + 1 smallest b + 1 to break it.

Bad clients can also send nothing usable. Where that makes an edge skip the round, a median at the
cloud trims less, and fewer of them suffice.
"""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

from .. import internals
from . import name_of
from .filters import steps_of
from .traits import AnyRule, allowed, for_sample, is_mean, trimmed, updates_needed
from .trimmed import Median, TrimmedMean


class Bound(NamedTuple):
    """The bad clients that are tolerated wherever they sit, if any number is sure.

    ``clients`` holds while all of them send an update, and ``always`` whatever they do.
    """

    clients: int | None
    always: int | None
    statement: str | None
    warnings: list[str]


def two_tier_bound(
    edge_rule: AnyRule,
    sampled: Iterable[int],
    cloud_rule: AnyRule | None,
    hostile_edges: int = 0,
    *,
    edge_quorum: int = 1,
    too_few: str = "skip",
    taken: Mapping[int, int] = {},
) -> Bound:
    """Return the bound for edges that sample so many clients. Plain means get no statement.

    ``taken`` says how many of a sample of each size the rule gets, if not all.
    """
    sizes = sorted(sampled)
    tiers = [("edge", edge_rule, sizes[0])]
    tiers += [("cloud", cloud_rule, len(sizes))] if cloud_rule else []
    warnings = [
        f"the {tier} rule {name_of(rule)} trims none of {updates} updates, so it is a plain mean"
        for tier, rule, updates in tiers
        if trimmed(rule, updates) == 0
    ]
    warnings += [
        f"the {tier} rule {name_of(rule)} allows for no bad one among {updates} updates"
        for tier, rule, updates in tiers
        if allowed(rule, updates) == 0
        and trimmed(rule, updates) != 0
        and any(getattr(step, "fraction", None) for step in steps_of(rule))
    ]
    if all(is_mean(rule) for _, rule, _ in tiers):
        return Bound(0, 0, None, warnings)
    for _, rule, _ in tiers:
        if not (is_mean(rule) or _only_trims(rule)):
            text = f"No number of bad clients is sure to be tolerated: {name_of(rule)} has no"
            return Bound(None, None, f"{text} such bound.", warnings)

    def edges_to_spoil(edges: int) -> int:
        return (_cut(cloud_rule, len(sizes), edges) if cloud_rule else 0) + 1 - hostile_edges

    if edges_to_spoil(len(sizes)) < 1:
        text = f"The cloud's rule does not tolerate {hostile_edges} hostile edge(s)."
        return Bound(None, None, text, warnings)
    cuts = {size: _cut(edge_rule, size, taken.get(size, size)) for size in set(sizes)}
    clients = sum(cuts[size] + 1 for size in sizes[: edges_to_spoil(len(sizes))]) - 1

    needs, falls_back = {size: updates_needed(edge_rule, size) for size in cuts}, too_few == "mean"
    spoil = [cuts[size] + 1 for size in sizes]
    if falls_back:  # enough stay silent to force a plain mean, and one more lies
        spoil = [max(1, min(cuts[size] + 1, size - needs[size] + 2)) for size in sizes]
    silence = [size - max(edge_quorum, 1 if falls_back else needs[size]) + 1 for size in sizes]
    spoiling, silencing = (list(accumulate(sorted(each), initial=0)) for each in (spoil, silence))
    fewest = 1 if falls_back or not cloud_rule else updates_needed(cloud_rule, len(sizes))
    always = -1 + min(
        silencing[len(sizes) - edges] + spoiling[max(0, edges_to_spoil(edges))]
        for edges in range(min(fewest, len(sizes)), len(sizes) + 1)
    )

    beside = f" beside {hostile_edges} hostile edge(s)" if hostile_edges else ""
    text = f"Sure to tolerate {clients} bad client{'s' * (clients != 1)}{beside}, wherever they sit"
    text += ", while all sampled clients send an update"
    text += f"; {always} if bad ones may also send none, or NaN." if always < clients else "."
    return Bound(clients, always, text, warnings)


def _only_trims(rule: AnyRule) -> bool:
    """Tell whether a rule is one of the trims. A subclass may compute something else."""
    return type(rule) in (TrimmedMean, Median) or internals.trimmed(rule, 1) is not None


def _cut(rule: AnyRule, sampled: int, updates: int) -> int:
    if updates < updates_needed(rule, sampled):  # the tier takes a plain mean, or skips its step
        return 0
    return trimmed(for_sample(rule, sampled), updates) or 0

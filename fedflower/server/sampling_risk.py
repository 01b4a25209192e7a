"""What a run says of the chance that sampling takes a round beyond its rules' tolerance."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedflower.config.settings import USUAL_ATTACKERS, FaultSettings
from fedflower.strategies import GroupedStrategy, HierarchicalStrategy, rules, sampling, tier

allowed = rules.traits.allowed


def sampling_risk(strategy: Any, topology: tier.Topology, settings: FaultSettings) -> str | None:
    """Return a sentence, if clients are sampled for a rule that allows for some bad ones."""
    share = settings.fraction_attackers or USUAL_ATTACKERS
    if isinstance(strategy, HierarchicalStrategy):
        whose = "each edge's"
        chance = _with_edges(strategy, topology, share, settings.hostile_edges)
    else:
        whose = "the"
        chance = _from_one_pool(strategy, len(topology.clients), share, settings.edge_rounds)
    if chance is None:
        return None
    shown = "below 0.1%" if 0 < chance < 0.001 else f"of {chance:.1%}"
    return (
        f"If {100 * share:.3g}% of {whose} clients are bad, a cloud round samples more than the "
        f"rules allow for with a chance {shown}."
    )


def _with_edges(
    strategy: HierarchicalStrategy, topology: tier.Topology, share: float, hostile: int
) -> float | None:
    """Return the chance that more edges exceed their rule than the cloud's rule allows for."""
    quotas = tier.edge_quotas(strategy, topology)
    edges = [(len(pool), quotas[edge].drawn) for edge, pool in topology.edges.items()]
    at_cloud = allowed(strategy.cloud_rule, len(edges)) or 0
    at_edges = {
        size: allowed(strategy.edge_rule, strategy.updates_of(size)) or 0 for _, size in edges
    }
    if all(pool == size for pool, size in edges) or not (at_cloud or any(at_edges.values())):
        return None
    # By holding their replies back, or by being free when the honest clients are busy.
    can_gather = strategy.schedule is not None
    once = {
        (pool, size): chance_of_excess(
            pool, _bad(share, pool), [(pool if can_gather else size, at_edges[size])]
        )
        for pool, size in set(edges)
    }
    spoiled = (1 - (1 - once[e]) ** strategy.edge_rounds for e in edges[: len(edges) - hostile])
    chances = np.ones(1)  # of each number of spoiled edges
    for chance in spoiled:
        chances = np.convolve(chances, [1 - chance, chance])
    return float(chances[max(0, at_cloud - hostile + 1) :].sum())


def _from_one_pool(strategy: Any, pool: int, share: float, periods: int) -> float | None:
    """Return the chance that any group, or the only tier, exceeds its rule in some period."""
    if isinstance(strategy, GroupedStrategy):
        rule, groups, fraction = strategy.group_rule, strategy.groups, strategy.fraction_train
    else:
        rule, groups, fraction = strategy.inner, 1, getattr(strategy.inner, "fraction_train", 1.0)
    [sampled] = sampling.sample_sizes([pool], fraction)
    sizes = [(sampled + k) // groups for k in range(groups)]
    draws = [(size, allowed(rule, size) or 0) for size in sizes]
    if sizes == [pool] or not any(most for _, most in draws):
        return None
    return 1 - (1 - chance_of_excess(pool, _bad(share, pool), draws)) ** periods


def chance_of_excess(pool: int, bad: int, draws: Sequence[tuple[int, int]]) -> float:
    """Return the chance that any of some disjoint samples from one pool has too many bad clients.

    Each draw is a sample's size, and the most bad clients that it may hold.
    """
    from scipy.stats import hypergeom  # it takes half a second to import

    within = np.ones(1)  # for each number of bad clients drawn so far, without any excess
    for size, most in draws:
        left, after = bad - np.arange(len(within)), np.zeros(len(within) + most)
        for count in range(most + 1):
            chances = np.nan_to_num(hypergeom.pmf(count, pool, left, size))
            after[count : count + len(within)] += within * chances
        within, pool = after, pool - size
    return max(0.0, round(1 - float(within.sum()), 9))


def _bad(share: float, pool: int) -> int:
    return math.floor(share * pool + 0.5)

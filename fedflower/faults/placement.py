"""Which clients are attackers. A placement orders the clients, and the first ones attack."""

import math

import numpy as np
from numpy.random import Generator

from fedflower.config.settings import FaultSettings
from fedflower.core import registry
from fedflower.core.seeds import stream
from fedflower.data.dataset import Indices, class_rank
from fedflower.errors import setting_error


def spread(edge: Indices, rng: Generator) -> Indices:
    """Give each edge as nearly the same share of attackers as can be."""
    return np.lexsort((edge, (class_rank(edge, rng) + 0.5) / np.bincount(edge)[edge]))


def at_random(edge: Indices, rng: Generator) -> Indices:
    """Order the clients at random, whatever their edge."""
    return rng.permutation(len(edge))


def packed(edge: Indices, rng: Generator, *, per_edge: int | None = None) -> Indices:
    """Fill the first edge, or put ``per_edge`` there, before going on to the next."""
    if per_edge is not None and per_edge < 1:
        raise ValueError("per-edge must be 1 or more.")
    rank = class_rank(edge, rng)
    order = np.lexsort((rank, edge))
    return order if per_edge is None else order[rank[order] < per_edge]


PLACEMENTS: registry.Registry[Indices] = {"spread": spread, "random": at_random, "packed": packed}


def attackers(settings: FaultSettings, edge: Indices) -> list[int]:
    """Return the numbers of the attacking clients, given each client's edge."""
    spec, share = settings.attacker_placement, settings.fraction_attackers
    rng = stream(settings.seed, "attackers")
    order = registry.build("attacker-placement", spec, PLACEMENTS, edge, rng)
    count = math.floor(share * len(edge) + 1e-9)
    if share and not count:
        advice = f"that is none of {len(edge)} clients; use {1 / len(edge):.3g} or more."
        raise setting_error("fraction-attackers", share, advice)
    if count > len(order):
        advice = f"it has room for {len(order)} of the {count} attackers; raise per-edge."
        raise setting_error("attacker-placement", spec, advice)
    return sorted(order[:count].tolist())

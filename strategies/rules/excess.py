"""The chance that sampling gives a tier more bad clients than its rule allows for."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray


def chance_of_excess(pool: int, bad: int, draws: Sequence[tuple[int, int]]) -> float:
    """Return the chance that any of some disjoint samples from one pool has too many bad clients.

    Each draw is a sample's size, and the most bad clients that it may hold.

    >>> round(chance_of_excess(100, 20, [(10, 2)]), 3)
    0.319
    """
    if bad in (0, pool):
        return float(bool(bad) and any(size > most for size, most in draws))
    # Sampling without replacement is tossing a coin for each client, given the total.
    share, rest = bad / pool, pool - sum(size for size, _ in draws)
    within = _binomial(rest, share, min(rest, bad))
    for size, most in draws:
        within = np.convolve(within, _binomial(size, share, min(size, most)))[: bad + 1]
    if len(within) <= bad:
        return 1.0
    chance = 1 - float(within[bad] / _binomial(pool, share, bad)[bad])
    return max(0.0, round(chance, 9))


def chance_of_more_than(most: int, chances: Iterable[float]) -> float:
    """Return the chance that more than ``most`` of some independent events happen.

    >>> chance_of_more_than(1, [0.5, 0.5, 1.0])
    0.75
    """
    counts = np.ones(1)
    for chance in chances:
        counts = np.convolve(counts, [1 - chance, chance])
    return float(counts[max(0, most + 1) :].sum())


def _binomial(trials: int, share: float, most: int) -> NDArray[np.float64]:
    """Return the chances of 0 to ``most`` successes."""
    k = np.arange(most)
    steps = np.log((trials - k) / (k + 1) * share / (1 - share))
    return np.asarray(np.exp(trials * math.log1p(-share) + np.append(0, steps.cumsum())))

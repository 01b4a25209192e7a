"""What the checks share."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Sums = dict[str, Array]  # by the statistic's name; a check's input has a row for each sender

PEERS_NEEDED = 3  # for a median to be an honest sender's
MAX_SIZE, SUSPECT_SIZE = 2, 20  # times the median
MAX_DEVIATIONS = 6  # by which noise may take a count below 0
TINY = 1e-9


class Checked(NamedTuple):
    """The total of what has passed, and the reason to suspect each sender, by its row."""

    total: Sums
    suspects: dict[int, str]


def size_weights(sizes: Array, suspects: dict[int, str], noise: Array | float = 0) -> Array:
    """Return the weights that leave no sender more than twice the median size."""
    if np.count_nonzero(sizes > 0) < PEERS_NEEDED:
        return np.ones(len(sizes))
    ratios = sizes / (np.median(sizes[sizes > 0]) + noise)
    for k in np.flatnonzero(ratios > SUSPECT_SIZE):
        suspects.setdefault(int(k), f"it claims {ratios[k]:,.0f} times the median number of images")
    weights: Array = MAX_SIZE / np.maximum(ratios, MAX_SIZE)
    return weights


def cap_factors(values: Array, times: float, among: Array) -> Array:
    """Return the factors that cap each row at ``times`` the median of the rows ``among``."""
    if np.count_nonzero(among) < PEERS_NEEDED:
        return np.ones_like(values)
    limit = times * np.median(values[among], axis=0) + TINY
    factors: Array = limit / np.maximum(values, limit)
    return factors


def symmetric(half: Array, size: int) -> Array:
    """Return the symmetric matrices of which the last axis has the upper half."""
    return half.take(_places(size), axis=-1)


@functools.lru_cache(maxsize=1)
def _places(size: int) -> Array:
    places = np.zeros((size, size), np.intp)
    places[np.tri(size, dtype=bool).T] = np.arange(size * (size + 1) // 2)
    both: Array = np.maximum(places, places.T)
    return both


def upper_half(matrix: Array) -> Array:
    """Undo ``symmetric``."""
    half: Array = matrix[np.tri(len(matrix), dtype=bool).T]
    return half

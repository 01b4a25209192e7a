"""Coordinate-wise trimmed mean and median (Yin et al. 2018, arXiv 1803.01498).

Both ignore sample counts, which a Byzantine client could falsify.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from . import Shares, Vector, Verdict, WithStats, as_vectors, require_whole
from .selection import middle_mean

COORDINATES_SAMPLED = 2**14  # evenly spaced, to tell how much of each update was cut


@dataclass(frozen=True, kw_only=True)
class TrimmedMean(WithStats[Vector], stats=True):
    """For each coordinate, drop the b lowest and b highest of n values and average the rest.

    Give b as a ``count``, or as a ``fraction`` below one half, where b = floor(fraction * n)
    as in Flower and SciPy. With neither, b is a fifth of n, and at least 1 if n is 3 or more.

    >>> TrimmedMean(count=1)([np.array([x]) for x in (0.0, 1.0, 2.0, 99.0)], [1, 1, 1, 1])
    array([1.5])
    """

    count: int | None = None
    fraction: float | None = None

    def __post_init__(self) -> None:
        if self.count is not None and self.fraction is not None:
            raise ValueError("give a count or a fraction, not both.")
        if self.count is not None:
            require_whole("count", self.count, least=0)
        if self.fraction is not None and not 0 <= self.fraction < 0.5:
            raise ValueError(
                f"fraction is cut from each end, so it must be at least 0 and below 0.5, "
                f"not {self.fraction}."
            )

    @property
    def min_updates(self) -> int:
        """The fewest updates of which the trim leaves one."""
        return 2 * (self.count or 0) + 1

    def trimmed(self, updates: int) -> int:
        """Return b, the number of values cut from each end, for this many updates."""
        if self.count is not None:
            return self.count
        if self.fraction is not None:
            return int(self.fraction * updates)
        return max(1, updates // 5) if updates >= 3 else 0

    def for_sample(self, sampled: int) -> Self:
        """Return a copy that cuts as many values as this would among ``sampled`` updates."""
        fixed = copy.copy(self)
        vars(fixed).update(count=self.trimmed(sampled), fraction=None)
        return fixed

    def __call__(self, updates: Sequence[Vector], counts: Sequence[float], /) -> Vector:
        """Return the trimmed mean of the updates."""
        return _middle_mean(updates, self.trimmed(len(updates)))

    def aggregate_with_stats(
        self, updates: Sequence[Vector], counts: Sequence[float], /
    ) -> Verdict:
        """Return the result, and the share of each update's coordinates that was cut."""
        return self(updates, counts), _shares_cut(updates, self.trimmed(len(updates)))


@dataclass(frozen=True)
class Median(WithStats[Vector], stats=True):
    """For each coordinate, the middle value, or the mean of the middle two.

    >>> Median()([np.array([x]) for x in (0.0, 1.0, 99.0)], [1, 1, 1])
    array([1.])
    """

    def trimmed(self, updates: int) -> int:
        """Return the number of values cut from each end, for this many updates."""
        return (updates - 1) // 2

    def __call__(self, updates: Sequence[Vector], counts: Sequence[float], /) -> Vector:
        """Return the median of the updates."""
        return _middle_mean(updates, self.trimmed(len(updates)))

    def aggregate_with_stats(
        self, updates: Sequence[Vector], counts: Sequence[float], /
    ) -> Verdict:
        """Return the result, and the share of each update's coordinates that was cut."""
        return self(updates, counts), _shares_cut(updates, self.trimmed(len(updates)))


def _middle_mean(updates: Sequence[Vector], cut: int) -> Vector:
    vectors, dtype = as_vectors(updates)
    kept = len(vectors) - 2 * cut
    if kept < 1:
        raise ValueError(
            f"cutting {cut} from each end of {len(vectors)} updates leaves nothing; "
            f"it needs at least {2 * cut + 1}"
        )
    return middle_mean(vectors, cut, dtype)


def _shares_cut(updates: Sequence[Vector], cut: int) -> Shares:
    """Return the share of each update's coordinates that lay in the cut ends.

    Equal values at the boundary share the places that are cut, so colluders cannot hide there.
    """
    step = max(1, math.ceil(len(updates[0]) / COORDINATES_SAMPLED))
    values = np.stack([update[::step] for update in updates], axis=1)
    if not values.size:
        return np.zeros(len(updates))
    ordered, total = np.sort(values, axis=1), np.zeros(len(updates))
    for outside, edge in ((np.less, ordered[:, [cut]]), (np.greater, ordered[:, [-1 - cut]])):
        beyond, tied = outside(values, edge), values == edge
        places = (cut - beyond.sum(axis=1)) / tied.sum(axis=1)
        total += beyond.sum(axis=0) + places @ tied
    return total / len(values)

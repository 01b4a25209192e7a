"""Coordinate-wise trimmed mean and median (Yin et al. 2018, arXiv 1803.01498).

Both ignore sample counts, which a bad client could forge.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from . import Vector, as_vectors, require_finite

BLOCK_VALUES = 2**16  # values sorted at a time, so that scratch memory stays in the cache


@dataclass(frozen=True, kw_only=True)
class TrimmedMean:
    """For each coordinate, drop the b lowest and b highest of n values and average the rest.

    Give b as a ``count``, or as a ``fraction`` below one half, where b = floor(fraction * n)
    as in Flower and SciPy. With neither, the fraction is 0.2.

    >>> TrimmedMean(count=1)([np.array([x]) for x in (0.0, 1.0, 2.0, 99.0)], [1, 1, 1, 1])
    array([1.5])
    """

    count: int | None = None
    fraction: float | None = None

    def __post_init__(self) -> None:
        if self.count is None and self.fraction is None:
            object.__setattr__(self, "fraction", 0.2)
        if self.count is not None and self.fraction is not None:
            raise ValueError("give a count or a fraction, not both.")
        if self.count is not None and not (isinstance(self.count, Integral) and self.count >= 0):
            raise ValueError(f"count must be a whole number of 0 or more, not {self.count}.")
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
        return int(self.fraction * updates) if self.fraction is not None else self.count or 0

    def __call__(self, updates: Sequence[Vector], counts: Sequence[float], /) -> Vector:
        """Return the trimmed mean of the updates."""
        return _middle_mean(updates, self.trimmed(len(updates)))


@dataclass(frozen=True)
class Median:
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


def _middle_mean(updates: Sequence[Vector], cut: int) -> Vector:
    vectors, dtype = as_vectors(updates)
    kept = len(vectors) - 2 * cut
    if kept < 1:
        raise ValueError(
            f"cutting {cut} from each end of {len(vectors)} updates leaves nothing; "
            f"it needs at least {2 * cut + 1}"
        )
    result = np.empty(len(vectors[0]), dtype)
    width = max(1, BLOCK_VALUES // len(vectors))
    for start in range(0, len(result), width):
        block = np.stack([vector[start : start + width] for vector in vectors], axis=1)
        block.sort(axis=1)
        require_finite(block[:, [0, -1]])  # NaN sorts last
        shares = np.divide(block[:, cut : cut + kept], kept, dtype=np.float64)
        result[start : start + width] = shares.sum(axis=1)
    return result

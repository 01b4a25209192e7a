"""Krum and Multi-Krum (Blanchard et al. 2017, arXiv 1703.02757). Both ignore sample counts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from . import Vector, Verdict, WithStats, as_vectors, require_whole
from .geometry import squared_distances, weighted_sums


@dataclass(frozen=True, kw_only=True)
class Krum(WithStats[Vector]):
    """Average the ``keep`` updates whose n - f - 2 nearest others are closest, in squared distance.

    ``f`` is the number of Byzantine updates to allow for, and n must be at least 2f + 3. Krum
    keeps one; more is Multi-Krum, and ``None`` keeps n - f. Of equal scores, the earlier wins.

    >>> Krum(f=1)([np.array([x]) for x in (0.0, 1.0, 2.0, 4.0, 100.0)], [1] * 5)
    array([1.])
    """

    f: int = 1
    keep: int | None = 1

    def __post_init__(self) -> None:
        require_whole("f", self.f, least=0)
        if self.keep is not None:
            require_whole("keep", self.keep)

    @property
    def min_updates(self) -> int:
        """The fewest updates among which f bad ones can be outvoted and left out."""
        return max(2 * self.f + 3, (self.keep or 1) + self.f)

    def aggregate_with_stats(
        self, updates: Sequence[Vector], counts: Sequence[float], /
    ) -> Verdict:
        """Return the result, with 0 for each update that was chosen and 1 for the others."""
        vectors, dtype = as_vectors(updates)
        if (n := len(vectors)) < self.min_updates:
            raise ValueError(f"{self!r} needs at least {self.min_updates} updates, not {n}")
        nearest = np.sort(squared_distances(vectors), axis=1)[:, 1 : n - self.f - 1]
        with np.errstate(over="ignore"):
            best = np.argsort(nearest.sum(axis=1), kind="stable")[: self.keep or n - self.f]
        chosen = np.isin(np.arange(n), best)
        return weighted_sums(vectors, chosen[None] / len(best), dtype)[0], np.where(
            chosen, 0.0, 1.0
        )


def multi_krum(*, f: int = 1, keep: int | None = None) -> Krum:
    """Return Multi-Krum, which by default averages all but the f worst updates."""
    return Krum(f=f, keep=keep)

"""Krum and Multi-Krum (Blanchard et al. 2017, arXiv 1703.02757). Both ignore sample counts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from . import Vector, Verdict, WithStats, as_vectors, require_whole
from .allowance import Allowance
from .geometry import squared_distances, weighted_sums


@dataclass(frozen=True, kw_only=True, repr=False)
class Krum(Allowance, WithStats[Vector], stats=True):
    """Average the ``keep`` updates whose n - f - 2 nearest others are closest, in squared distance.

    ``f`` is the number of Byzantine updates to allow for, and n must be at least 2f + 3. Krum
    keeps one; more is Multi-Krum, and ``None`` keeps n - f. Of equal scores, the earlier wins.
    With a ``fraction``, f is floor(fraction * n), and at most what n allows.

    >>> Krum(f=1)([np.array([x]) for x in (0.0, 1.0, 2.0, 4.0, 100.0)], [1] * 5)
    array([1.])
    """

    keep: int | None = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keep is not None:
            require_whole("keep", self.keep)

    @property
    def min_updates(self) -> int:
        """The fewest updates among which f bad ones can be outvoted and left out."""
        return max(2 * (self.f or 0) + 3, (self.keep or 1) + (self.f or 0))

    def allowed(self, updates: int) -> int:
        """Return f for this many updates."""
        room = min((updates - 3) // 2, updates - (self.keep or 1))
        return max(self.f or 0, min(super().allowed(updates), room))

    def aggregate_with_stats(
        self, updates: Sequence[Vector], counts: Sequence[float], /
    ) -> Verdict:
        """Return the result, with 0 for each update that was chosen and 1 for the others."""
        vectors, dtype = as_vectors(updates)
        n, f = len(vectors), self._f_among(len(vectors))
        nearest = np.sort(squared_distances(vectors), axis=1)[:, 1 : n - f - 1]
        with np.errstate(over="ignore"):
            best = np.argsort(nearest.sum(axis=1), kind="stable")[: self.keep or n - f]
        chosen = np.isin(np.arange(n), best)
        return weighted_sums(vectors, chosen[None] / len(best), dtype)[0], np.where(
            chosen, 0.0, 1.0
        )


def multi_krum(
    *, f: int | None = None, fraction: float | None = None, keep: int | None = None
) -> Krum:
    """Return Multi-Krum, which by default averages all but the f worst updates."""
    return Krum(f=f, fraction=fraction, keep=keep)

"""CAF, the covariance-bound agnostic filter of Allouah et al. 2025. It ignores sample counts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from . import Vector, Verdict, WithStats, as_vectors
from .allowance import Allowance
from .geometry import Matrix, inner_products, weighted_sums
from .trimmed import Median


@dataclass(frozen=True, kw_only=True, repr=False)
class CAF(Allowance, WithStats[Vector]):
    """Take weight from the updates that lie far along the direction of the greatest variance.

    That repeats while more than n - 2f of the weight is left. The result is the weighted mean
    at which that variance was least. n must be at least 2f + 1.

    >>> CAF(f=1)([np.array([x]) for x in (1.0, 1.0, 1.0, 1.0, 99.0)], [1] * 5)
    array([1.])
    """

    def aggregate_with_stats(
        self, updates: Sequence[Vector], counts: Sequence[float], /
    ) -> Verdict:
        """Return the result, and how far each update's weight in it is below the largest."""
        vectors, dtype = as_vectors(updates)
        least_weight = len(vectors) - 2 * self._f_among(len(vectors))
        centre = Median()(vectors, counts)
        products = inner_products(vectors, centre)
        near = products.diagonal() < 1e300  # the others are too far to square in float64
        if not near.any():
            return centre, None
        weights = best = near.astype(np.float64)
        least_variance = np.inf
        while weights.sum() > least_weight:
            left = weights > 0
            variance, squares = _top_direction(products[np.ix_(left, left)], weights[left])
            if variance < least_variance:
                least_variance, best = variance, weights.copy()
            if not squares.any():
                break
            weights[left] *= 1 - squares / squares.max()
        return weighted_sums(vectors, best[None] / best.sum(), dtype)[0], 1 - best / best.max()


def _top_direction(products: Matrix, weights: Matrix) -> tuple[float, Matrix]:
    """Return the weighted covariance's top eigenvalue, and the squared offsets along its vector.

    Both come exactly from the n by n inner products. The offsets are right up to one factor.
    """
    shares = weights / weights.sum()
    towards = products @ shares
    centred = products - towards[:, None] - towards + shares @ towards
    if not (scale := float(np.abs(centred).max())):
        return 0.0, np.zeros(len(weights))
    centred, roots = centred / scale, np.sqrt(shares)
    values, vectors = np.linalg.eigh(roots[:, None] * centred * roots)
    return float(values[-1]) * scale, (centred @ (roots * vectors[:, -1])) ** 2

"""The geometric median, by smoothed Weiszfeld steps (Pillutla et al. 2022, arXiv 1912.13445)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from . import Vector, Verdict, WithStats, as_vectors
from .geometry import Matrix, inner_products, weighted_sums
from .trimmed import Median

MAX_STEPS = 2000
SMOOTHING = 1e-7  # of the typical distance: nothing counts as nearer than that
TOLERANCE = 1e-9


@dataclass(frozen=True)
class GeometricMedian(WithStats[Vector], stats=True):
    """The point with the least summed distance to the updates. It ignores sample counts.

    >>> corners = [np.array(x) for x in ([0.0, 0.0], [2.0, 0.0], [0.0, 2.0], [2.0, 2.0])]
    >>> GeometricMedian()(corners, [1] * 4)
    array([1., 1.])
    """

    def allowed(self, updates: int) -> int:
        """Return the most bad updates that are a minority of this many."""
        return (updates - 1) // 2

    def aggregate_with_stats(
        self, updates: Sequence[Vector], counts: Sequence[float], /
    ) -> Verdict:
        """Return the result, and how far each update's weight in it is below the largest."""
        vectors, dtype = as_vectors(updates)
        centre = Median()(vectors, counts)
        products = inner_products(vectors, centre)
        near = np.isfinite(products.diagonal())  # the others are too far to square in float64
        if not near.any():
            return centre, None
        weights = np.zeros(len(vectors))
        weights[near] = _weiszfeld(products[np.ix_(near, near)])
        return weighted_sums(vectors, weights[None], dtype)[0], 1 - weights / weights.max()


def _weiszfeld(products: Matrix) -> Matrix:
    """Return the median as weights on the points, so that no step reads the updates again."""
    lengths = np.sqrt(products.diagonal())
    typical = float(np.sort(lengths)[len(lengths) // 2])
    if not typical:  # most points lie at the centre, which is then the median
        return np.asarray((lengths == 0) / (lengths == 0).sum())
    distances = lengths.clip(min=SMOOTHING * typical)
    for _ in range(MAX_STEPS):
        weights: Matrix = 1 / distances / (1 / distances).sum()
        towards = products @ weights
        squares = products.diagonal() - 2 * towards + weights @ towards
        before, distances = distances, np.sqrt(squares.clip(min=0)).clip(min=SMOOTHING * typical)
        if np.abs(distances / before - 1).max() < TOLERANCE:
            break
    return weights

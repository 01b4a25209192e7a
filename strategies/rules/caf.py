"""CAF, the covariance-bound agnostic filter of Allouah et al. 2025. It ignores sample counts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from . import Vector, Verdict, WithStats, as_vectors
from .allowance import Allowance
from .geometry import Matrix, inner_products, weighted_sums
from .trimmed import Median


@dataclass(frozen=True, kw_only=True, repr=False)
class CAF(Allowance, WithStats[Vector], stats=True):
    """Take weight from the updates that lie far along the direction of the greatest variance.

    That repeats while more than n - 2f of the weight is left. The result is the weighted mean
    at which that variance was least. n must be at least 2f + 1.

    ``opposed="drop"`` is not in the paper. It then leaves out up to f updates whose inner product
    with that mean is negative: on non-IID data they can hide within the honest variance, and
    cancel the honest step.

    >>> CAF(f=1)([np.array([x]) for x in (1.0, 1.0, 1.0, 1.0, 99.0)], [1] * 5)
    array([1.])
    """

    opposed: Literal["keep", "drop"] = "keep"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.opposed not in ("keep", "drop"):
            raise ValueError(f"opposed must be 'keep' or 'drop', not {self.opposed!r}.")

    def aggregate_with_stats(
        self, updates: Sequence[Vector], counts: Sequence[float], /
    ) -> Verdict:
        """Return the result, and how far each update's weight in it is below the largest."""
        vectors, dtype = as_vectors(updates)
        f, centre = self._f_among(len(vectors)), Median()(vectors, counts)
        origin = np.broadcast_to(dtype.type(0), centre.shape)
        products = inner_products([*vectors, origin], centre)
        near = products.diagonal()[:-1] < 1e300  # the others are too far to square in float64
        if not near.any():
            return centre, None
        weights = _filtered(products[:-1, :-1], near.astype(np.float64), len(vectors) - 2 * f)
        if self.opposed == "drop":
            weights = _without_opposed(products, weights, f)
        left = np.flatnonzero(weights)
        [mean] = weighted_sums(
            [vectors[k] for k in left], weights[None, left] / weights.sum(), dtype
        )
        return mean, 1 - weights / weights.max()


def _filtered(products: Matrix, weights: Matrix, least_weight: float) -> Matrix:
    """Return the weights at which the greatest variance was least."""
    least_variance, best = np.inf, weights
    while weights.sum() > least_weight:
        left = weights > 0
        variance, squares = _top_direction(products[np.ix_(left, left)], weights[left])
        if variance < least_variance:
            least_variance, best = variance, weights.copy()
        if not squares.any():
            break
        weights[left] *= 1 - squares / squares.max()
    return best


def _without_opposed(products: Matrix, weights: Matrix, most: int) -> Matrix:
    """Take all weight from the ``most`` updates that point furthest against the weighted mean.

    The last row of ``products`` is the origin's.
    """
    left = np.flatnonzero(weights)
    with np.errstate(over="ignore", invalid="ignore"):
        to_origin = products[left, -1]
        plain = products[np.ix_(left, left)] - to_origin[:, None] - to_origin + products[-1, -1]
        along = plain @ weights[left]
    lowest, kept = np.argsort(along, kind="stable")[:most], weights.copy()
    kept[left[lowest[along[lowest] < 0]]] = 0
    return kept if kept.any() else weights  # a mean of 0 leaves every sign to rounding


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

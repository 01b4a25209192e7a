"""The plain means. One bad update can move either anywhere."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from . import Vector, as_vectors, require_finite


@dataclass(frozen=True)
class WeightedMean:
    """FedAvg's mean, sum(n_k u_k) / sum(n_k) (McMahan et al. 2017, arXiv 1602.05629).

    >>> WeightedMean()([np.array([1.0]), np.array([3.0])], [10, 30])
    array([2.5])
    """

    def __call__(self, updates: Sequence[Vector], counts: Sequence[float], /) -> Vector:
        """Return the mean of the updates, each weighted by its sample count."""
        vectors, dtype = as_vectors(updates)
        weights = np.asarray(counts, np.float64)
        if weights.shape != (len(vectors),):
            raise ValueError(f"{len(vectors)} updates need as many counts, not {weights.size}")
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.sum() > 0):
            raise ValueError(f"counts must be 0 or more and not all 0, not {weights.tolist()}")
        mean = np.zeros(len(vectors[0]))
        for vector, share in zip(vectors, weights / weights.sum(), strict=True):
            require_finite(vector)
            mean += np.multiply(vector, share, dtype=np.float64)
        return mean.astype(dtype)


@dataclass(frozen=True)
class Mean:
    """The uniform mean, sum(u_k) / n.

    >>> Mean()([np.array([1.0]), np.array([3.0])], [10, 30])
    array([2.])
    """

    def __call__(self, updates: Sequence[Vector], counts: Sequence[float], /) -> Vector:
        """Return the mean of the updates, ignoring their counts."""
        return WeightedMean()(updates, [1] * len(updates))

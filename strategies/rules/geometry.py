"""Distances between updates and sums of them, in float64, a block of columns at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import Vector, require_finite

BLOCK_VALUES = 2**18
Matrix = NDArray[np.float64]


def inner_products(vectors: Sequence[Vector], centre: Vector) -> Matrix:
    """Return the inner products of the vectors' differences from ``centre``.

    A centre among the honest updates keeps their products small, and so their distances exact.
    """
    products = np.zeros((len(vectors), len(vectors)))
    with np.errstate(over="ignore", invalid="ignore"):  # float64 inputs can be too far to square
        for columns, block in _blocks(vectors):
            block -= centre[columns].astype(np.float64)
            products += block @ block.T
    for suspect in np.flatnonzero(~np.isfinite(products.diagonal())).tolist():
        require_finite(vectors[suspect])
    return products


def squared_distances(vectors: Sequence[Vector]) -> Matrix:
    """Return the squared distance between each pair. What overflows is infinitely far."""
    shortest = vectors[int(np.argmin([norm(vector) for vector in vectors]))]
    products = inner_products(vectors, shortest)
    with np.errstate(over="ignore", invalid="ignore"):
        distances = products.diagonal()[:, None] + products.diagonal() - 2 * products
    distances = np.where(np.isfinite(distances), distances.clip(min=0), np.inf)
    np.fill_diagonal(distances, 0)
    return distances


def weighted_sums(vectors: Sequence[Vector], weights: Matrix, dtype: np.dtype[Any]) -> list[Vector]:
    """Return one weighted sum of the finite vectors for each row of ``weights``."""
    sums = np.empty((len(weights), len(vectors[0])), dtype)
    for columns, block in _blocks(vectors):
        sums[:, columns] = weights @ block
    return list(sums)


def norm(vector: Vector) -> float:
    """Return the Euclidean length, without overflow in the squares."""
    with np.errstate(over="ignore"):
        squares = float(np.einsum("i,i", vector, vector, dtype=np.float64, casting="unsafe"))
    if np.isfinite(squares):
        return float(np.sqrt(squares))
    require_finite(vector)
    largest = float(np.abs(vector).max())
    return largest * norm(vector / largest)


def _blocks(vectors: Sequence[Vector]) -> Iterator[tuple[slice, Matrix]]:
    width = max(1, BLOCK_VALUES // len(vectors))
    for start in range(0, len(vectors[0]), width):
        columns = slice(start, start + width)
        yield columns, np.stack([vector[columns] for vector in vectors], dtype=np.float64)

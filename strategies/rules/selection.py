"""The mean of the middle values of each coordinate, at close to the speed of memory.

Columns are taken in blocks that stay in the cache, so scratch memory does not grow with the
model. Few updates go through a network of ``minimum`` and ``maximum`` calls on whole rows;
many are transposed and sorted with NumPy's vectorised sort.
"""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from . import Vector, require_finite

LARGEST_NETWORK = 32
NETWORK_COLUMNS, SORTED_VALUES = 2**15, 2**18
VALUES_FOR_A_THREAD, MAX_THREADS = 2**21, 8


def middle_mean(vectors: Sequence[Vector], cut: int, dtype: np.dtype[Any]) -> Vector:
    """Return each coordinate's mean without its ``cut`` lowest and ``cut`` highest values."""
    result = np.empty(len(vectors[0]), dtype)
    few = len(vectors) <= LARGEST_NETWORK
    width = NETWORK_COLUMNS if few else max(1, SORTED_VALUES // len(vectors))
    blocks = [slice(start, start + width) for start in range(0, len(result), width)]
    threads = min(_cores(), MAX_THREADS, len(result) * len(vectors) // VALUES_FOR_A_THREAD)
    fill: Callable[[Sequence[slice]], None] = functools.partial(
        _by_network if few else _by_sorting, vectors, cut, result, min(width, len(result))
    )
    if threads > 1:  # NumPy releases the GIL, and no result depends on which thread made it
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(fill, (blocks[k::threads] for k in range(threads))))
    else:
        fill(blocks)
    return result


def _by_network(
    vectors: Sequence[Vector], cut: int, result: Vector, width: int, blocks: Sequence[slice]
) -> None:
    count = len(vectors)
    scratch = np.empty((count + 1, width), result.dtype)
    network, middle = _network(count, cut)
    for columns in blocks:
        block = scratch[:, : len(result[columns])]
        _gather(vectors, columns, block[:count])
        rows = list(block)
        for first, second, spare, lower, upper in network:
            if lower:
                np.minimum(rows[first], rows[second], out=rows[spare])
            if upper:
                np.maximum(rows[first], rows[second], out=rows[second])
        _average(block[middle], result[columns])


def _by_sorting(
    vectors: Sequence[Vector], cut: int, result: Vector, width: int, blocks: Sequence[slice]
) -> None:
    count = len(vectors)
    scratch = np.empty((count, width + 16), result.dtype)  # rows a power of two apart collide
    turned = np.empty((width, count), result.dtype)
    for columns in blocks:
        size = len(result[columns])
        _gather(vectors, columns, scratch[:, :size])
        turned[:size] = scratch[:, :size].T
        turned[:size].sort(axis=1)
        _average(turned[:size, cut : count - cut].T, result[columns])


def _gather(vectors: Sequence[Vector], columns: slice, block: Vector) -> None:
    np.stack([vector[columns] for vector in vectors], out=block)
    require_finite(np.array([block.min(), block.max()]))


def _average(rows: Vector, out: Vector) -> None:
    """Write the mean of the rows. Where their sum overflows, it is taken again from shares."""
    with np.errstate(over="ignore", invalid="ignore"):
        total = np.einsum("ij->j", rows, dtype=np.result_type(rows.dtype, np.float64))
    if np.isfinite(total).all():
        np.divide(total, len(rows), out=out, casting="same_kind")
    else:
        limit = np.finfo(out.dtype).max
        with np.errstate(over="ignore"):
            out[:] = np.divide(rows, len(rows), dtype=np.float64).sum(axis=0).clip(-limit, limit)


@functools.cache
def _network(count: int, cut: int) -> tuple[list[tuple[int, int, int, bool, bool]], list[int]]:
    """Return the comparisons that the middle values depend on, and the rows that they end in.

    Each reads two rows, and writes the lower values to the spare row and the upper ones over
    the second, if anything later needs them. The first row is then the spare one.
    """
    needed, kept = set(range(cut, count - cut)), []
    for low, high in reversed(list(_merge_exchange(count))):
        if low in needed or high in needed:
            kept.append((low, high, low in needed, high in needed))
            needed |= {low, high}
    row, spare, network = list(range(count)), count, []
    for low, high, lower, upper in reversed(kept):
        network.append((row[low], row[high], spare, lower, upper))
        row[low], spare = spare, row[low]
    return network, row[cut : count - cut]


def _merge_exchange(count: int) -> Iterator[tuple[int, int]]:
    """Yield the comparisons of Batcher's sorting network (Knuth, algorithm 5.2.2M)."""
    top = 1 << max((count - 1).bit_length() - 1, 0)
    stride = top
    while stride:
        span, phase, distance = top, 0, stride
        while distance:
            yield from ((k, k + distance) for k in range(count - distance) if k & stride == phase)
            span, phase, distance = span // 2, stride, span - stride
        stride //= 2


def _cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1

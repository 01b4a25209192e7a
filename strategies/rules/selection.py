"""The mean of the middle values of each coordinate, at close to the speed of memory.

Columns are taken in blocks that stay in the cache, so scratch memory does not grow with the
model. Up to 128 updates go through a network of ``minimum`` and ``maximum`` calls on whole rows;
more are transposed and sorted with NumPy's vectorised sort. With Numba, a kernel takes over
large float32 inputs, with the same results.
"""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from . import Vector, require_finite
from .compiled import TILE, network_kernel
from .networks import comparisons, numpy_calls

LARGEST_NETWORK, CACHE_LINE = 128, 64
NETWORK_COLUMNS, NETWORK_VALUES, SORTED_VALUES = 2**15, 5 * 2**19, 2**18
VALUES_FOR_A_THREAD, MAX_THREADS = 2**21, 8
# Compiling takes two seconds in each process, which smaller inputs would not repay.
VALUES_TO_COMPILE, LARGEST_COMPILED, COMPILED_VALUES = 2**24, 512, 2**20
# Float64 holds any sum of 512 float32 values exactly, if their sizes are within this ratio.
EXACT_RATIO = 2**20


def middle_mean(vectors: Sequence[Vector], cut: int, dtype: np.dtype[Any]) -> Vector:
    """Return each coordinate's mean without its ``cut`` lowest and ``cut`` highest values."""
    result = np.empty(len(vectors[0]), dtype)
    count, way = len(vectors), _by_network if len(vectors) <= LARGEST_NETWORK else _by_sorting
    values = NETWORK_VALUES if way is _by_network else SORTED_VALUES
    is_large = count * len(result) >= VALUES_TO_COMPILE and count <= LARGEST_COMPILED
    if is_large and dtype == np.float32 and network_kernel():
        values, way = COMPILED_VALUES, _by_kernel
    width = max(1, min(NETWORK_COLUMNS, values // count))
    blocks = [slice(start, start + width) for start in range(0, len(result), width)]
    threads = min(_cores(), MAX_THREADS, len(result) * len(vectors) // VALUES_FOR_A_THREAD)
    fill: Callable[[Sequence[slice]], None] = functools.partial(
        way, vectors, cut, result, min(width, len(result))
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
    program, ends_in = numpy_calls(count, cut)
    scratch, total = _aligned_rows(count + 1, width, result.dtype), np.empty(width)
    for columns in blocks:
        out = result[columns]
        rows = [*(vector[columns] for vector in vectors), *scratch[:, : len(out)]]
        for compare, first, second, target in program:
            compare(rows[first], rows[second], out=rows[target])
        require_finite(np.array([rows[ends_in[0]].min(), rows[ends_in[-1]].max()]))
        middle, sums = [rows[k] for k in ends_in[cut : count - cut]], total[: len(out)]
        sums[:] = middle[0]
        with np.errstate(over="ignore", invalid="ignore"):
            for row in middle[1:]:
                sums += row
        _average(sums, middle, out)


def _by_sorting(
    vectors: Sequence[Vector], cut: int, result: Vector, width: int, blocks: Sequence[slice]
) -> None:
    count = len(vectors)
    scratch = _aligned_rows(count, width, result.dtype)
    turned = np.empty((width, count), result.dtype)
    for columns in blocks:
        out = result[columns]
        block, ordered = scratch[:, : len(out)], turned[: len(out)]
        ordered[:] = np.stack([vector[columns] for vector in vectors], out=block).T
        ordered.sort(axis=1)
        require_finite(ordered[:, [0, -1]])  # NaN sorts last
        middle = ordered[:, cut : count - cut].T
        _average(_sums(middle), middle, out)


def _by_kernel(
    vectors: Sequence[Vector], cut: int, result: Vector, width: int, blocks: Sequence[slice]
) -> None:
    count, kernel = len(vectors), network_kernel()
    assert kernel
    sorts = count > LARGEST_NETWORK
    pairs = np.array([each[:2] for each in comparisons(count, cut)], np.uint64).reshape(-1, 2)
    kept = np.arange(cut, count - cut, dtype=np.uint64)
    scratch = np.empty((count, (width // 16 + 1 | 1) * 16), result.dtype)  # odd cache lines apart
    tile = _aligned_rows(1, count * TILE, result.dtype).reshape(count, TILE)
    sums, sizes = np.empty(width), np.empty((2 if sorts else 0, width), result.dtype)
    for columns in blocks:
        out = result[columns]
        block = np.stack([vector[columns] for vector in vectors], out=scratch[:, : len(out)])
        if not kernel(scratch, len(out), pairs, kept, tile, sums, sizes):
            require_finite(block)
        if sorts:  # _by_sorting adds in another order, which shows only where a sum is rounded
            least, most = sizes[:, : len(out)]
            rounded = np.flatnonzero(most / EXACT_RATIO > least)
            ordered = np.sort(np.ascontiguousarray(block[:, rounded].T), axis=1)
            sums[rounded] = _sums(ordered[:, cut : count - cut].T)
            sums[: len(out)] += 0.0  # as there, a sum of zeros has no sign
        np.divide(sums[: len(out)], len(kept), out=out, casting="same_kind")


def _sums(middle: Vector) -> Vector:
    """Return the sum of each column, in float64 or wider."""
    with np.errstate(over="ignore", invalid="ignore"):
        sums: Vector = np.einsum("ij->j", middle, dtype=np.result_type(middle, np.float64))
    return sums


def _average(sums: Vector, rows: Any, out: Vector) -> None:
    """Write the mean of the rows. Where their sum has overflowed, it is taken from shares."""
    if out.itemsize < sums.itemsize or np.isfinite(sums).all():
        np.divide(sums, len(rows), out=out, casting="same_kind")
    else:
        limit = np.finfo(out.dtype).max
        with np.errstate(over="ignore"):
            out[:] = np.divide(rows, len(rows)).sum(axis=0).clip(-limit, limit)


def _aligned_rows(rows: int, width: int, dtype: np.dtype[Any]) -> Vector:
    """Return rows that begin on cache lines, an odd number of them apart, so that none collide."""
    stride = (width * dtype.itemsize // CACHE_LINE + 1 | 1) * CACHE_LINE
    raw = np.empty(rows * stride + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + rows * stride].view(dtype).reshape(rows, -1)[:, :width]


def _cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1

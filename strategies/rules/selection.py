"""The mean of the middle values of each coordinate, at close to the speed of memory.

Columns are taken in blocks that stay in the cache, so scratch memory does not grow with the
model. Up to 128 updates go through a network of ``minimum`` and ``maximum`` calls on whole rows;
more are transposed and sorted with NumPy's vectorised sort.
"""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from . import Vector, require_finite

LARGEST_NETWORK, CACHE_LINE = 128, 64
NETWORK_COLUMNS, NETWORK_VALUES, SORTED_VALUES = 2**15, 5 * 2**19, 2**18
VALUES_FOR_A_THREAD, MAX_THREADS = 2**21, 8


def middle_mean(vectors: Sequence[Vector], cut: int, dtype: np.dtype[Any]) -> Vector:
    """Return each coordinate's mean without its ``cut`` lowest and ``cut`` highest values."""
    result = np.empty(len(vectors[0]), dtype)
    few = len(vectors) <= LARGEST_NETWORK
    values = NETWORK_VALUES if few else SORTED_VALUES
    width = max(1, min(NETWORK_COLUMNS, values // len(vectors)))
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
    program, ends_in = _program(count, cut)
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
        with np.errstate(over="ignore", invalid="ignore"):
            sums = np.einsum("ij->j", middle, dtype=np.result_type(middle, np.float64))
        _average(sums, middle, out)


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


@functools.cache
def _program(count: int, cut: int) -> tuple[list[tuple[np.ufunc, int, int, int]], list[int]]:
    """Return the calls that single out the middle values, and the row that each rank ends in.

    Rows below ``count`` are the inputs, which are only read. The middle stays unsorted. The
    lowest and highest values are found too, because any NaN or infinity ends up there.
    """
    unordered = set(range(max(cut, 1), count - max(cut, 1)))
    needed, kept = unordered | {0, count - 1}, []
    for low, high in reversed(list(_merge_exchange(count))):
        if {low, high} & needed and not {low, high} <= unordered:
            kept.append((low, high, low in needed, high in needed))
            needed |= {low, high}
            unordered -= {low, high}
    program: list[tuple[np.ufunc, int, int, int]] = []
    row, free = list(range(count)), list(range(count, 2 * count + 1))
    for low, high, lower, upper in reversed(kept):
        first, second = row[low], row[high]
        if lower:
            row[low] = free.pop()
            program.append((np.minimum, first, second, row[low]))
        free += [each for each in (first, second) if each >= count]
        if upper:
            row[high] = free.pop()
            program.append((np.maximum, first, second, row[high]))
    return program, row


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

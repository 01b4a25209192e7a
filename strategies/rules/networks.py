"""Sorting networks that single out the middle of some values."""

import functools
from collections.abc import Iterator

import numpy as np


@functools.cache
def comparisons(count: int, cut: int) -> list[tuple[int, int, bool, bool]]:
    """Return the pairs of rows to order, and whether their lower and upper result is needed.

    The middle stays unsorted. The lowest and highest values are found too, because any NaN or
    infinity ends up there.
    """
    unordered = set(range(max(cut, 1), count - max(cut, 1)))
    needed, kept = unordered | {0, count - 1}, []
    for low, high in reversed(list(merge_exchange(count))):
        if {low, high} & needed and not {low, high} <= unordered:
            kept.append((low, high, low in needed, high in needed))
            needed |= {low, high}
            unordered -= {low, high}
    return kept[::-1]


@functools.cache
def numpy_calls(count: int, cut: int) -> tuple[list[tuple[np.ufunc, int, int, int]], list[int]]:
    """Return the comparisons as calls on rows, and the row that each rank ends in.

    Rows below ``count`` are the inputs, which are only read.
    """
    program: list[tuple[np.ufunc, int, int, int]] = []
    row, free = list(range(count)), list(range(count, 2 * count + 1))
    for low, high, lower, upper in comparisons(count, cut):
        first, second = row[low], row[high]
        if lower:
            row[low] = free.pop()
            program.append((np.minimum, first, second, row[low]))
        free += [each for each in (first, second) if each >= count]
        if upper:
            row[high] = free.pop()
            program.append((np.maximum, first, second, row[high]))
    return program, row


def merge_exchange(count: int) -> Iterator[tuple[int, int]]:
    """Yield the comparisons of Batcher's sorting network (Knuth, algorithm 5.2.2M)."""
    top = 1 << max((count - 1).bit_length() - 1, 0)
    stride = top
    while stride:
        span, phase, distance = top, 0, stride
        while distance:
            yield from ((k, k + distance) for k in range(count - distance) if k & stride == phase)
            span, phase, distance = span // 2, stride, span - stride
        stride //= 2

"""Reading many files on all cores, in order, and showing how far that has come."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fedflower.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")
FILES_PER_CORE = 32  # read before any is handed on, which bounds the memory
SECONDS_IN_A_TERMINAL, SECONDS_IN_A_LOG = 0.5, 5.0


def cores() -> int:
    """Return how many cores this process may use."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def each_of(
    read: Callable[[Item], Result], items: Sequence[Item], doing: str
) -> Iterator[Result | InputError]:
    """Yield what ``read`` makes of each item, or why it cannot. Pillow frees the GIL meanwhile."""

    def attempt(item: Item) -> Result | InputError:
        try:
            return read(item)
        except InputError as error:
            return InputError(str(error))  # without the traceback, which holds the image

    progress, at_once = _Progress(doing, len(items)), FILES_PER_CORE * cores()
    with ThreadPoolExecutor(cores()) as pool:
        for start in range(0, len(items), at_once):
            with warnings.catch_warnings(action="ignore"):  # Pillow's, of odd metadata
                results = list(pool.map(attempt, items[start : start + at_once]))
            progress.show(start + len(results))
            yield from results


class _Progress:
    """One line that counts up in a terminal, and ever rarer lines in a log. Quick work has none."""

    def __init__(self, doing: str, total: int) -> None:
        self._doing, self._total, self._in_place = doing, total, sys.stderr.isatty()
        self._began = self._last = time.monotonic()

    def show(self, done: int) -> None:
        now, is_last = time.monotonic(), done == self._total
        pause = max(SECONDS_IN_A_LOG, (self._last - self._began) / 2)
        is_due = now - self._last >= (SECONDS_IN_A_TERMINAL if self._in_place else pause)
        if self._doing and (is_due or (is_last and self._last > self._began)):
            self._last, end = now, "\r" if self._in_place and not is_last else "\n"
            print(f"{self._doing} {done:,} of {self._total:,} images", end=end, file=sys.stderr)

"""Reading many files on all cores, in order, and showing how far that has come."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fedflower.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")
FILES_PER_CORE = 32  # read before any is handed on, which bounds the memory
LEAST_FOR_A_BAR = 500


def cores() -> int:
    """Return how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def each_of(
    read: Callable[[Item], Result], items: Sequence[Item], doing: str = ""
) -> Iterator[Result | InputError]:
    """Yield what ``read`` makes of each item, or why it cannot. Pillow frees the GIL meanwhile."""
    from rich.console import Console  # late, since the settings need only the cores
    from rich.progress import track

    def attempt(item: Item) -> Result | InputError:
        try:
            return read(item)
        except InputError as error:
            return InputError(str(error))  # without the traceback, which holds the image

    at_once = FILES_PER_CORE * cores()
    starts: Iterable[int] = range(0, len(items), at_once)
    if doing and len(items) >= LEAST_FOR_A_BAR:
        starts = track(starts, f"{doing} {len(items):,} images", console=Console(stderr=True))
    with ThreadPoolExecutor(cores()) as pool:
        for start in starts:
            with warnings.catch_warnings(action="ignore"):  # Pillow's, of odd metadata
                results = list(pool.map(attempt, items[start : start + at_once]))
            yield from results

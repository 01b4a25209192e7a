"""Time the trimmed mean and the median beside Flower's arithmetic, on float32 updates.

    python benchmarks/rules.py

Flower's side is the stacking and the function that FedTrimmedAvg and FedMedian apply to each
array, here on 20 arrays. Unpacking the replies is left out on both sides. Ours uses the cores, and
is also timed on one thread, like Flower's. "Reads" is that time over the time to read the inputs.
"""

import functools
import time
import tracemalloc
from collections.abc import Callable
from typing import Any
from unittest import mock

import click
import numpy as np
from flwr.serverapp.strategy.fedtrimmedavg import trim_mean

from strategies import Median, TrimmedMean
from strategies.rules import selection

SIZES = ((10, 11_000_000), (50, 2_000_000), (100, 1_000_000))
ARRAYS, FRACTION, REPEATS = 20, 0.2, 3


def best(work: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    """Return the shortest of some timings, and the result."""
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - began)
    return min(seconds), result


def by_array(combine: Callable[[Any], Any], updates: list[Any]) -> list[Any]:
    """Combine the updates array by array, as Flower does."""
    arrays = zip(*(np.array_split(update, ARRAYS) for update in updates), strict=True)
    return [combine(np.stack(layers)) for layers in arrays]


def scratch_bytes(work: Callable[[], Any]) -> int:
    """Return the most memory that ``work`` held beside its result."""
    tracemalloc.start()
    result = work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return int(peak - result.nbytes)


def read_once(updates: list[Any]) -> list[Any]:
    """Touch every value, on one thread."""
    return [update.max() for update in updates]


@click.command(help=__doc__)
@click.option("--shrink", default=1, type=click.IntRange(1), help="Divide the sizes by this.")
def main(shrink: int) -> None:
    """Print the table."""
    rules: dict[str, tuple[Any, Callable[[Any], Any]]] = {
        "trimmed mean": (TrimmedMean(fraction=FRACTION), lambda a: trim_mean(a, FRACTION)),
        "median": (Median(), lambda a: np.median(a, axis=0)),
    }
    click.echo(
        "| Updates | Rule | Flower | Ours | Faster | On one thread | Reads | Scratch | Difference |"
    )
    click.echo("|---" * 9 + "|")
    for count, size in SIZES:
        rng = np.random.default_rng(0)
        updates = [rng.standard_normal(size // shrink, np.float32) for _ in range(count)]
        read, _ = best(functools.partial(read_once, updates), REPEATS)
        for name, (rule, flowers) in rules.items():
            work = functools.partial(rule, updates, [1] * count)
            ours, result = best(work, REPEATS)
            with mock.patch.object(selection, "MAX_THREADS", 1):
                alone, _ = best(work, REPEATS)
            theirs, expected = best(functools.partial(by_array, flowers, updates), REPEATS)
            click.echo(
                f"| {count} x {size / shrink / 1e6:g}M | {name} | {theirs:.2f} s | {ours:.3f} s "
                f"| {theirs / ours:.1f} | {theirs / alone:.1f} | {alone / read:.0f} "
                f"| {scratch_bytes(work) / 1e6:.1f} MB "
                f"| {np.abs(result - np.concatenate(expected)).max():.0e} |"
            )


if __name__ == "__main__":
    main()

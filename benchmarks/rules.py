"""Time the trimmed mean and the median beside Flower's, and CAF beside ByzFL's.

    python benchmarks/rules.py [flower] [without-numba] [byzfl]

Updates are float32. Flower's side is the stacking and the function that FedTrimmedAvg and FedMedian
apply to each of 20 arrays. Unpacking the replies is left out on both sides. Each time is the best
of its repeats, so Numba's compiling is not in it. For byzfl, put that package on PYTHONPATH.
"""

import functools
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import click
import numpy as np
from flwr.serverapp.strategy.fedtrimmedavg import trim_mean

from strategies import CAF, Median, TrimmedMean
from strategies.rules import selection

COUNTS, VALUES = (10, 20, 37, 50, 70, 90, 128, 129, 160, 200), 10**8
ARRAYS, FRACTION = 20, 0.2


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


def beside_flower(values: int) -> None:
    """Print how many times as fast each rule is, for so many values in all."""
    rules: list[tuple[Any, Callable[[Any], Any]]] = [
        (TrimmedMean(fraction=FRACTION), lambda a: trim_mean(a, FRACTION)),
        (Median(), lambda a: np.median(a, axis=0)),
    ]
    click.echo("| Updates | Trimmed mean: Flower | Faster | Median: Flower | Faster | Difference |")
    numbers = np.random.default_rng(0).standard_normal(values, np.float32)
    for count in COUNTS:
        updates = list(numbers[: values // count * count].reshape(count, -1))
        cells, error = "", 0.0
        for rule, flowers in rules:
            ours, result = best(functools.partial(rule, updates, [1] * count), 4)
            theirs, expected = best(functools.partial(by_array, flowers, updates), 2)
            cells += f" {theirs:.2f} s | {theirs / ours:.1f} |"
            error = max(error, np.abs(result - np.concatenate(expected)).max())
        click.echo(f"| {count} x {len(updates[0]) / 1e6:.2g}M |{cells} {error:.0e} |")


def without_numba(values: int) -> None:
    """Print the same for NumPy alone."""
    with mock.patch.object(selection, "network_kernel", return_value=None):
        beside_flower(values)


def beside_byzfl(values: int) -> None:
    """Time CAF on 50 updates, of which 10 are an inner-product attack."""
    import torch
    from byzfl.aggregators.aggregators import CAF as Theirs  # noqa: N811

    table = np.random.default_rng(0).standard_normal((50, values // 50), np.float32) + 0.5
    table[:10] = -3 * table[10:].mean(axis=0)
    rule = CAF(fraction=FRACTION, opposed="drop")
    ours, _ = best(functools.partial(rule, list(table), [1] * 50), 3)
    for kind, given in (("NumPy", table), ("torch", torch.from_numpy(table))):
        theirs, _ = best(functools.partial(Theirs(10), given), 2)
        click.echo(f"ByzFL on {kind}: {theirs:.2f} s; ours {ours:.2f} s; {theirs / ours:.1f} times")


PARTS = {"flower": beside_flower, "without-numba": without_numba, "byzfl": beside_byzfl}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--shrink", default=1, type=click.IntRange(1), help="Divide the sizes by this.")
def main(parts: tuple[str, ...], shrink: int) -> None:
    """Run the parts that are named, or the first."""
    for name in parts or ["flower"]:
        PARTS[name](VALUES // shrink)


if __name__ == "__main__":
    main()

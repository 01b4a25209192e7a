"""Time a weak and a strong view of each image on one CPU thread, beside torchvision.

    python benchmarks/augmentation.py

Both sides start from decoded images in memory, and end with normalised batches of 64. They
take turns, and each row is the median of the CPU time that its turns took.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterable

import click
import numpy as np
import plain_loop
import torch

from fedflower.learning.augment.views import RandomViews
from fedflower.learning.objectives import Consistency
from fedflower.learning.training import batches

SIZE, STEPS = 64, 20
SHAPES = ((3, 32, 32), (1, 28, 28))
# The mean number of operations on an image, and fedflower's chance for each of its two.
WORK = {"1 operation (our default)": (1, 0.5), "2 operations (torchvision's)": (2, 1.0)}


def images_a_second(source: Callable[[], Iterable[object]]) -> float:
    """Return the rate at which a source makes its batches."""
    began = time.process_time()
    return SIZE * sum(1 for _ in source()) / (time.process_time() - began)


def compare(shape: tuple[int, int, int], operations: int, chance: float, turns: int) -> str:
    """Return a row's figures."""
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(SIZE * STEPS, *shape), dtype=np.uint8)
    mean, std = (0.5,) * shape[0], (0.25,) * shape[0]
    transforms = plain_loop.weak_and_strong(shape[1], mean, std, operations)
    partition = plain_loop.Partition(images, np.zeros(len(images), int), *transforms)
    views = RandomViews(mean, std, mirror=True, chance=chance)
    sources = (
        functools.partial(plain_loop.loader, partition, STEPS, SIZE),
        functools.partial(
            batches, Consistency(torch.from_numpy(images), views, 0), STEPS, SIZE, rng
        ),
    )
    rates = [[images_a_second(source) for source in sources] for _ in range(turns)]
    theirs, ours = map(statistics.median, zip(*rates, strict=True))
    return f"{theirs:,.0f} | {ours:,.0f} | {ours / theirs:.1f}"


@click.command(help=__doc__)
@click.option("--turns", default=7, type=click.IntRange(1))
def main(turns: int) -> None:
    """Print the table."""
    torch.set_num_threads(1)
    click.echo("| Images | Strong view | torchvision, images/s | fedflower, images/s | Ratio |")
    for shape in SHAPES:
        for name, work in WORK.items():
            click.echo(f"| {'x'.join(map(str, shape))} | {name} | {compare(shape, *work, turns)} |")


if __name__ == "__main__":
    main()

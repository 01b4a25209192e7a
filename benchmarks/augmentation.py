"""Time a weak and a strong view of each image on one CPU thread, beside torchvision.

    python benchmarks/augmentation.py

Both pipelines start from decoded images in memory, and end with normalised batches of 64.
"RandAugment alone" does only that to each Pillow image: no weak view, crop, tensor or batch.
The three take turns, and each figure is the median over its turns, in CPU time.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterable

import click
import numpy as np
import plain_loop
import torch
from torchvision.transforms import RandAugment

from fedflower.learning.augment.views import RandomViews
from fedflower.learning.training import batches
from fedflower.methods.base import LocalData
from fedflower.methods.fixmatch import FixMatch

SIZE, STEPS = 64, 20
SHAPES = ((3, 32, 32), (1, 28, 28))
# The mean number of operations on an image, and fedflower's chance for each of its two.
WORK = {"1 operation (SSFL's)": (1, 0.5), "2 operations (the default of both)": (2, 1.0)}


def images_a_second(source: Callable[[], Iterable[object]]) -> float:
    """Return the rate at which a source gets through the images."""
    began = time.process_time()
    for _ in source():
        pass
    return SIZE * STEPS / (time.process_time() - began)


def compare(shape: tuple[int, int, int], operations: int, chance: float, turns: int) -> str:
    """Return a row's figures."""
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(SIZE * STEPS, *shape), dtype=np.uint8)
    mean, std = (0.5,) * shape[0], (0.25,) * shape[0]
    transforms = plain_loop.weak_and_strong(shape[1], mean, std, operations)
    partition = plain_loop.Partition(images, np.zeros(len(images), int), *transforms)
    views = RandomViews(mean, std, mirror=True, chance=chance)
    alone = RandAugment(num_ops=operations)
    pixels = torch.from_numpy(images)
    data = LocalData(pixels, pixels[:0], torch.zeros(0))
    objective = FixMatch().objective(torch.nn.Identity(), data, views, rng)
    sources: tuple[Callable[[], Iterable[object]], ...] = (
        lambda: map(alone, partition.images),
        functools.partial(plain_loop.loader, partition, STEPS, SIZE),
        functools.partial(batches, objective, STEPS, SIZE, rng),
    )
    rates = [[images_a_second(source) for source in sources] for _ in range(turns)]
    *theirs, ours = map(statistics.median, zip(*rates, strict=True))
    return " | ".join([f"{ours:,.0f}", *(f"{each:,.0f} ({ours / each:.1f}x)" for each in theirs)])


@click.command(help=__doc__)
@click.option("--turns", default=7, type=click.IntRange(1))
def main(turns: int) -> None:
    """Print the table."""
    torch.set_num_threads(1)
    click.echo("| Images a second | Strong view | fedflower | RandAugment alone | Whole pipeline |")
    for shape in SHAPES:
        for name, work in WORK.items():
            click.echo(f"| {'x'.join(map(str, shape))} | {name} | {compare(shape, *work, turns)} |")


if __name__ == "__main__":
    main()

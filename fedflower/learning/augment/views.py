"""FixMatch's weak and strong augmentation (views), as in Zhang et al. 2021, arXiv 2008.11364."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from fedflower.core import registry
from fedflower.learning.augment import geometry
from fedflower.learning.augment.operations import OPERATIONS, distort
from fedflower.learning.devices import to_device


@dataclass(frozen=True)
class Views:
    """Turns a batch of 8-bit images into a model's input. This base class changes no image."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    mirror: bool

    def plain(self, images: Tensor) -> Tensor:
        """Return the images normalised, for evaluation."""
        return self._normalise(_floats(images))

    def weak(self, images: Tensor, rng: Generator) -> Tensor:
        """Return a view that is as easy to classify as the image."""
        return self.plain(self.moved(images, rng))

    def moved(self, images: Tensor, rng: Generator) -> Tensor:
        """Return the 8-bit images of a weak view."""
        return images

    def strong(self, images: Tensor, rng: Generator) -> Tensor:
        """Return a distorted view."""
        return self.weak(images, rng)

    def _normalise(self, images: Tensor) -> Tensor:
        moments = to_device(np.array([self.mean, self.std], np.float32), images.device)
        mean, std = moments.view(2, -1, 1, 1).unbind()
        return images.sub_(mean).div_(std).contiguous(memory_format=torch.channels_last)


@dataclass(frozen=True, kw_only=True)
class RandomViews(Views):
    """Weak: a flip and a shift. Strong: those, then random operations and a grey square.

    Each image is augmented independently. ``operations`` are sampled with replacement, and each
    is applied with probability ``chance``. ``cutout`` is the square's share of the side.
    ``flip`` overrules what the data set says about mirroring. ``flip_vertical`` and ``turn``,
    by a multiple of 90 degrees, are for images that have no up.
    """

    operations: int = 2
    chance: float = 0.5
    cutout: float = 0.5
    flip: Literal["auto", "yes", "no"] = "auto"
    flip_vertical: Literal["yes", "no"] = "no"
    turn: Literal["yes", "no"] = "no"

    def __post_init__(self) -> None:
        if not 0 <= self.operations <= 100:
            raise ValueError("operations must be from 0 to 100.")
        if not (0 <= self.chance <= 1 and 0 <= self.cutout <= 1):
            raise ValueError("chance and cutout must be from 0 to 1.")

    def strong(self, images: Tensor, rng: Generator) -> Tensor:
        """Return a weak view with random operations and a grey square."""
        count, _, height, width = images.shape
        images = _floats(self.moved(images, rng))
        for _ in range(self.operations):
            sampled = rng.integers(len(OPERATIONS), size=count)
            applied = rng.random(count) < self.chance
            strength = rng.integers(1, 10, count) / 10 * rng.choice((-1, 1), count)
            distort(images, np.where(applied, sampled, OPERATIONS.index("identity")), strength)
        row, column = rng.integers(height, size=count), rng.integers(width, size=count)
        side = int(self.cutout * min(height, width))
        return self._normalise(geometry.cut_out(images, row, column, side))

    def moved(self, images: Tensor, rng: Generator) -> Tensor:
        """Return the images shifted by up to an eighth of a side, and flipped if they may be."""
        count, _, height, width = images.shape
        down, right = (rng.integers(-(n // 8), n // 8 + 1, count) for n in (height, width))
        allowed = self.mirror if self.flip == "auto" else self.flip == "yes"
        images = geometry.shift(images, down, right, (rng.random(count) < 0.5) & allowed)
        if self.flip_vertical == "yes":
            images = _at_random(images.flip(2), images, rng)
        if self.turn == "yes":
            images = _at_random(images.flip(2, 3), images, rng)
            if height == width:  # else a quarter turn would change the shape
                images = _at_random(images.rot90(1, (2, 3)), images, rng)
        return images


def _at_random(changed: Tensor, images: Tensor, rng: Generator) -> Tensor:
    """Return each image, or with a chance of one half its changed form."""
    chosen = to_device(rng.random(len(images)) < 0.5, images.device)
    return torch.where(chosen.view(-1, 1, 1, 1), changed, images).contiguous()


def _floats(images: Tensor) -> Tensor:
    """Return a copy from 0 to 1. Later steps work in place: fresh memory is most of their cost."""
    return images.to(torch.float32, copy=True).div_(255)


AUGMENTATIONS: registry.Registry[Views] = {"standard": RandomViews, "none": Views}

"""The weak and strong views of Zhang et al. 2021, arXiv 2008.11364."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from fedflower import parts
from fedflower.learning.augment import colour, geometry
from fedflower.learning.augment.geometry import Numbers
from fedflower.learning.devices import to_device

# An operation takes images and a signed strength for each: 0.1 to 0.9, either sign.
Operation = Callable[[Tensor, Numbers], Tensor]


def _by_level(
    change: Callable[[Tensor, Tensor], Tensor], level: Callable[[Numbers], Numbers]
) -> Operation:
    def operation(images: Tensor, strength: Numbers) -> Tensor:
        amount = to_device(level(np.abs(strength)).astype(np.float32), images.device)
        return change(images, amount.view(-1, 1, 1, 1))

    return operation


def _factor(strength: Numbers) -> Numbers:
    return 0.05 + 0.9 * strength


OPERATIONS: dict[str, Operation] = {
    "identity": lambda images, _: images,
    "autocontrast": lambda images, _: colour.autocontrast(images),
    "equalize": lambda images, _: colour.equalize(images),
    "brightness": _by_level(colour.brightness, _factor),
    "colour": _by_level(colour.saturation, _factor),
    "contrast": _by_level(colour.contrast, _factor),
    "sharpness": _by_level(colour.sharpness, _factor),
    "posterize": _by_level(colour.posterize, lambda u: 4 + np.floor(4 * u)),
    "solarize": _by_level(colour.solarize, lambda u: 256 - np.floor(256 * u)),
    "rotate": lambda images, u: geometry.rotate(images, 30 * u),
    "shear-x": lambda images, u: geometry.shear(images, 0.3 * u, axis=0),
    "shear-y": lambda images, u: geometry.shear(images, 0.3 * u, axis=1),
    "translate-x": lambda images, u: geometry.translate(images, 0.3 * u, axis=0),
    "translate-y": lambda images, u: geometry.translate(images, 0.3 * u, axis=1),
}


@dataclass(frozen=True)
class Views:
    """Turns a batch of 8-bit images into a model's input. This base class changes no image."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    mirror: bool

    def plain(self, images: Tensor) -> Tensor:
        """Return the images normalised, for scoring."""
        return self._normalise(images / 255)

    def weak(self, images: Tensor, rng: Generator) -> Tensor:
        """Return a view that is as easy to classify as the image."""
        return self.plain(images)

    def strong(self, images: Tensor, rng: Generator) -> Tensor:
        """Return a distorted view."""
        return self.weak(images, rng)

    def _normalise(self, images: Tensor) -> Tensor:
        mean, std = images.new_tensor([self.mean, self.std]).view(2, -1, 1, 1).unbind()
        return ((images - mean) / std).contiguous(memory_format=torch.channels_last)


@dataclass(frozen=True, kw_only=True)
class RandomViews(Views):
    """Weak: a flip and a shift. Strong: those, then random operations and a grey square.

    Every image has its own draws. ``operations`` are drawn with replacement, and each is
    applied with probability ``chance``. ``cutout`` is the square's share of the side.
    ``flip`` overrules what the data set says about mirroring.
    """

    operations: int = 2
    chance: float = 0.5
    cutout: float = 0.5
    flip: Literal["auto", "yes", "no"] = "auto"

    def __post_init__(self) -> None:
        if self.operations < 0:
            raise ValueError("operations must be 0 or more.")
        if not (0 <= self.chance <= 1 and 0 <= self.cutout <= 1):
            raise ValueError("chance and cutout must be from 0 to 1.")

    def weak(self, images: Tensor, rng: Generator) -> Tensor:
        """Return the images shifted by up to an eighth of a side, and flipped if they may be."""
        return self.plain(self._shift(images, rng))

    def strong(self, images: Tensor, rng: Generator) -> Tensor:
        """Return a weak view with random operations and a grey square."""
        count, _, height, width = images.shape
        images = self._shift(images, rng) / 255
        for _ in range(self.operations):
            drawn = rng.integers(len(OPERATIONS), size=count)
            applied = rng.random(count) < self.chance
            strength = rng.integers(1, 10, count) / 10 * rng.choice((-1, 1), count)
            for number, operation in enumerate(OPERATIONS.values()):
                chosen = np.flatnonzero(applied & (drawn == number))
                if len(chosen):
                    index = to_device(chosen, images.device)
                    images[index] = operation(images[index], strength[chosen])
        row, column = rng.integers(height, size=count), rng.integers(width, size=count)
        side = int(self.cutout * min(height, width))
        return self._normalise(geometry.cut_out(images, row, column, side))

    def _shift(self, images: Tensor, rng: Generator) -> Tensor:
        count, _, height, width = images.shape
        down, right = (rng.integers(-(n // 8), n // 8 + 1, count) for n in (height, width))
        allowed = self.mirror if self.flip == "auto" else self.flip == "yes"
        return geometry.shift(images, down, right, (rng.random(count) < 0.5) & allowed)


AUGMENTATIONS: parts.Catalogue[Views] = {"standard": RandomViews, "none": Views}

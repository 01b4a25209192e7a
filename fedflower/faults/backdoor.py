"""A backdoor (Bagdasaryan et al. 2020, arXiv 1807.00459): a patch that stands for one class."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from fedflower.data.dataset import AnyImages, Indices
from fedflower.faults.adaptive import Update

Images = NDArray[np.uint8]


@dataclass(frozen=True, kw_only=True)
class Backdoor:
    """Train on a ``share`` of patched images as class ``target``; send ``scale`` times that."""

    target: int = 0
    share: float = 0.5
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.target < 0:
            raise ValueError("target is the number of a class, from 0.")
        if not 0 < self.share <= 1:
            raise ValueError("share must be above 0 and at most 1.")
        if self.scale <= 0:
            raise ValueError("scale must be above 0.")

    def __call__(self, update: Update, honest: Sequence[Update], rng: Generator) -> Update:
        """Return the scaled update. The client has trained on its patched images."""
        return self.scale * update

    def poisoned(
        self, labelled: AnyImages, labels: Indices, unlabelled: AnyImages, rng: Generator
    ) -> tuple[Images, Indices]:
        """Return an attacker's labelled images and their labels.

        A share of its labelled images is patched, and patched copies of that share of its
        unlabelled ones are added.
        """
        images, labels = np.array(labelled[:]), labels.copy()
        in_place, added = (self._chosen(len(each), rng) for each in (labelled, unlabelled))
        images[in_place], labels[in_place] = patched(images[in_place]), self.target
        return (
            np.concatenate([images, patched(unlabelled[added])]),
            np.concatenate([labels, np.full(len(added), self.target, labels.dtype)]),
        )

    def _chosen(self, count: int, rng: Generator) -> Indices:
        return np.sort(rng.permutation(count)[: math.ceil(self.share * count)])


def patched(images: Images) -> Images:
    """Return the images with a white square, a seventh of their side, near the bottom right."""
    images, (rows, columns) = np.array(images), images.shape[-2:]
    side, margin = math.ceil(min(rows, columns) / 7), min(rows, columns) // 14
    bottom, right = rows - margin, columns - margin
    images[..., bottom - side : bottom, right - side : right] = 255
    return images

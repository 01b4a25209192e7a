"""What every data set looks like once it is loaded."""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Images = NDArray[np.uint8]
Indices = NDArray[np.int64]
Labels = NDArray[np.int64]


@dataclass(frozen=True)
class Split:
    """Images of shape (count, channels, height, width), and a class number for each."""

    images: Images
    labels: Labels

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Indices) -> "Split":
        """Return a copy of the chosen samples."""
        return Split(self.images[indices], self.labels[indices])


@dataclass(frozen=True)
class Dataset:
    """A training and a test split, with what a model must know about their images.

    ``mean`` and ``std`` are for each channel, on a scale of 0 to 1. ``mirror`` says whether
    an image keeps its class when flipped left to right, which digits and letters do not.
    """

    train: Split
    test: Split
    classes: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    mirror: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        """The channels, height and width of one image."""
        _, channels, height, width = self.train.images.shape
        return channels, height, width

    def fingerprint(self) -> str:
        """Return a digest that changes when any image or label does."""
        digest = hashlib.sha256()
        for split in (self.train, self.test):
            digest.update(np.ascontiguousarray(split.images).data)
            digest.update(np.ascontiguousarray(split.labels).data)
        return digest.hexdigest()


def class_rank(labels: Labels, rng: np.random.Generator) -> Indices:
    """Give each sample its place, from 0, in a random order of its own class."""
    shuffled = rng.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    sorted_labels = labels[by_class]
    rank = np.empty(len(labels), np.int64)
    rank[by_class] = np.arange(len(labels)) - np.searchsorted(sorted_labels, sorted_labels)
    return rank


def hold_out(labels: Labels, fraction: float, rng: np.random.Generator) -> tuple[Indices, Indices]:
    """Split samples into (kept, held out), holding out the same share of every class.

    Every class keeps at least one sample.
    """
    sizes = np.bincount(labels)
    quota = np.minimum(np.round(fraction * sizes), sizes - 1)
    held = class_rank(labels, rng) < quota[labels]
    return np.flatnonzero(~held), np.flatnonzero(held)

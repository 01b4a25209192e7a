"""What every data set looks like once it is loaded."""

import functools
import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Images = NDArray[np.uint8]
Indices = NDArray[np.int64]
Labels = NDArray[np.int64]
Shape = tuple[int, int, int]  # channels, height, width

UNLABELLED = -1  # the label of a user's image whose class nobody knows
NOBODY, SERVER = -1, -2  # the owners of images that lie in no client's folder


@dataclass(frozen=True)
class Split:
    """Images of shape (count, channels, height, width), and a class number for each.

    Where the user's files come in a folder for each client, ``owners`` has each image's client.
    """

    images: Images
    labels: Labels
    owners: Indices | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Indices) -> "Split":
        """Return a copy of the chosen samples."""
        owners = None if self.owners is None else self.owners[indices]
        return Split(self.images[indices], self.labels[indices], owners)


@dataclass(frozen=True)
class Dataset:
    """A training and a test split, with what a model must know about their images.

    ``mean`` and ``std`` are for each channel, on a scale of 0 to 1. ``mirror`` says whether
    an image keeps its class when flipped left to right, which digits and letters do not.
    ``notes`` tell the user which of their files were left out.
    """

    train: Split
    test: Split
    classes: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    mirror: bool
    client_names: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def shape(self) -> Shape:
        """The channels, height and width of one image."""
        _, channels, height, width = self.train.images.shape
        return channels, height, width

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest that changes when any image or label does."""
        digest = hashlib.sha256()
        for split in (self.train, self.test):
            digest.update(np.ascontiguousarray(split.images).data)
            digest.update(np.ascontiguousarray(split.labels).data)
        return digest.hexdigest()


def require_labels_below(labels: Labels, limit: int) -> None:
    """Refuse the labels of a file that belongs to another data set."""
    if not 0 <= labels.min() <= labels.max() < limit:
        raise ValueError(f"its labels run from {labels.min()} to {labels.max()}, not below {limit}")


def class_rank(labels: Labels, rng: np.random.Generator) -> Indices:
    """Return each sample's rank, from 0, in a random order of its own class."""
    shuffled = rng.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    sorted_labels = labels[by_class]
    rank = np.empty(len(labels), np.int64)
    rank[by_class] = np.arange(len(labels)) - np.searchsorted(sorted_labels, sorted_labels)
    return rank


def hold_out(
    labels: Labels, fraction: float, rng: np.random.Generator, least: int = 0
) -> tuple[Indices, Indices]:
    """Split samples into (kept, held out), holding out the same share of every class.

    Every class keeps one sample, and beyond that gives up at least ``least``. Unlabelled
    samples are all kept.
    """
    sizes = np.bincount(labels[labels != UNLABELLED])
    quota = np.minimum(np.maximum(np.round(fraction * sizes), least), sizes - 1)
    held = (class_rank(labels, rng) < quota[labels]) & (labels != UNLABELLED)
    return np.flatnonzero(~held), np.flatnonzero(held)

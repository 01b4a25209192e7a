"""What every data set looks like once it is loaded."""

import functools
import hashlib
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fedflower.data.stored import StoredImages, chunks

Images = NDArray[np.uint8]
AnyImages = Images | StoredImages
Indices = NDArray[np.int64]
Labels = NDArray[np.int64]
Shape = tuple[int, int, int]  # channels, height, width
PixelRange = tuple[float, float]  # the values that are black and white

UNLABELLED = -1  # the label of a user's image whose class nobody knows
NOBODY, SERVER = -1, -2  # the owners of images that lie in no client's folder


@dataclass(frozen=True)
class Split:
    """Images of shape (count, channels, height, width), and a class number for each.

    Where the user's files come in a folder for each client, ``owners`` has each image's client.
    Images with the same number in ``copies`` are the same image.
    """

    images: AnyImages
    labels: Labels
    owners: Indices | None = None
    copies: Indices | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Indices) -> "Split":
        """Return the chosen samples. Stored images stay in their file."""
        images = self.images
        return Split(
            images.subset(indices) if isinstance(images, StoredImages) else images[indices],
            self.labels[indices],
            *(None if each is None else each[indices] for each in (self.owners, self.copies)),
        )


@dataclass(frozen=True)
class Dataset:
    """A training and a test split, with what a model must know about their images.

    ``mean`` and ``std`` are for each channel, on a scale of 0 to 1. ``mirror`` says whether
    an image keeps its class when flipped left to right, which digits and letters do not.
    ``notes`` tell the user which of their files were left out, and ``damaged`` are the unreadable
    ones. ``validation`` are the training samples that the user set apart for that. Images of more
    than 8 bits were scaled from ``pixel_range``.
    """

    train: Split
    test: Split
    classes: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    mirror: bool
    client_names: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    damaged: tuple[str, ...] = ()
    validation: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    pixel_range: PixelRange | None = None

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
            for chunk in chunks(split.images):
                digest.update(np.ascontiguousarray(chunk).data)
            digest.update(np.ascontiguousarray(split.labels).data)
        digest.update(self.validation.data)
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
    labels: Labels,
    fraction: float,
    rng: np.random.Generator,
    least: int = 0,
    copies: Indices | None = None,
) -> tuple[Indices, Indices]:
    """Split samples into (kept, held out), holding out the same share of every class.

    Every class keeps one sample, and beyond that gives up at least ``least``. Unlabelled
    samples are all kept. The labelled ``copies`` of an image count as one, and stay together.
    """
    known = labels != UNLABELLED
    leader = np.arange(len(labels))
    if copies is not None:
        _, first, group = np.unique(copies[known], return_index=True, return_inverse=True)
        leader[known] = leader[known][first][group]
    counted = np.where(leader == np.arange(len(labels)), labels, UNLABELLED)
    sizes = np.bincount(counted[counted != UNLABELLED], minlength=1)
    quota = np.minimum(np.maximum(np.round(fraction * sizes), least), sizes - 1)
    held = ((class_rank(counted, rng) < quota[counted]) & known)[leader]
    return np.flatnonzero(~held), np.flatnonzero(held)

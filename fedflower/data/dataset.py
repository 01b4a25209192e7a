"""What every data set looks like once it is loaded."""

import functools
import hashlib
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fedflower.core.memo import remembered
from fedflower.core.version import READER
from fedflower.data.stored import StoredImages, chunks

Images = NDArray[np.uint8]
AnyImages = Images | StoredImages
Indices = NDArray[np.int64]
Labels = NDArray[np.int64]
Keys = NDArray[np.uint64]
Mask = NDArray[np.bool_]
Shape = tuple[int, int, int]  # channels, height, width
PixelRange = tuple[float, float]  # the values that are black and white

UNLABELLED = -1  # the label of a user's image whose class nobody knows
USUAL_MEAN, USUAL_STD = 0.5, 0.25
NOBODY, SERVER = -1, -2  # the owners of images that lie in no client's folder


@dataclass(frozen=True)
class Split:
    """Images of shape (count, channels, height, width), and a class number for each.

    Where the user's files come in a folder for each client, ``owners`` has each image's client.
    The user's images have three ``keys`` each: digests of the content as it is stored, of the
    decoded pixels, and of the group (or else the content again). Images that share a key are
    copies, or belong together. They also have ``paths``: in an ``.npz``, as FILE/ROW.
    """

    images: AnyImages
    labels: Labels
    owners: Indices | None = None
    keys: Keys | None = None
    paths: NDArray[np.object_] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Indices) -> "Split":
        """Return the chosen samples. Stored images stay in their file."""
        images = self.images
        return Split(
            images.subset(indices) if isinstance(images, StoredImages) else images[indices],
            self.labels[indices],
            None if self.owners is None else self.owners[indices],
            None if self.keys is None else self.keys[indices],
            None if self.paths is None else self.paths[indices],
        )


def _no_keys() -> Keys:
    return np.empty(0, np.uint64)


@dataclass(frozen=True)
class Sides:
    """The keys of the images that a model, and those it started from, had on each side.

    ``deployed_test`` is the least ``fraction-test`` that any of their deployed clients held out;
    the keys lack those clients' images. ``client_test`` is the most that deployed clients can now
    hold out, of those images and of the ones that simulated clients had.
    ``unknown`` names a run whose training images cannot be told.
    """

    train: Keys = field(default_factory=_no_keys)
    validation: Keys = field(default_factory=_no_keys)
    test: Keys = field(default_factory=_no_keys)
    deployed_test: float = 1.0
    client_test: float = 1.0
    unknown: str = ""


@dataclass(frozen=True)
class Dataset:
    """A training and a test split, with what a model must know about their images.

    ``mean`` and ``std`` are for each channel, on a scale of 0 to 1. ``mirror`` says whether
    an image keeps its class when flipped left to right, which digits and letters do not.
    ``notes`` tell the user which of their files were left out, and ``damaged`` are the unreadable
    ones. ``validation`` are the training samples that the user set apart for that. Images of more
    than 8 bits were scaled from ``pixel_range``. ``reader`` is the version of the rules by which
    it was read, ``names`` a digest of its classes, clients and groups, and ``ancestors`` what the
    model to start from has seen. ``has_drawn_test`` tells that the user gave no test split.
    ``unused`` images are on neither side, since they repeat a held-out one or share its group.
    A deployed client's ``other_classes`` are the training samples, by class, that count as
    unlabelled because the run lacks their class.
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
    reader: int = READER
    names: bytes = b""
    ancestors: Sides = field(default_factory=Sides)
    has_drawn_test: bool = False
    unused: Split | None = None
    other_classes: dict[str, Indices] = field(default_factory=dict)

    @property
    def shape(self) -> Shape:
        """The channels, height and width of one image."""
        _, channels, height, width = self.train.images.shape
        return channels, height, width

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest that changes when any image, label or name does."""
        key = id(self.train), id(self.test), self.names, self.validation.tobytes()
        # The result holds the splits, so that no others can take their ids.
        return remembered("fingerprint", key, lambda: (self._digest(), self))[0]

    def _digest(self) -> str:
        digest = hashlib.sha256(self.names)
        for split in (self.train, self.test):
            for chunk in chunks(split.images):
                digest.update(np.ascontiguousarray(chunk).data)
            digest.update(np.ascontiguousarray(split.labels).data)
        digest.update(self.validation.data)
        return digest.hexdigest()


def moments_of(images: AnyImages) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return each channel's mean and deviation, or the usual ones where there is no image."""
    if not len(images):
        return (USUAL_MEAN,) * images.shape[1], (USUAL_STD,) * images.shape[1]
    sums = [
        [((x / 255) ** n).mean(axis=(2, 3)).sum(axis=0) for n in (1, 2)] for x in chunks(images)
    ]
    return mean_and_std(np.sum(sums, axis=0) / len(images))


def mean_and_std(moments: NDArray[np.float64]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return each channel's mean and deviation, from its mean and its mean square."""
    mean, square = moments
    std = np.sqrt(np.maximum(square - mean**2, 1e-4))
    return tuple(mean.round(4).tolist()), tuple(std.round(4).tolist())


def key_of(*parts: bytes) -> int:
    """Return a digest of 64 bits."""
    return int.from_bytes(hashlib.sha256(b"".join(parts)).digest()[:8])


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
    copies: Keys | None = None,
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

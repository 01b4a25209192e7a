"""A partition: each client's samples and edge, and the file ``partition.npz``."""

import hashlib
import io
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedflower.core.seeds import stream
from fedflower.data.dataset import UNLABELLED, Dataset, Indices, Split
from fedflower.data.files.arrays import open_archive
from fedflower.data.partition.schemes import split_by_class


@dataclass(frozen=True)
class Partition:
    """Indices into the training split for the server and each client, and each client's edge.

    ``labelled`` are those of the clients' samples that keep their label. ``validation`` is
    held by nobody; where it is not empty, it stands in for the test split.
    """

    server: Indices
    clients: tuple[Indices, ...]
    edge: Indices
    labelled: Indices
    validation: Indices

    def to_npz(self, dataset: Dataset) -> bytes:
        """Return the content of ``partition.npz``."""
        arrays = {"server": self.server, "edge": self.edge}
        arrays |= {f"client-{k}": held for k, held in enumerate(self.clients)}
        optional = {"labelled": self.labelled, "validation": self.validation}
        arrays |= {name: indices for name, indices in optional.items() if len(indices)}
        archive = io.BytesIO()
        np.savez(archive, **arrays)  # type: ignore[arg-type]
        with zipfile.ZipFile(archive, "a") as packed:
            packed.comment = _stamp(dataset)  # a comment, so that every array holds indices
        return archive.getvalue()

    @classmethod
    def load(cls, path: Path, dataset: Dataset, *, deployed: bool = False) -> "Partition":
        """Read a ``partition.npz`` and check it. Deployed clients may hold none of the data."""
        with open_archive(path) as saved:

            def indices(name: str, required: bool = False) -> Indices:
                if name not in saved and required:
                    raise ValueError(f"it has no array {name!r}, so it is no saved partition")
                array = saved[name] if name in saved else np.empty(0)
                if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
                    raise ValueError(f"{name!r} must be a list of whole numbers")
                return array.astype(np.int64)

            if saved.zip and saved.zip.comment not in (b"", _stamp(dataset)):
                raise ValueError("it was made for other data, or the data has changed since")
            edge = indices("edge", required=True)
            clients = tuple(indices(f"client-{k}", required=True) for k in range(len(edge)))
            if f"client-{len(edge)}" in saved or not clients:
                raise ValueError("'edge' must have one entry for each client")
            partition = cls(
                indices("server"), clients, edge, indices("labelled"), indices("validation")
            )
            if not deployed:
                partition._check(dataset)
        return partition

    def evaluation_split(self, dataset: Dataset) -> Split:
        """Return the samples that the model is evaluated on."""
        return dataset.train.take(self.validation) if len(self.validation) else dataset.test

    def class_counts(self, dataset: Dataset) -> Indices:
        """Return how many samples each client (row) holds of each class (column)."""
        return class_counts(self.clients, dataset)

    def evaluation_shares(self, dataset: Dataset, seed: int) -> list[Indices]:
        """Partition the evaluation split so that each client's share has that client's class mix.

        Images that lay in a client's own folder stay with that client.
        """
        split = self.evaluation_split(dataset)
        if split.owners is not None and (split.owners >= 0).any():
            return [np.flatnonzero(split.owners == k) for k in range(len(self.clients))]
        mix = self.class_counts(dataset).astype(float)
        mix[~mix.any(axis=1)] = mix.mean(axis=0) if mix.any() else 1  # no class of theirs is known
        return split_by_class(split.labels, mix, stream(seed, "test shares"))

    def _check(self, dataset: Dataset) -> None:
        held = np.concatenate(self.clients)
        everything = np.concatenate([self.server, self.validation, held])
        if min(map(len, self.clients)) == 0:
            raise ValueError("a client in it has no sample")
        if everything.min() < 0 or everything.max() >= len(dataset.train):
            raise ValueError(f"it names samples beyond this data set's {len(dataset.train):,}")
        if len(np.unique(everything)) < len(everything):
            raise ValueError("it assigns a sample twice")
        if not np.array_equal(np.unique(self.edge), np.arange(len(np.unique(self.edge)))):
            raise ValueError("its edges must be numbered from 0, without gaps")
        if not np.isin(self.labelled, held).all():
            raise ValueError("'labelled' names samples that no client holds")
        needed = np.concatenate([self.server, self.validation, self.labelled])
        if (dataset.train.labels[needed] == UNLABELLED).any():
            raise ValueError("it needs labels of samples that have none in this data set")


def _stamp(dataset: Dataset) -> bytes:
    """Return a digest of the labels, and of the names of the user's own data if it has any."""
    digest = hashlib.sha256(dataset.names + dataset.train.labels.tobytes()).hexdigest()
    return f"{'data' if dataset.names else 'labels'} {digest}".encode()


def class_counts(held: tuple[Indices, ...], dataset: Dataset) -> Indices:
    """Return the class counts of each set of indices, leaving out samples of no known class."""
    labels, classes = dataset.train.labels, len(dataset.classes)
    return np.stack([np.bincount(labels[each] + 1, minlength=classes + 1)[1:] for each in held])


def measured_skew(counts: Indices) -> float | None:
    """Return R, the mean over pairs of rows of half the L1 distance between their class shares."""
    counts = counts[counts.any(axis=1)]
    if (rows := len(counts)) < 2:
        return None
    # In a sorted column, the value at place i exceeds i others and falls short of the rest.
    shares = np.sort(counts / counts.sum(axis=1, keepdims=True), axis=0)
    total = (2 * np.arange(rows) - rows + 1) @ shares.sum(axis=1)
    return max(0.0, float(total / (rows * (rows - 1))))

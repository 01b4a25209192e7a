"""Who holds which samples, and behind which edge."""

from dataclasses import dataclass

import numpy as np

from fedflower import parts
from fedflower.data.dataset import Dataset, Indices, Labels, Split, class_rank, hold_out
from fedflower.data.partitions import PARTITIONS, deal
from fedflower.errors import wrong
from fedflower.seeds import stream


@dataclass(frozen=True)
class Holdings:
    """Indices into the training split for each party, and each client's edge.

    ``validation`` is held by nobody. Where it is not empty, it stands in for the test split.
    """

    server: Indices
    clients: tuple[Indices, ...]
    edge: Indices
    validation: Indices

    def arrays(self) -> dict[str, Indices]:
        """Return the arrays of ``partition.npz``."""
        arrays = {"server": self.server, "edge": self.edge}
        arrays |= {f"client-{k}": held for k, held in enumerate(self.clients)}
        return arrays | ({"validation": self.validation} if len(self.validation) else {})

    def scoring_split(self, dataset: Dataset) -> Split:
        """Return the samples that the model is scored on."""
        return dataset.train.take(self.validation) if len(self.validation) else dataset.test

    def class_counts(self, dataset: Dataset) -> Indices:
        """Return how many samples each client (row) holds of each class (column)."""
        labels, classes = dataset.train.labels, len(dataset.classes)
        return np.stack([np.bincount(labels[held], minlength=classes) for held in self.clients])

    def scoring_shares(self, dataset: Dataset, seed: int) -> list[Indices]:
        """Deal the scoring split out so that each client's share has its own class mix."""
        labels = self.scoring_split(dataset).labels
        return deal(labels, self.class_counts(dataset).astype(float), stream(seed, "test shares"))


def share_out(
    dataset: Dataset,
    *,
    clients: int,
    edges: int,
    num_labels: int,
    partition: str,
    fraction_validation: float,
    seed: int,
) -> Holdings:
    """Set aside validation data, then the server's labels, and deal the rest to clients."""
    labels = dataset.train.labels
    pool, validation = hold_out(labels, fraction_validation, stream(seed, "validation"))
    if fraction_validation and not len(validation):
        raise wrong("fraction-validation", fraction_validation, "that is no sample; raise it.")
    _check_sizes(len(pool), len(dataset.classes), clients, num_labels)
    server = pool[_balanced(labels[pool], num_labels, stream(seed, "labels"))]
    pool = np.setdiff1d(pool, server)
    rng = stream(seed, "partition")
    dealt = parts.build("partition", partition, PARTITIONS, labels[pool], clients, rng)
    return Holdings(
        server=np.sort(server),
        clients=tuple(np.sort(pool[positions]) for positions in dealt),
        edge=np.arange(clients) * edges // clients,
        validation=validation,
    )


def _check_sizes(samples: int, classes: int, clients: int, num_labels: int) -> None:
    if 0 < num_labels < classes:
        raise wrong("num-labels", num_labels, f"use at least {classes}, one for each class.")
    if clients + num_labels <= samples:
        return
    if num_labels >= samples:
        raise wrong(
            "num-labels",
            num_labels,
            f"there are {samples} training samples, and each of the {clients} clients needs "
            f"one; use at most {max(samples - clients, 0)}.",
        )
    raise wrong(
        "clients",
        clients,
        f"each needs a sample, and num-labels = {num_labels} leaves {samples - num_labels} of "
        f"the {samples} training samples; use at most {samples - num_labels}.",
    )


def _balanced(labels: Labels, count: int, rng: np.random.Generator) -> Indices:
    """Choose ``count`` samples, taking one from each class in turn."""
    return np.lexsort((rng.random(len(labels)), class_rank(labels, rng)))[:count]

"""IID and non-IID schemes that partition samples over clients.

Each takes the samples' labels and returns, for each client, positions in those labels. No
sample goes to two clients, and no client is left empty.
"""

import heapq
import math

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from fedflower.core import registry
from fedflower.data.dataset import Indices, Labels


def iid(labels: Labels, clients: int, rng: Generator) -> list[Indices]:
    """Shuffle, and cut into parts whose sizes differ by at most one."""
    return np.array_split(rng.permutation(len(labels)), clients)


def skew(labels: Labels, clients: int, rng: Generator, *, r: float = 0.4) -> list[Indices]:
    """Give each client a main class that makes up a share ``r`` of its data; the rest is IID.

    Zhang et al. 2021, arXiv 2008.11364. Client k's main class is k modulo the number of
    classes. With fewer clients than classes, a client has several.
    """
    if not 0 <= r <= 1:
        raise ValueError("r must be from 0 (IID) to 1 (main classes only).")
    _, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    period = min(clients, len(sizes))
    main = np.arange(clients)[:, None] % period == np.arange(len(sizes)) % period
    ownership = main / main.sum(axis=0)
    shares = r * ownership + (1 - r) * (ownership @ (sizes / sizes.sum()))[:, None]
    return _top_up(split_by_class(labels, shares, rng), 1, rng)


def dirichlet(labels: Labels, clients: int, rng: Generator, *, alpha: float = 0.3) -> list[Indices]:
    """Spread each class by Dirichlet(``alpha``) over the clients that are not yet full.

    Diao et al. 2022, arXiv 2106.01432. The paper resamples until every client has 10
    samples, which need not end; here the largest clients make up the difference.
    """
    if not 0 < alpha <= 1e12:
        raise ValueError(
            "alpha must be above 0, up to 1e12; 0.1 is very uneven and 100 nearly IID."
        )
    sizes = np.bincount(labels)
    shares = np.zeros((clients, len(sizes)))
    for label in rng.permutation(np.flatnonzero(sizes)):
        has_room = shares @ sizes < len(labels) / clients
        shares[has_room, label] = rng.dirichlet(np.full(has_room.sum(), alpha))
    return _top_up(split_by_class(labels, shares, rng), min(10, len(labels) // clients), rng)


def shards(labels: Labels, clients: int, rng: Generator, *, per_client: int = 2) -> list[Indices]:
    """Sort by class, cut into equal shards, and give ``per_client`` of them to each client."""
    if not 1 <= per_client <= len(labels) // clients:
        raise ValueError(f"per-client must be from 1 to {len(labels) // clients} on this data.")
    cut = np.array_split(np.lexsort((rng.random(len(labels)), labels)), clients * per_client)
    assigned = rng.permutation(len(cut)).reshape(clients, per_client)
    return [np.concatenate([cut[shard] for shard in row]) for row in assigned]


def classes(labels: Labels, clients: int, rng: Generator, *, per_client: int = 2) -> list[Indices]:
    """Give each client exactly ``per_client`` classes, and each class equally many clients."""
    present, labels = np.unique(labels, return_inverse=True)
    least = math.ceil(len(present) / clients)
    if not least <= per_client <= len(present):
        raise ValueError(
            f"per-client must be from {least} to {len(present)}, for {clients} clients to cover "
            f"{len(present)} classes."
        )
    holds, holders = np.zeros((clients, len(present))), np.zeros(len(present))
    for row in holds:
        row[np.argsort(holders + rng.random(len(present)))[:per_client]] = 1
        holders += row
    return _top_up(split_by_class(labels, holds, rng), 1, rng)


def unequal(labels: Labels, clients: int, rng: Generator, *, least: int = 100) -> list[Indices]:
    """Partition IID, in sizes of ``least`` plus a Dirichlet(1) share of the rest (HierFAVG)."""
    if not 1 <= least <= len(labels) // clients:
        raise ValueError(f"least must be from 1 to {len(labels) // clients} on this data.")
    rest = rng.multinomial(len(labels) - least * clients, rng.dirichlet(np.ones(clients)))
    return np.split(rng.permutation(len(labels)), np.cumsum(least + rest)[:-1])


def two_classes(labels: Labels, clients: int, rng: Generator) -> list[Indices]:
    """Give client k the classes 2k and 2k + 1, around the circle: SSFL's skewed labels.

    This partitions the few labelled samples, so a client may get none.
    """
    present, labels = np.unique(labels, return_inverse=True)
    if 2 * clients < len(present):
        raise ValueError(f"it takes {math.ceil(len(present) / 2)} clients to cover the classes.")
    holds = (np.arange(len(present)) - 2 * np.arange(clients)[:, None]) % len(present) < 2
    return split_by_class(labels, holds.astype(float), rng)


def split_by_class(labels: Labels, shares: NDArray[np.float64], rng: Generator) -> list[Indices]:
    """Split each class in proportion to its column of ``shares`` (clients by classes).

    Counts are rounded up or down at random, so that no client is favoured. A class whose
    column is all zero goes to nobody.
    """
    clients = len(shares)
    owner = np.full(len(labels), clients)
    for label in np.flatnonzero(shares.sum(axis=0)):
        samples = rng.permutation(np.flatnonzero(labels == label))
        ends = np.cumsum(shares[:, label])
        points = (np.arange(len(samples)) + rng.random()) / max(len(samples), 1)
        owner[samples] = np.searchsorted(ends / ends[-1], points, side="right")
    cuts = np.cumsum(np.bincount(owner, minlength=clients)[:clients])
    return np.split(np.argsort(owner, kind="stable"), cuts)[:clients]


def _top_up(held: list[Indices], least: int, rng: Generator) -> list[Indices]:
    """Move random samples from the largest clients until each client has ``least``."""
    largest = [(-len(part), client) for client, part in enumerate(held)]
    heapq.heapify(largest)
    for client in range(len(held)):
        while len(held[client]) < least:
            _, donor = heapq.heappop(largest)
            place = rng.integers(len(held[donor]))
            held[client] = np.append(held[client], held[donor][place])
            held[donor] = np.delete(held[donor], place)
            heapq.heappush(largest, (-len(held[donor]), donor))
    return held


PARTITIONS: registry.Registry[list[Indices]] = {
    "iid": iid,
    "skew": skew,
    "dirichlet": dirichlet,
    "shards": shards,
    "classes": classes,
    "unequal": unequal,
}
LABEL_PARTITIONS: registry.Registry[list[Indices]] = {"iid": iid, "two-classes": two_classes}

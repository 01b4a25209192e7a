"""Assignments of clients to edges (Liu et al. 2020, arXiv 1905.06641).

Each takes the clients' class counts (a row for each) and returns each client's edge.
"""

import math

import numpy as np
from numpy.random import Generator

from fedflower.core import registry
from fedflower.data.dataset import Indices

Sizes = tuple[int, ...] | None

# For one class to a client, 50 clients and 5 edges: edge e takes this many clients of the
# classes 2e to 2e + 4. That gives every edge ten clients, and leaves none with all classes.
NON_IID_PATTERN = np.array([2, 2, 2, 3, 1])


def blocks(counts: Indices, edges: int, _rng: Generator, *, sizes: Sizes = None) -> Indices:
    """Give each edge a run of consecutive clients: as equal as can be, or of the listed sizes."""
    clients = len(counts)
    if sizes is None:
        return np.arange(clients) * edges // clients
    if len(sizes) != edges or sum(sizes) != clients or min(sizes) < 1:
        raise ValueError(
            f"sizes must be {edges} numbers (one for each edge), each 1 or more, that add up to "
            f"the {clients} clients."
        )
    return np.repeat(np.arange(edges), sizes)


def at_random(counts: Indices, edges: int, rng: Generator, *, sizes: Sizes = None) -> Indices:
    """Shuffle the clients into edges of equal or listed sizes."""
    return rng.permutation(blocks(counts, edges, rng, sizes=sizes))


def listed(counts: Indices, edges: int, _rng: Generator, *, edges_of: tuple[int, ...]) -> Indices:
    """Take each client's edge from a list."""
    if len(edges_of) != len(counts) or set(edges_of) != set(range(edges)):
        raise ValueError(
            f"edges-of must give each of the {len(counts)} clients an edge from 0 to "
            f"{edges - 1}, and use every edge."
        )
    return np.array(edges_of)


def edge_iid(counts: Indices, edges: int, rng: Generator, *, sizes: Sizes = None) -> Indices:
    """Spread the clients of each majority class over all edges."""
    slots = blocks(counts, edges, rng, sizes=sizes)
    place = np.arange(len(slots)) - np.searchsorted(slots, slots)
    in_turn = slots[np.argsort((place + 0.5) / np.bincount(slots)[slots], kind="stable")]
    edge = np.empty(len(slots), np.int64)
    edge[np.lexsort((rng.random(len(slots)), counts.argmax(axis=1)))] = in_turn
    return edge


def edge_non_iid(counts: Indices, edges: int, rng: Generator) -> Indices:
    """Give each edge only clients whose majority class lies in its own half of the classes."""
    majority, classes = counts.argmax(axis=1), counts.shape[1]
    window = math.ceil(classes / min(edges, 2))
    edge = np.empty(len(counts), np.int64)
    for label in np.unique(majority):
        offset = (label - np.arange(edges) * classes // edges) % classes
        pattern = NON_IID_PATTERN[np.minimum(offset, window - 1) * len(NON_IID_PATTERN) // window]
        ends = np.cumsum(pattern * (offset < window))
        group = rng.permutation(np.flatnonzero(majority == label))
        edge[group] = np.searchsorted(ends / ends[-1], (np.arange(len(group)) + 0.5) / len(group))
    if len(np.unique(edge)) < edges:
        raise ValueError("an edge would have no client; use fewer edges, or more clients.")
    return edge


ASSIGNMENTS: registry.Registry[Indices] = {
    "blocks": blocks,
    "random": at_random,
    "listed": listed,
    "edge-iid": edge_iid,
    "edge-non-iid": edge_non_iid,
}

"""Whom each edge samples. Of all its clients, that follows from the seed, so the cloud knows it."""

from collections.abc import Callable

from ..sampling import sample, sample_sizes, stream
from .options import Options
from .topology import Client, Topology


def edge_sample_sizes(options: Options, topology: Topology) -> dict[str, int]:
    """Return how many clients each edge samples for an edge round."""
    return _sizes(options, topology.edges)


def edge_samples(
    options: Options,
    topology: Topology,
    server_round: int,
    edge_round: int,
    is_available: Callable[[int], bool] | None = None,
) -> dict[str, list[Client]]:
    """Return the clients that each edge samples for one edge round: of all, or of the free ones."""
    pools = edges = topology.edges
    if is_available:  # where nobody is free, the messages fail at once and say why
        pools = {e: [c for c in own if is_available(c.node_id)] or own for e, own in edges.items()}
    sizes, position = _sizes(options, pools), (server_round, edge_round)
    return {
        edge: sample(pools[edge], sizes[edge], stream(options.seed, "train", *position, own[0].id))
        for edge, own in edges.items()
    }


def _sizes(options: Options, pools: dict[str, list[Client]]) -> dict[str, int]:
    counts = list(map(len, pools.values()))
    sizes = sample_sizes(counts, options.fraction_train, options.min_train_nodes)
    return dict(zip(pools, sizes, strict=True))

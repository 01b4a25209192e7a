"""Whom each edge samples. It follows from the seed, so the cloud knows it as well as the edge."""

from collections.abc import Callable

from ..sampling import sample, sample_sizes, stream
from .options import Options
from .topology import Client, Topology


def edge_sample_sizes(options: Options, topology: Topology) -> dict[str, int]:
    """Return how many clients each edge samples for an edge round."""
    pools = list(map(len, topology.edges.values()))
    sizes = sample_sizes(pools, options.fraction_train, options.min_train_nodes)
    return dict(zip(topology.edges, sizes, strict=True))


def edge_samples(
    options: Options, topology: Topology, server_round: int, edge_round: int
) -> dict[str, list[Client]]:
    """Return the clients that each edge samples for one edge round."""
    sizes, position = edge_sample_sizes(options, topology), (server_round, edge_round)
    return {
        edge: sample(clients, sizes[edge], stream(options.seed, "train", *position, clients[0].id))
        for edge, clients in topology.edges.items()
    }


def available(topology: Topology, is_available: Callable[[int], bool]) -> Topology:
    """Return the clients that can take a message. An edge with none keeps all, to fail by name."""
    pools = ([c for c in own if is_available(c.node_id)] or own for own in topology.edges.values())
    free = [client for pool in pools for client in pool]
    return topology if len(free) == len(topology.clients) else Topology(free)

"""The topology: which clients take part, and behind which edge."""

import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Client:
    """One client. Order and randomness follow ``id``, since Flower's node ids are random."""

    id: int
    node_id: int
    name: str
    edge: str
    size: int | None = None


class Topology:
    """A value that is replaced, never changed. Edges are combined in its order.

    ``edge_nodes`` has the edges' own node ids, if they are processes of their own. An open
    topology takes in every node that connects. A live one is who is present just now: nobody is
    waited for, and an edge with too few clients skips the round. ``min_groups`` has the fewest
    clients whose aggregate a real edge sends up, so it samples no fewer.
    """

    def __init__(
        self,
        clients: Iterable[Client],
        edge_nodes: Mapping[str, int] | None = None,
        *,
        is_open: bool = False,
        is_live: bool = False,
        min_groups: Mapping[str, int] | None = None,
    ) -> None:
        self.is_live, self.min_groups = is_live, min_groups or {}
        self.clients, self.edge_nodes, self.is_open = list(clients), edge_nodes or {}, is_open
        self.by_node: dict[int, Client] = {}
        self.edges: dict[str, list[Client]] = {}
        for client in self.clients:
            if client.node_id in self.by_node:
                raise ValueError(f"node {client.node_id} is listed twice; it can have one edge")
            self.by_node[client.node_id] = client
            self.edges.setdefault(client.edge, []).append(client)

    @property
    def node_ids(self) -> Collection[int]:
        """The nodes on the Grid: the edges if they are processes, or else the clients."""
        return self.edge_nodes.values() or self.by_node.keys()

    @functools.cached_property
    def edge_members(self) -> dict[str, dict[int, Client]]:
        """Each edge's clients by their node ids."""
        return {edge: {c.node_id: c for c in own} for edge, own in self.edges.items()}

    @functools.cached_property
    def edge_sizes(self) -> dict[str, int]:
        """The samples behind each edge whose clients all have a known size."""
        known = (e for e, own in self.edges.items() if all(c.size is not None for c in own))
        return {edge: sum(client.size or 0 for client in self.edges[edge]) for edge in known}

    @classmethod
    def of_edges(cls, edges: Mapping[str, Iterable[int]]) -> "Topology":
        """Return the given nodes as clients, numbered in the order of their ids."""
        nodes = {str(edge): [int(node) for node in own] for edge, own in edges.items()}
        if not nodes or not all(nodes.values()):
            raise ValueError(f"edges needs at least one edge, and a node on each, not {nodes}")
        pairs = sorted((node, edge) for edge, own in nodes.items() for node in own)
        return cls(Client(k, node, f"node {node}", edge) for k, (node, edge) in enumerate(pairs))

    @classmethod
    def in_blocks(cls, node_ids: Iterable[int], edges: int) -> "Topology":
        """Cut the nodes, in this order, into open edges whose sizes differ by at most one."""
        nodes = list(node_ids)
        clients = (
            Client(k, node, f"node {node}", f"edge-{k * edges // len(nodes)}")
            for k, node in enumerate(nodes)
        )
        return cls(clients, is_open=True)

    def with_newcomers(self, node_ids: Iterable[int]) -> "Topology":
        """Put each unknown node on the smallest edge. Nobody else moves."""
        if not (newcomers := sorted(set(node_ids) - set(self.by_node))):
            return self
        clients = list(self.clients)
        sizes = {edge: len(own) for edge, own in self.edges.items()}
        for node in newcomers:
            edge = min(sizes, key=sizes.__getitem__)
            sizes[edge] += 1
            clients.append(Client(len(clients), node, f"node {node}", edge))
        return Topology(clients, is_open=True)

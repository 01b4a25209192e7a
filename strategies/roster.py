"""Who takes part, behind which edge, and who is drawn."""

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Party:
    """One client. Order and randomness follow ``id``, since Flower's node ids are random."""

    id: int
    node_id: int
    name: str
    edge: str
    size: int | None = None


class Roster:
    """The parties of a run, in (edge, party) order."""

    def __init__(self, parties: Iterable[Party]) -> None:
        self.parties = sorted(parties, key=lambda party: party.id)
        self.by_node: dict[int, Party] = {}
        self.edges: dict[str, list[Party]] = {}
        for party in self.parties:
            if party.node_id in self.by_node:
                raise ValueError(f"node {party.node_id} is listed twice; it can have one edge")
            self.by_node[party.node_id] = party
            self.edges.setdefault(party.edge, []).append(party)
        ordered = (party for members in self.edges.values() for party in members)
        self.position = {party.node_id: place for place, party in enumerate(ordered)}

    @classmethod
    def of_edges(cls, edges: Mapping[str, Iterable[int]]) -> "Roster":
        """Return the given nodes as parties, numbered in the order of their ids."""
        nodes = {str(edge): [int(node) for node in members] for edge, members in edges.items()}
        if not nodes or not all(nodes.values()):
            raise ValueError(f"edges needs at least one edge, and a node on each, not {nodes}")
        pairs = sorted((node, edge) for edge, members in nodes.items() for node in members)
        return cls(Party(k, node, f"node {node}", edge) for k, (node, edge) in enumerate(pairs))

    @classmethod
    def in_blocks(cls, node_ids: Iterable[int], edges: int) -> "Roster":
        """Cut the sorted node ids into blocks whose sizes differ by at most one."""
        nodes = sorted(node_ids)
        blocks: dict[str, list[int]] = {}
        for place, node in enumerate(nodes):
            blocks.setdefault(f"edge-{place * edges // len(nodes)}", []).append(node)
        return cls.of_edges(blocks)

    def with_newcomers(self, node_ids: Iterable[int]) -> "Roster":
        """Put each unknown node on the smallest edge. Nobody else moves."""
        newcomers = sorted(set(node_ids) - set(self.by_node))
        if not newcomers:
            return self
        parties = list(self.parties)
        sizes = {edge: len(members) for edge, members in self.edges.items()}
        for node in newcomers:
            edge = min(sizes, key=sizes.__getitem__)
            sizes[edge] += 1
            parties.append(Party(len(parties), node, f"node {node}", edge))
        return Roster(parties)


def stream(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """Return the random stream for one purpose at one position of a run."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *position])


def number_drawn(members: int, fraction: float) -> int:
    """Return max(1, floor(fraction * members)), where 0.29 of 100 is 29."""
    return max(1, math.floor(fraction * members + 1e-9))


def draw(members: Sequence[Party], fraction: float, rng: np.random.Generator) -> list[Party]:
    """Draw a share of the members uniformly, without replacement, in random order."""
    chosen = rng.choice(len(members), number_drawn(len(members), fraction), replace=False)
    return [members[place] for place in chosen]

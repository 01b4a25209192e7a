"""Edges in this process as the cloud's children: each aggregates its own clients."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict

from ..messaging.arrays import Arrays, from_record, payload_bytes, to_record
from ..messaging.replies import MAX_COUNT, NoUpdate, Update
from ..sampling import stream
from .clients import Clients
from .edge_samples import edge_samples
from .options import EdgeOptions
from .round import Round
from .state import Place
from .statistics import added
from .uplink import pooled_metrics


class LocalEdges(Clients):
    """Runs the edge rounds of one cloud round. An edge process has one with itself alone."""

    def __init__(self, current: Round, options: EdgeOptions) -> None:
        super().__init__(current, options.edge_rounds)
        self._options, self.edge_uplink = options, current.edge_uplink(options)
        self._statistics: dict[str, Arrays] = {}  # of each edge, summed over its edge rounds
        self._models: dict[str, ArrayRecord] = {}  # of the edges that have aggregated
        self._weights: dict[str, float] = {}  # of each one's last step; 0 if its clients abstained
        self._accepted: dict[str, list[Update]] = {edge: [] for edge in current.topology.edges}
        # Each client's last reported weight, by id.
        self._counts = np.zeros(current.topology.id_limit)
        known = current.memory.get("counts", self._counts)[: len(self._counts)]
        self._counts[: len(known)], current.memory["counts"] = known, self._counts

    def train_messages(self, arrays: ArrayRecord, config: Mapping[str, Any]) -> list[Message]:
        """Sample each edge's clients, and send them its model: ``arrays`` until it has its own."""
        current, options, messages = self.round, self._options, []
        # The cloud counts a private round's samples beforehand, so they follow the seed alone.
        is_available = None if current.is_private else current.is_available
        position = current.server_round, current.sub_round
        samples = edge_samples(options, current.topology, *position, is_available)
        for edge, sampled in samples.items():
            model = self._models.get(edge, arrays)
            ids = {client.name: client.id for client in sampled}
            own = current.configure(edge, options.edge_rule, self.step_number, model, ids)
            messages += [self.train_message(c, model, {**config, **own[c.name]}) for c in sampled]
        return messages

    def aggregate(self, replies: Iterable[Message]) -> Iterator[str]:
        """Take the step of each edge that has replies, and yield every edge in turn."""
        groups = self.round.by_tier(replies)
        group = next(groups, None)
        for edge in self.round.topology.edges:
            if group and group[0] == edge:
                self._step(*group)
                group = next(groups, None)
            yield edge

    def updates(self, replies: Iterable[Message]) -> Iterable[Update | NoUpdate]:
        """Take an edge round. After the last, return the updates as the cloud would receive them.

        Each is made only when it is asked for, so that the edges' models do not pile up.
        """
        if self.round.sub_round < self.sub_rounds:
            deque(self.aggregate(replies), maxlen=0)
            return ()
        return map(self._received, map(self.update_of, self.aggregate(replies)))

    def update_of(self, edge: str) -> Update | NoUpdate:
        """Return an edge's model, its weight and its clients' pooled metrics."""
        if edge not in self._weights:
            return NoUpdate(edge, "it had no usable update in any edge round")
        if (record := self._models.pop(edge, None)) is None:
            return Update(edge, 0, {})
        # An edge weighs all its clients, sampled or not. Where they all abstained last, that
        # would void the work of an earlier edge round.
        weight = 0 if self.round.is_private else self._size_of(edge)  # privacy hides sizes
        weight = min(weight or self._weights[edge], MAX_COUNT)
        metrics, model = pooled_metrics(self._accepted[edge]), from_record(record)
        statistics = self._statistics.pop(edge)
        nbytes = payload_bytes(record) + payload_bytes(to_record(statistics))
        return Update(edge, weight, metrics, model, self.round.model, nbytes, statistics)

    def content_of(self, update: Update) -> RecordDict:
        """Return an edge's update as it travels, compressed if that is asked for."""
        first = self.round.topology.edges[update.sender][0].id
        rng = stream(self._options.seed, "edge compression", self.round.server_round, first)
        return self.edge_uplink.write(update, rng)

    def _size_of(self, edge: str) -> float:
        topology = self.round.topology
        if edge in topology.edge_sizes:
            return topology.edge_sizes[edge]
        clients = topology.edges[edge]
        return sum(float(self._counts[c.id]) if c.size is None else c.size for c in clients)

    def _received(self, update: Update | NoUpdate) -> Update | NoUpdate:
        if isinstance(update, NoUpdate) or not self.edge_uplink.compressor:
            return update
        return self.edge_uplink.read(update.sender, self.content_of(update), self.round.model)

    def _step(self, edge: str, replies: Iterable[Message]) -> None:
        current, options = self.round, self._options
        base = from_record(self._models[edge]) if edge in self._models else current.model
        place = Place(edge, current.sub_round)
        step = current.step(place, base, options.edge_rule, options.edge_quorum)
        for client_id, weight in self.collect(step, replies, lambda _: base).items():
            self._counts[client_id] = weight
        if model := step.finish():
            current.observer.on_aggregation(place, base, model)
            self._weights[edge] = step.weight
            self._accepted[edge] += step.accepted
            self._statistics[edge] = added(self._statistics.get(edge, {}), step.statistics.total())
            del step  # its float64 sum is twice the model's size
            self._models[edge] = to_record(model)
        elif not step.lost:
            self._weights.setdefault(edge, 0)

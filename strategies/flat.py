"""Any Flower strategy as the only tier, with checked replies, a deadline and a quorum."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from .adapters.flower import FlowerAdapter, Request
from .base import RoundStrategy, streaming
from .messaging import Arrays, ModelSpec, Update, from_record, to_record
from .rules.bound import Bound, two_tier_bound
from .sampling import sample_sizes
from .tier.clients import Clients
from .tier.options import require_enough
from .tier.round import Round
from .tier.state import Place
from .tier.topology import Client, Topology


class FlatStrategy(RoundStrategy):
    """Lets ``inner`` sample the clients, write their config and combine their models.

    A cloud round is ``sub_rounds`` of its rounds, which it sees numbered without a break.
    """

    def __init__(self, inner: Strategy, sub_rounds: int, **options: Any) -> None:
        super().__init__(**options)
        self.inner, self._sub_rounds = inner, sub_rounds
        self._sent: dict[str, Arrays] = {}

    def summary(self) -> None:
        """Log the inner strategy's settings."""
        self.inner.summary()

    def bad_client_bound(self, topology: Topology, hostile_edges: int = 0) -> Bound:
        """Return how many Byzantine clients the inner strategy is sure to tolerate."""
        fraction = getattr(self.inner, "fraction_train", 1.0)
        return two_tier_bound(self.inner, sample_sizes([len(topology.clients)], fraction), None)

    def require_enough_updates(self, topology: Topology) -> None:
        """Raise ``TooFewUpdatesError`` if a quorum or the strategy could never be satisfied."""
        [size] = sample_sizes([len(topology.clients)], self.fraction_train)
        names = "inner", "edge_quorum", "cloud_quorum"
        require_enough(self, names, size, "the clients sampled")

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return the inner strategy's messages, completed for our clients."""
        clients = self._begin_sub_round(server_round, arrays, grid)
        current, messages, self._sent = clients.round, [], {}
        in_order = (client for own in current.topology.edges.values() for client in own)
        current.tiers = Topology(dataclasses.replace(client, edge="cloud") for client in in_order)
        for client, request in self._ask(current, "train", clients.step_number, arrays, config):
            self._sent[client.name] = sent = current.model | (request.arrays or {})
            model = to_record(sent) if request.arrays else arrays
            messages.append(clients.train_message(client, model, request.config))
        return messages

    @streaming
    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Hand the valid replies to the inner strategy."""
        clients = self._training()
        current, quorum = clients.round, max(self.edge_quorum, self.cloud_quorum)
        step = current.step(Place("cloud", current.sub_round), current.model, self.inner, quorum)
        for _, own in current.by_tier(replies):
            clients.collect(step, own, lambda client: self._sent[client.name])
        return self._end_sub_round(current.finish_cloud_step(step))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send the model to the clients that the inner strategy picks."""
        clients, step = self._evaluation(server_round), server_round * self._sub_rounds
        asked = self._ask(clients.round, "evaluate", step, arrays, config)
        return [clients.message(c, MessageType.EVALUATE, arrays, each.config) for c, each in asked]

    @streaming
    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Hand the valid replies to the inner strategy."""
        if (ours := super().aggregate_evaluate(server_round, replies)) is None:
            return None
        current = self._evaluation(server_round).round
        updates = [
            Update(r.party, r.examples, r.metrics) for r in current.report.results if r.examples
        ]
        return MetricRecord({**ours, **(self._adapter(current).evaluate(updates) or {})})

    def _children_of(self, current: Round) -> Clients:
        return Clients(current, self._sub_rounds)

    def _adapter(self, current: Round) -> FlowerAdapter:
        adapter = current.rule_of("cloud", self.inner).adapter
        assert adapter is not None
        return adapter

    def _ask(
        self, current: Round, kind: str, step: int, arrays: ArrayRecord, config: ConfigRecord
    ) -> list[tuple[Client, Request]]:
        model, clients = from_record(arrays), current.topology.clients
        spec, ids = ModelSpec(model, self.buffers), {client.name: client.id for client in clients}
        asked = self._adapter(current).configure(kind, step, model, spec, ids, config)
        return [(client, asked[client.name]) for client in clients if client.name in asked]

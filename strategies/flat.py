"""Any Flower strategy as the only tier, with checked replies, a deadline and a quorum."""

import functools
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from .base import RoundStrategy
from .hooks import Contents
from .messaging import ModelSpec, from_record
from .report import CLOUD, RoundReport
from .rules.bound import Bound, two_tier_bound
from .sampling import sample_sizes
from .tier.aggregators import RuleAggregator
from .tier.children import Clients
from .tier.context import RoundContext
from .tier.flower_rule import FlowerAdapter
from .tier.options import require_enough
from .tier.tier import Tier
from .tier.update import Update
from .topology import Topology


class FlatStrategy(RoundStrategy):
    """Lets ``inner`` sample the clients, write their config and combine their models.

    A cloud round is ``sub_rounds`` of its rounds, which it sees numbered without a break.
    """

    def __init__(self, inner: Strategy, sub_rounds: int, **options: Any) -> None:
        super().__init__(**options)
        self.inner, self._sub_rounds = inner, sub_rounds

    def bad_client_bound(self, topology: Topology, hostile_edges: int = 0) -> Bound:
        """Return how many Byzantine clients the inner strategy is sure to tolerate."""
        fraction = getattr(self.inner, "fraction_train", 1.0)
        return two_tier_bound(self.inner, sample_sizes([len(topology.clients)], fraction), None)

    def require_enough_updates(self, topology: Topology) -> None:
        """Raise ``TooFewUpdatesError`` if a quorum or the strategy could never be satisfied."""
        [size] = sample_sizes([len(topology.clients)], self.fraction_train)
        names = "inner", "edge_quorum", "cloud_quorum"
        require_enough(self, names, size, "the clients sampled")

    def _cloud_tier(self, context: RoundContext) -> Tier:
        topology = context.state.topology
        assert topology is not None
        clients = Clients(context, CLOUD.tier, topology.by_node)
        rule = functools.partial(context.rule, CLOUD.tier, self.inner, samples=True)
        quorum = max(self.edge_quorum, self.cloud_quorum)
        return Tier(
            CLOUD.tier,
            0,
            clients,
            schedule=lambda step: topology.clients,
            aggregator=functools.partial(RuleAggregator, clients, rule, quorum),
            rounds=self._sub_rounds,
            observers=context.observers,
        )

    def _summary_lines(self) -> list[str]:
        return [f"{type(self.inner).__name__} over all clients"]

    def _rules_of_tiers(self) -> list[Strategy]:
        return [self.inner]

    def _evaluation_messages(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Send the model to the clients that the inner strategy picks."""
        nodes, model = self._open_evaluation or self._evaluators(grid), from_record(arrays)
        clients = {client.name: client for client in nodes.members.values()}
        ids, spec = {name: c.id for name, c in clients.items()}, ModelSpec(model, self.buffers)
        step = server_round * self._sub_rounds
        requests = self._inner_adapter().configure("evaluate", step, model, spec, ids, config)
        return [
            message
            for name, request in requests.items()
            for message in nodes.evaluation_messages([clients[name]], arrays, request.config)
        ]

    def _evaluation_metrics(self, report: RoundReport, contents: Contents) -> MetricRecord | None:
        if (ours := super()._evaluation_metrics(report, contents)) is None:
            return None
        updates = [Update(r.party, r.examples, r.metrics) for r in report.results if r.examples]
        return MetricRecord({**ours, **(self._inner_adapter().evaluate(updates) or {})})

    def _inner_adapter(self) -> FlowerAdapter:
        rule = self.tier_rules.of(CLOUD.tier, self.inner, self._last_round, self.seed, samples=True)
        assert rule.adapter is not None
        return rule.adapter

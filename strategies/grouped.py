"""Grouped averaging: SSFL (Zhang et al. 2021, arXiv 2008.11364)."""

import functools
from collections.abc import Callable, Collection, Sequence

from flwr.app import ArrayRecord
from flwr.serverapp import Grid

from .base import RoundStrategy
from .compression import ERROR_KEY, Compressor
from .errors import TooFewUpdatesError
from .messaging import Arrays, to_record
from .messaging.metrics import pooled_metrics
from .report import CLOUD, Place
from .rules import require_whole
from .rules.bound import Bound, two_tier_bound
from .rules.means import Mean
from .rules.traits import AnyRule, rule_or
from .sampling import sample, sample_sizes, stream
from .tier.aggregators import RuleAggregator
from .tier.children import Clients, Tiers, Updates
from .tier.context import RoundContext
from .tier.discovery import connected
from .tier.options import MetricsFn, TooFew, require_enough
from .tier.rule import TierRule
from .tier.tier import Tier
from .tier.update import MODEL, Step, Task, Update
from .topology import Client, Topology

ServerTraining = Callable[[int, int, ArrayRecord], ArrayRecord]


class GroupedStrategy(RoundStrategy):
    """Clients are split into new groups in each period, and each group keeps its own model.

    With the server's model s, trained beside the clients, a group of n becomes
    (s + n * rule(clients)) / (n + 1): the trusted model never enters a trim. The global model
    is the mean of the groups'. The server goes on from it and clients from their group's, so
    groups mix only through the server. One group is FedAvg with the server as one more client.

    Without ``server_train``, one client of each group goes on from the global model instead.

    Parameters
    ----------
    groups
        The number of groups. Their sizes differ by at most one.
    periods
        Periods in one round, after which the global model is evaluated.
    server_train
        ``(server_round, period, arrays) -> arrays``: the server's training on its own labels.
    group_rule, cloud_rule
        How a group's clients, and the groups, are combined. The default is ``Mean()``.
    fraction_train
        The share of all clients that is sampled for each period.

    The other parameters are those of ``HierarchicalStrategy``, with a group for an edge.
    """

    def __init__(
        self,
        groups: int = 2,
        periods: int = 1,
        *,
        server_train: ServerTraining | None = None,
        group_rule: AnyRule | None = None,
        cloud_rule: AnyRule | None = None,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 1.0,
        client_compression: Compressor | None = None,
        min_available_nodes: int | None = None,
        edge_quorum: int = 1,
        cloud_quorum: int = 1,
        too_few: TooFew = "skip",
        buffers: Collection[str] | None = None,
        window: int | None = None,
        seed: int = 0,
        min_train_nodes: int = 1,
        min_evaluate_nodes: int = 1,
        weighted_by_key: str = "num-examples",
        arrayrecord_key: str = "arrays",
        configrecord_key: str = "config",
        train_metrics_aggr_fn: MetricsFn | None = None,
        evaluate_metrics_aggr_fn: MetricsFn | None = None,
    ) -> None:
        super().__init__(
            fraction_train=fraction_train,
            fraction_evaluate=fraction_evaluate,
            client_compression=client_compression,
            min_available_nodes=min_available_nodes,
            edge_quorum=edge_quorum,
            cloud_quorum=cloud_quorum,
            too_few=too_few,
            buffers=buffers,
            window=window,
            seed=seed,
            min_train_nodes=min_train_nodes,
            min_evaluate_nodes=min_evaluate_nodes,
            weighted_by_key=weighted_by_key,
            arrayrecord_key=arrayrecord_key,
            configrecord_key=configrecord_key,
            train_metrics_aggr_fn=train_metrics_aggr_fn,
            evaluate_metrics_aggr_fn=evaluate_metrics_aggr_fn,
        )
        self.groups = require_whole("groups", groups)
        self.periods = require_whole("periods", periods)
        self.server_train = server_train
        self.group_rule = rule_or("group_rule", group_rule, Mean())
        self.cloud_rule = rule_or("cloud_rule", cloud_rule, Mean())

    def _cloud_tier(self, context: RoundContext) -> Tier:
        """Return the cloud, whose children are groups that it forms anew in each period."""
        groups = _Groups(context, self.server_train)
        rule = functools.partial(self._rule_of, context, CLOUD.tier)
        schedule = functools.partial(self._form_groups, context, groups)
        aggregator = functools.partial(RuleAggregator, groups, rule, self.cloud_quorum)
        return Tier(
            CLOUD.tier, 0, groups, schedule, aggregator, self.periods, observers=context.observers
        )

    def bad_client_bound(self, topology: Topology, hostile_edges: int = 0) -> Bound:
        """Return how many Byzantine clients the rules are sure to tolerate.

        The cloud's rule adds nothing: a spoiled group keeps its model, and any may be next.
        """
        sizes = [self._sample_size(topology) // self.groups] * self.groups
        both = two_tier_bound(self.group_rule, sizes, self.cloud_rule)
        own = two_tier_bound(self.group_rule, sizes, None, too_few=self.too_few)
        statement = own.statement or (both.statement and "Sure to tolerate 0 bad clients.")
        return Bound(own.clients, own.always, statement, both.warnings)

    def require_enough_updates(self, topology: Topology) -> None:
        """Raise ``TooFewUpdatesError`` if a quorum or a rule could never be satisfied."""
        sampled, groups = self._sample_size(topology), self.groups
        if not (size := sampled // groups):
            advice = f"only {sampled} clients are sampled; use at most {sampled}."
            raise TooFewUpdatesError("groups", groups, advice)
        require_enough(self, ("group_rule", "edge_quorum"), size, "the clients sampled")
        require_enough(self, ("cloud_rule", "cloud_quorum"), groups, "the number of groups")

    def _form_groups(self, context: RoundContext, groups: "_Groups", step: Step) -> list[Tier]:
        topology = context.state.topology
        assert topology is not None
        rng = stream(self.seed, "train", step.number)
        sampled, tiers = sample(topology.clients, self._sample_size(topology), rng), []
        for number in range(self.groups):
            own = [c for k, c in enumerate(sampled) if k * self.groups // len(sampled) == number]
            members = _Members(context, name := f"group-{number}", own, groups)
            rule = functools.partial(self._rule_of, context, name)
            aggregator = functools.partial(RuleAggregator, members, rule, self.edge_quorum)
            tiers.append(Tier(name, number, members, members.everyone, aggregator))
        return tiers

    def _rule_of(self, context: RoundContext, tier: str) -> TierRule:
        return context.rule(tier, self.cloud_rule if tier == CLOUD.tier else self.group_rule)

    def _summary_lines(self) -> list[str]:
        return [
            f"{type(self).__name__}: {self.groups} groups, {self.periods} periods",
            f"\tGroups: {self.group_rule!r} on a share {self.fraction_train:g} of clients",
            f"\tCloud: {self.cloud_rule!r}; the server trains: {bool(self.server_train)}",
        ]

    def _discover(self, grid: Grid, timeout: float) -> Topology:
        return Topology.in_blocks(connected(grid, self.groups, self, timeout), 1)

    def _rules_of_tiers(self) -> list[AnyRule]:
        return [self.group_rule, self.cloud_rule]

    def _sample_size(self, topology: Topology) -> int:
        return sample_sizes([len(topology.clients)], self.fraction_train, self.min_train_nodes)[0]


class _Groups(Tiers):
    """Each group goes on from its own model, and then mixes the server's into it."""

    def __init__(self, context: RoundContext, server_train: ServerTraining | None) -> None:
        assert context.state.topology is not None
        super().__init__(context, CLOUD.tier, None, len(context.state.topology.clients))
        self.server_train = server_train
        self.global_model: Arrays = {}

    def place(self, step: Step) -> Place:
        return Place(self.tier, step.index_in_round)

    def record(self, place: Place, update: Update) -> None:
        self.context.report.traffic[self.uplink_name] += update.nbytes

    async def updates(self, step: Step, tasks: Sequence[Task]) -> Updates:
        models, self.global_model = self.context.state.group_models, tasks[0].model
        tasks = [task._replace(model=models.get(task.child.name, task.model)) for task in tasks]
        valid = [u async for u in super().updates(step, tasks) if isinstance(u, Update)]
        server = self._server_model(step)
        if len(valid) < self.context.options.cloud_quorum:  # no group moves; the cloud says why
            for update in valid:
                yield Update(update.sender, 0, {})
            return
        trained = {update.sender: update for update in valid if update.weight}
        everyone = [(each.weight, each.metrics) for task in tasks for each in task.child.senders]
        for group, start, _ in tasks:
            idle = Update(group.name, 1.0, pooled_metrics(everyone, ERROR_KEY), {MODEL: start})
            update = trained.get(group.name, idle)
            model = models[group.name] = self._mixed(
                update.payloads[MODEL], len(group.senders), server
            )
            for observer in self.context.observers:
                observer.on_aggregation(Place(group.name, step.index_in_round), start, model)
            nbytes = sum(array.nbytes for array in model.values())
            yield update._replace(payloads={**update.payloads, MODEL: model}, nbytes=nbytes)

    def _server_model(self, step: Step) -> Arrays | None:
        if self.server_train is None:
            return None
        position = step.server_round, step.index_in_round
        return self.context.spec.read(self.server_train(*position, to_record(self.global_model)))

    def _mixed(self, model: Arrays, clients: int, server: Arrays | None) -> Arrays:
        if server is None or not clients:
            return server or model
        spec = self.context.spec
        return spec.moved(model, spec.change(model, server) / (clients + 1))


class _Members(Clients):
    """A group's clients. Without a server, the first goes on from the global model."""

    def __init__(
        self, context: RoundContext, group: str, clients: Sequence[Client], groups: _Groups
    ) -> None:
        super().__init__(context, group, {client.node_id: client for client in clients})
        self._groups = groups

    def everyone(self, step: Step) -> list[Client]:
        return list(self.members.values())

    def updates(self, step: Step, tasks: Sequence[Task]) -> Updates:
        if self._groups.server_train is None:
            tasks = [tasks[0]._replace(model=self._groups.global_model), *tasks[1:]]
        return super().updates(step, tasks)

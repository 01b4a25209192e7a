"""Grouped averaging: SSFL (Zhang et al. 2021, arXiv 2008.11364)."""

import dataclasses
from collections.abc import Callable, Collection, Iterable

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from .base import RoundStrategy, streaming
from .compression import Compressor
from .errors import TooFewUpdatesError
from .messaging import Arrays, Update, to_record
from .rules import require_whole
from .rules.bound import Bound, two_tier_bound
from .rules.means import Mean
from .rules.traits import AnyRule, rule_or
from .sampling import sample, sample_sizes, stream
from .tier.clients import Clients
from .tier.discovery import connected
from .tier.options import MetricsFn, TooFew, require_enough
from .tier.round import Round, log
from .tier.state import Place
from .tier.topology import Client, Topology
from .tier.uplink import pooled_metrics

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
        self.groups, self.periods = (
            require_whole("groups", groups),
            require_whole("periods", periods),
        )
        self.server_train = server_train
        self.group_rule = rule_or("group_rule", group_rule, Mean())
        self.cloud_rule = rule_or("cloud_rule", cloud_rule, Mean())
        self._names = [f"group-{group}" for group in range(groups)]

    def summary(self) -> None:
        """Log the strategy's settings."""
        log.info("%s: %d groups, %d periods", type(self).__name__, self.groups, self.periods)
        log.info("\tGroups: %r on a share %g of clients", self.group_rule, self.fraction_train)
        log.info("\tCloud: %r; the server trains: %s", self.cloud_rule, bool(self.server_train))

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

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Split the sampled clients into groups, and send each its group's model."""
        clients = self._begin_sub_round(server_round, arrays, grid)
        current, step = clients.round, clients.step_number
        rng = stream(self.seed, "train", server_round, current.sub_round)
        sampled = sample(current.topology.clients, self._sample_size(current.topology), rng)
        current.tiers = Topology(
            dataclasses.replace(client, edge=self._names[k * self.groups // len(sampled)])
            for k, client in enumerate(sampled)
        )
        ids = {group: k for k, group in enumerate(self._names)}
        from_cloud = current.configure("cloud", self.cloud_rule, step, arrays, ids)
        messages = []
        for group, sampled in current.tiers.edges.items():
            own, ids = to_record(_group_model(current, group)), {c.name: c.id for c in sampled}
            asked = current.configure(group, self.group_rule, step, own, ids)
            for client in sampled:
                model = arrays if self._gets_global_model(current, client) else own
                entries = {**config, **from_cloud[group], **asked[client.name]}
                messages.append(clients.train_message(client, model, entries))
        return messages

    @streaming
    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Update each group's model, and return the new global model."""
        clients = self._training()
        current, server = clients.round, None
        if self.server_train:
            trained = self.server_train(server_round, current.sub_round, to_record(current.model))
            server = current.spec.read(trained)

        def sent(client: Client) -> Arrays:
            is_global = self._gets_global_model(current, client)
            return current.model if is_global else _group_model(current, client.edge)

        fresh, sums, valid = {}, {}, []
        for group, own in current.by_tier(replies):
            place, before = Place(group, current.sub_round), _group_model(current, group)
            step = current.step(place, before, self.group_rule, self.edge_quorum)
            clients.collect(step, own, sent)
            if model := step.finish():
                fresh[group] = model, step.accepted, step.weight
                sums[group] = step.statistics.total()
            valid += [] if step.lost else [group]
        place = Place("cloud", current.sub_round)
        cloud = current.step(place, current.model, self.cloud_rule, self.cloud_quorum)
        if len(valid) < self.cloud_quorum:  # no group moves, and the step says why
            for group in valid:
                cloud.add(Update(group, 0, {}))
        else:
            everyone = [update for _, accepted, _ in fresh.values() for update in accepted]
            for group in self._names:
                model, accepted, weight = fresh.get(group, (_group_model(current, group), [], 1.0))
                kept = _keep(current, group, model, len(accepted), server)
                metrics = pooled_metrics(accepted or everyone)
                cloud.add(Update(group, weight, metrics, kept, statistics=sums.get(group, {})))
        return self._end_sub_round(current.finish_cloud_step(cloud))

    def _discover(self, grid: Grid, timeout: float) -> Topology:
        return Topology.in_blocks(connected(grid, self.groups, self, timeout), 1)

    def _children_of(self, current: Round) -> Clients:
        return Clients(current, self.periods)

    def _sample_size(self, topology: Topology) -> int:
        return sample_sizes([len(topology.clients)], self.fraction_train, self.min_train_nodes)[0]

    def _gets_global_model(self, current: Round, client: Client) -> bool:
        return self.server_train is None and client is current.tiers.edges[client.edge][0]


def _group_model(current: Round, group: str) -> Arrays:
    """Return a group's model, which is the global one until the group has its own."""
    return {name: current.memory.get(f"{group}/{name}", a) for name, a in current.model.items()}


def _keep(current: Round, group: str, model: Arrays, clients: int, server: Arrays | None) -> Arrays:
    """Mix the server's model into what a group's clients made, and remember the result."""
    spec = current.spec
    if server is not None:
        mixed = spec.flatten(model).astype(np.float64) * (clients / (clients + 1))
        mixed += spec.flatten(server).astype(np.float64) / (clients + 1)
        model = spec.unflatten(mixed, model if clients else server)
    current.observer.on_aggregation(
        Place(group, current.sub_round), _group_model(current, group), model
    )
    current.memory |= {f"{group}/{name}": array for name, array in model.items()}
    for link in ("cloud_to_edge", "edge_to_cloud"):
        current.report.traffic[link] += sum(array.nbytes for array in model.values())
    return model

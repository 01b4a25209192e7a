"""Grouped averaging: SSFL (Zhang et al. 2021, arXiv 2008.11364)."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from .base import RoundStrategy, log
from .bound import Bound, two_tier_bound
from .compression import Compressor
from .enrolment import connected, require_enough, require_quorum
from .layout import Arrays, to_record
from .roster import Party, Roster, draw, number_drawn, stream
from .rounds import Answer, Place
from .rules import require_whole
from .rules.means import Mean
from .tier import TooFew
from .tier_rule import AnyRule, rule_or

ServerTraining = Callable[[int, int, ArrayRecord], ArrayRecord]


@dataclass
class _Period:
    """Who was drawn for a period, in slot order, with each one's group and starting model."""

    groups: dict[int, str] = field(default_factory=dict)
    slots: dict[int, int] = field(default_factory=dict)
    from_mean: set[int] = field(default_factory=set)


class GroupedStrategy(RoundStrategy):
    """Clients are dealt into groups afresh each period, and each group keeps its own model.

    With the server's model s, trained beside the clients, a group of n becomes
    (s + n * rule(clients)) / (n + 1): the trusted model never enters a trim. The global model
    is the mean of the groups'. The server goes on from it and clients from their group's, so
    groups mix only through the server. One group is FedAvg with the server as a party.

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
        The share of all clients that is drawn for each period.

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
        buffers: Collection[str] = (),
        window: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(
            exchanges=require_whole("periods", periods),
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
        )
        self.groups, self.periods = require_whole("groups", groups), periods
        self.server_train = server_train
        self.group_rule = rule_or("group_rule", group_rule, Mean())
        self.cloud_rule = rule_or("cloud_rule", cloud_rule, Mean())
        self._names = [f"group-{group}" for group in range(groups)]
        self._period = _Period()

    def summary(self) -> None:
        """Log the strategy's settings."""
        log.info("%s: %d groups, %d periods", type(self).__name__, self.groups, self.periods)
        log.info("\tGroups: %r on a share %g of clients", self.group_rule, self.fraction_train)
        log.info("\tCloud: %r; the server trains: %s", self.cloud_rule, bool(self.server_train))

    def bad_client_bound(self, hostile_edges: int = 0) -> Bound:
        """Return how many bad clients the rules are sure to tolerate, among those enrolled.

        The cloud's rule adds nothing: a spoiled group keeps its model, and any may be next.
        """
        size = number_drawn(len(self._roster.parties), self.fraction_train) // self.groups
        sizes = dict.fromkeys(self._names, size)
        both = two_tier_bound(self.group_rule, sizes, self.cloud_rule)
        own = two_tier_bound(self.group_rule, sizes, None, too_few=self.too_few)
        statement = own.statement or (both.statement and "Sure to tolerate 0 bad clients.")
        return Bound(own.clients, own.always, statement, both.warnings)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Deal the drawn clients into groups, and send each its group's model."""
        current = self._ensure_round(arrays, grid)
        rng = stream(self.seed, "train", server_round, current.edge_round)
        drawn = draw(self._roster.parties, self.fraction_train, rng)
        models = {group: to_record(self._group_model(group)) for group in self._names}
        self._period = period = _Period()
        led = set()
        for slot, party in enumerate(drawn):
            group = self._names[slot * self.groups // len(drawn)]
            period.groups[party.node_id], period.slots[party.node_id] = group, slot
            if self.server_train is None and group not in led:
                led.add(group)
                period.from_mean.add(party.node_id)
        step, numbers = self._step(server_round), {g: k for k, g in enumerate(self._names)}
        from_cloud = self._entries("cloud", self.cloud_rule, step, arrays, numbers)
        messages = []
        for group, members in groupby(drawn, key=self._tier_of):
            parties = list(members)
            numbers = {party.name: party.id for party in parties}
            asked = self._entries(group, self.group_rule, step, models[group], numbers)
            for party in parties:
                model = arrays if party.node_id in period.from_mean else models[group]
                entries = {**config, **from_cloud[group], **asked[party.name]}
                messages.append(self._train_message(party, server_round, model, entries))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Update each group's model, and return the new global model."""
        current, period = self._current(), self._period
        server = None
        if self.server_train:
            trained = self.server_train(server_round, current.edge_round, to_record(current.start))
            server = current.layout.read(trained)
        place = Place("cloud", current.edge_round)
        cloud = self._tier(place, current.start, self.cloud_rule, self.cloud_quorum)
        pairs = ((p, reply) for p, reply in self._in_order(replies) if p.node_id in period.groups)
        fresh, sound = {}, 0
        for group, members in groupby(pairs, key=lambda pair: period.groups[pair[0].node_id]):
            before = self._group_model(group)
            tier = self._tier(place._replace(tier=group), before, self.group_rule, self.edge_quorum)
            for party, reply in members:
                sent = current.start if party.node_id in period.from_mean else before
                tier.receive(party.name, reply, sent, self.client_compression)
            if combined := tier.finish():
                model = combined.model(current.layout)
                fresh[group] = (model, combined.updates, combined.weight)
            sound += not tier.lost
        if sound and not cloud.lacks_quorum(sound):
            for group in self._names:
                model, clients, weight = fresh.get(group, (self._group_model(group), 0, 1.0))
                kept = self._keep(group, model, clients, server)
                cloud.add(kept, Answer(place, group, weight, {}))
        result = cloud.finish()
        # A round is lost when each of its periods is.
        self._report.lost = cloud.lost and (self._report.lost or current.edge_round == 1)
        if result:
            mean = result.model(current.layout)
            self._observer.tier(cloud.place, current.start, mean)
            current.start = mean
        return to_record(current.start) if result else None, self._end_exchange()

    def _enrol(self, grid: Grid, timeout: float) -> None:
        if self._roster.parties:
            self._admit_newcomers(grid)
        else:
            nodes = connected(grid, self.groups, self.min_available_nodes, timeout)
            self._roster = Roster.in_blocks(nodes, 1)
        drawn = number_drawn(len(self._roster.parties), self.fraction_train)
        if drawn < self.groups:
            raise ValueError(f"groups is {self.groups}, but only {drawn} clients are drawn")
        groups, members = (self.groups, "groups are"), (drawn // self.groups, "a group has")
        require_quorum("cloud_quorum", self.cloud_quorum, *groups)
        require_enough("cloud_rule", self.cloud_rule, self.too_few, *groups)
        require_quorum("edge_quorum", self.edge_quorum, *members)
        require_enough("group_rule", self.group_rule, self.too_few, *members)

    def _tier_of(self, party: Party) -> str:
        return self._period.groups[party.node_id]

    def _position(self, node_id: int) -> int:
        return self._period.slots.get(node_id, len(self._period.slots) + super()._position(node_id))

    def _group_model(self, group: str) -> Arrays:
        """Return a group's model, which is the global one until the group has its own."""
        start = self._current().start
        return {name: self._memory.get(f"{group}/{name}", start[name]) for name in start}

    def _keep(self, group: str, model: Arrays, clients: int, server: Arrays | None) -> Arrays:
        """Mix the server's model into what a group's clients made, and remember the result."""
        current, layout = self._current(), self._current().layout
        if server is not None:
            mixed = layout.flatten(model).astype(np.float64) * (clients / (clients + 1))
            mixed += layout.flatten(server).astype(np.float64) / (clients + 1)
            integers = {name: (model if clients else server)[name] for name in layout.integers}
            model = layout.unflatten(mixed, integers)
        self._observer.tier(Place(group, current.edge_round), self._group_model(group), model)
        self._memory |= {f"{group}/{name}": array for name, array in model.items()}
        for link in ("cloud_to_edge", "edge_to_cloud"):
            self._report.traffic[link] += sum(array.nbytes for array in model.values())
        return model

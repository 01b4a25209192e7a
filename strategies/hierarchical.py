"""Client-edge-cloud training: HierFAVG (Liu et al. 2020, arXiv 1905.06641) with any rules."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby, starmap

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from .base import RoundStrategy, log
from .bound import Bound, two_tier_bound
from .compression import Compressor
from .enrolment import connected, require_enough, require_quorum, wait_for_named
from .exchange import UNKNOWN_ERROR, unaddressed
from .layout import Layout, from_record, payload_bytes, to_record
from .replies import COUNT_KEY, MAX_COUNT
from .roster import Party, Roster, draw, number_drawn, stream
from .rounds import Place
from .rules import Vector, require_whole
from .rules.means import WeightedMean
from .sabotage import Delivery, sabotage
from .tier import TooFew
from .tier_rule import AnyRule, rule_or


class HierarchicalStrategy(RoundStrategy):
    """Edges aggregate their clients ``edge_rounds`` times; then the cloud aggregates the edges.

    It works with any ClientApp that replies with its arrays and ``num-examples``. A reply
    that is late, failed, misshapen or not finite is dropped by name, and one with 0 examples
    abstains. ``configure_train`` and ``aggregate_train`` are called once for each edge round,
    for all edges together.

    Parameters
    ----------
    edges
        A number of edges, which share the nodes in the order of their ids, or a mapping from
        each edge's name to its node ids.
    edge_rounds
        Edge rounds in one cloud round.
    edge_rule, cloud_rule
        Any callable ``(updates, counts) -> array``, or a Flower strategy, of which each edge
        gets a copy. The default is ``WeightedMean()``.
    fraction_train
        The share of each edge's clients that is drawn afresh for each edge round.
    fraction_evaluate
        The share of all clients that scores the model after each cloud round.
    cloud_momentum
        Momentum on the cloud's update: v = momentum * v + update, and the model moves by v.
    client_compression, edge_compression
        ``Sparsify(...)`` or ``StochasticRounding(...)`` on the uplink from clients, or from
        edges. A ClientApp compresses if it has ``compression_mod``, and may also decline.
    min_available_nodes
        With a number of edges: how many nodes to wait for. By default the strategy starts
        once each edge has one and no more are arriving. Later nodes join the smallest edge.
    edge_quorum, cloud_quorum
        The sound replies that an edge needs from clients, and the cloud from edges. A tier
        with fewer sits out. An abstention is a sound reply.
    too_few
        When a tier has fewer updates than its rule needs: ``"skip"`` its step, raise an
        ``"error"``, or take their plain ``"mean"``. Each is logged.
    buffers
        Names of arrays, such as normalisation statistics, that get no momentum.
    window
        The most messages in flight. By default, what fits in 256 MiB, and at least 8.
    seed
        Fixes which clients are drawn.
    """

    def __init__(
        self,
        edges: int | Mapping[str, Iterable[int]] = 2,
        edge_rounds: int = 1,
        *,
        edge_rule: AnyRule | None = None,
        cloud_rule: AnyRule | None = None,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 1.0,
        cloud_momentum: float = 0.0,
        client_compression: Compressor | None = None,
        edge_compression: Compressor | None = None,
        min_available_nodes: int | None = None,
        edge_quorum: int = 1,
        cloud_quorum: int = 1,
        too_few: TooFew = "skip",
        buffers: Collection[str] = (),
        window: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(
            exchanges=require_whole("edge_rounds", edge_rounds),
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
        if isinstance(edges, Mapping):
            self.use_roster(Roster.of_edges(edges))
        self._edges = len(edges) if isinstance(edges, Mapping) else require_whole("edges", edges)
        if not 0 <= cloud_momentum < 1:
            raise ValueError(f"cloud_momentum must be at least 0 and below 1, not {cloud_momentum}")
        self.edge_rounds, self.cloud_momentum = edge_rounds, cloud_momentum
        self.edge_rule = rule_or("edge_rule", edge_rule, WeightedMean())
        self.cloud_rule = rule_or("cloud_rule", cloud_rule, WeightedMean())
        self.edge_compression = edge_compression
        self._waited = False

    def summary(self) -> None:
        """Log the strategy's settings."""
        log.info("%s: %d edges, %d edge rounds", type(self).__name__, self._edges, self.edge_rounds)
        log.info("\tEdges: %r on a share %g of clients", self.edge_rule, self.fraction_train)
        log.info("\tCloud: %r with momentum %g", self.cloud_rule, self.cloud_momentum)

    def bad_client_bound(self, hostile_edges: int = 0) -> Bound:
        """Return how many bad clients the rules are sure to tolerate, among those enrolled."""
        edges = self._roster.edges
        drawn = {edge: number_drawn(len(edges[edge]), self.fraction_train) for edge in edges}
        rules = self.edge_rule, drawn, self.cloud_rule, hostile_edges
        return two_tier_bound(*rules, edge_quorum=self.edge_quorum, too_few=self.too_few)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Draw each edge's clients for the next edge round, and send them their edge's model.

        Their config gains ``server-round`` (the cloud round), ``edge-round`` and ``party-id``.
        """
        current = self._ensure_round(arrays, grid)
        if current.edge_round == 1:
            self._begin_cloud_step(server_round, arrays)
        messages, step = [], self._step(server_round)
        for edge, members in self._roster.edges.items():
            model = current.models.get(edge, arrays)
            rng = stream(self.seed, "train", server_round, current.edge_round, members[0].id)
            drawn = draw(members, self.fraction_train, rng)
            asked = self._entries(edge, self.edge_rule, step, model, {p.name: p.id for p in drawn})
            for party in drawn:
                entries = {**config, **current.config, **asked[party.name]}
                messages.append(self._train_message(party, server_round, model, entries))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Combine each edge's replies; after the last edge round, combine the edges.

        The arrays are the cloud's new model, or ``None`` while it has not changed. The metrics
        are the clients' mean over the cloud round so far.
        """
        edges = self._edge_steps(replies)
        if self._current().edge_round < self.edge_rounds:
            for _ in edges:
                pass
            return None, self._end_exchange()
        # Each edge's model goes up as soon as it is made, so that they do not pile up.
        uplinks = ((edge, self._uplink(edge, server_round)) for edge in edges)
        return self._cloud_step(server_round, uplinks), self._end_exchange()

    def _enrol(self, grid: Grid, timeout: float) -> None:
        if self._roster_is_fixed and not self._waited:
            wait_for_named(grid, self._roster.by_node, timeout)
            self._waited = True
        if self._roster.parties:
            self._admit_newcomers(grid)
        else:
            nodes = connected(grid, self._edges, self.min_available_nodes, timeout)
            self._roster = Roster.in_blocks(nodes, self._edges)
        edges = len(self._roster.edges), "edges are"
        require_quorum("cloud_quorum", self.cloud_quorum, *edges)
        require_enough("cloud_rule", self.cloud_rule, self.too_few, *edges)
        for edge, members in self._roster.edges.items():
            drawn = number_drawn(len(members), self.fraction_train), f"{edge} draws"
            require_quorum("edge_quorum", self.edge_quorum, *drawn)
            require_enough("edge_rule", self.edge_rule, self.too_few, *drawn)

    def _open_round(self, arrays: ArrayRecord) -> None:
        super()._open_round(arrays)
        self._report.traffic["cloud_to_edge"] = len(self._roster.edges) * payload_bytes(arrays)
        counts = np.zeros(self._roster.parties[-1].id + 1)
        known = self._memory.get("counts", counts)
        counts[: len(known)] = known
        self._memory["counts"] = counts

    def _begin_cloud_step(self, number: int, arrays: ArrayRecord) -> None:
        edges = {edge: place for place, edge in enumerate(self._roster.edges)}
        asked = self._entries("cloud", self.cloud_rule, number, arrays, edges)
        self._current().config = next(iter(asked.values()), {})

    def _edge_steps(self, replies: Iterable[Message]) -> Iterator[str]:
        """Take the step of each edge that was sent anything, and yield every edge in turn."""
        groups = groupby(self._in_order(replies), key=lambda pair: pair[0].edge)
        group = next(groups, None)
        for edge in self._roster.edges:
            if group and group[0] == edge:
                self._edge_step(*group)
                group = next(groups, None)
            yield edge

    def _edge_step(self, edge: str, replies: Iterable[tuple[Party, Message]]) -> None:
        current = self._current()
        base = from_record(current.models[edge]) if edge in current.models else current.start
        tier = self._tier(Place(edge, current.edge_round), base, self.edge_rule, self.edge_quorum)
        for party, reply in replies:
            if answer := tier.receive(party.name, reply, base, self.client_compression):
                self._memory["counts"][party.id] = answer.examples
        if combined := tier.finish():
            model = combined.model(current.layout)
            self._observer.tier(tier.place, base, model)
            current.weights[edge] = combined.weight
            del tier, combined  # their float64 sum is twice the model's size
            current.models[edge] = to_record(model)
        elif not tier.lost:
            current.abstaining.add(edge)

    def _cloud_step(
        self, number: int, uplinks: Iterable[tuple[str, Message]]
    ) -> ArrayRecord | None:
        current, place = self._current(), Place("cloud")
        deliveries: Iterable[Delivery] = starmap(
            lambda edge, reply: Delivery(edge, current.start, reply), uplinks
        )
        if self.saboteur and any(map(self.saboteur.is_bad, self._roster.edges)):
            deliveries = list(deliveries)
            sabotage(
                self.saboteur, number, place, deliveries, current.layout, self.edge_compression
            )
        tier = self._tier(place, current.start, self.cloud_rule, self.cloud_quorum)
        for edge, sent, reply in deliveries:
            tier.receive(edge, reply, sent, self.edge_compression)
            del reply  # or it would stay through the next edge's step, as in a generator's frame
        combined = tier.finish()
        self._report.lost = tier.lost
        if combined is None:
            return None
        model = combined.model(current.layout, self._with_momentum(combined.update, current.layout))
        self._observer.tier(tier.place, current.start, model)
        return to_record(model)

    def _uplink(self, edge: str, number: int) -> Message:
        """Return an edge's reply to the cloud, in the form in which a client sends its own."""
        current, members = self._current(), self._roster.edges[edge]
        if edge not in current.models and edge not in current.abstaining:
            return unaddressed(Error(UNKNOWN_ERROR, "it had no usable update in any edge round"))
        metrics = MetricRecord({COUNT_KEY: 0})
        if edge not in current.models:
            return unaddressed(RecordDict({"metrics": metrics}))
        record = current.models.pop(edge)
        if self.edge_compression:
            rng = stream(self.seed, "edge compression", number, members[0].id)
            record, metrics["compression-error"] = self.edge_compression.pack(
                current.start, from_record(record), current.layout, rng
            )
        # An edge weighs all its members, drawn or not. Where they all abstained last, that
        # would void the work of an earlier edge round.
        counts = self._memory["counts"]
        weight = sum(float(counts[p.id]) if p.size is None else p.size for p in members)
        metrics[COUNT_KEY] = min(weight or current.weights[edge], MAX_COUNT)
        return unaddressed(RecordDict({"arrays": record, "metrics": metrics}))

    def _with_momentum(self, update: Vector, layout: Layout) -> Vector:
        if not self.cloud_momentum:
            return update
        velocity = update.astype(np.float64)
        velocity += self.cloud_momentum * self._memory.get("momentum", 0.0)
        for name in layout.buffers & layout.spans.keys():
            velocity[layout.spans[name]] = update[layout.spans[name]]
        self._memory["momentum"] = velocity
        return velocity

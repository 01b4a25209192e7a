"""Client-edge-cloud training: HierFAVG (Liu et al. 2020, arXiv 1905.06641) with any rules."""

from collections.abc import Collection, Iterable, Mapping
from itertools import groupby

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from .base import START_SECONDS, RoundStrategy, log, require_whole, rule_or
from .compression import Compressor
from .errors import BadReplyError
from .layout import Layout, from_record, payload_bytes, to_record
from .replies import Metrics
from .roster import Party, Roster, draw, number_drawn, stream, wait_for_nodes
from .rounds import Answer, Place
from .rules import Rule, Vector
from .rules.means import WeightedMean
from .tier import Tier, TooFew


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
        Any callable ``(updates, counts) -> array``. The default is ``WeightedMean()``.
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
        edge_rule: Rule | None = None,
        cloud_rule: Rule | None = None,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 1.0,
        cloud_momentum: float = 0.0,
        client_compression: Compressor | None = None,
        edge_compression: Compressor | None = None,
        min_available_nodes: int | None = None,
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

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Draw each edge's clients for the next edge round, and send them their edge's model.

        Their config gains ``server-round`` (the cloud round), ``edge-round`` and ``party-id``.
        """
        current = self._ensure_round(arrays, grid)
        messages = []
        for edge, members in self._roster.edges.items():
            model = current.models.get(edge, arrays)
            rng = stream(self.seed, "train", server_round, current.edge_round, members[0].id)
            for party in draw(members, self.fraction_train, rng):
                messages.append(self._train_message(party, server_round, model, config))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Combine each edge's replies; after the last edge round, combine the edges.

        The arrays are the cloud's new model, or ``None`` while it has not changed. The metrics
        are the clients' mean over the cloud round so far.
        """
        last = self._current().edge_round == self.edge_rounds
        for edge, pairs in groupby(self._in_order(replies), key=lambda pair: pair[0].edge):
            self._edge_step(edge, pairs)
        return self._cloud_step(server_round) if last else None, self._end_exchange()

    def _enrol(self, grid: Grid, timeout: float) -> None:
        if self._roster_is_fixed and not self._waited:
            # A node that is still absent after this is dropped by name in each round.
            wait_for_nodes(grid, set(self._roster.by_node).issubset, min(timeout, START_SECONDS))
            self._waited = True
        if self._roster.parties:
            self._admit_newcomers(grid)
        else:
            self._roster = Roster.in_blocks(
                self._connected(grid, self._edges, timeout), self._edges
            )
        self._require_enough("cloud_rule", self.cloud_rule, len(self._roster.edges), "edges are")
        for edge, members in self._roster.edges.items():
            drawn = number_drawn(len(members), self.fraction_train)
            self._require_enough("edge_rule", self.edge_rule, drawn, f"{edge} draws")

    def _open_round(self, arrays: ArrayRecord) -> None:
        super()._open_round(arrays)
        self._report.traffic["cloud_to_edge"] = len(self._roster.edges) * payload_bytes(arrays)
        counts = np.zeros(self._roster.parties[-1].id + 1)
        known = self._memory.get("counts", counts)
        counts[: len(known)] = known
        self._memory["counts"] = counts

    def _edge_step(self, edge: str, replies: Iterable[tuple[Party, Message]]) -> None:
        current = self._current()
        base = from_record(current.models[edge]) if edge in current.models else current.start
        tier = self._tier(Place(edge, current.edge_round), base, self.edge_rule)
        for party, reply in replies:
            if answer := tier.receive(party.name, reply, base, self.client_compression):
                self._memory["counts"][party.id] = answer.examples
        if combined := tier.finish():
            model = combined.model(current.layout)
            self._observer.tier(tier.place, base, model)
            current.models[edge], current.weights[edge] = to_record(model), combined.weight
        elif not tier.lost:
            current.abstaining.add(edge)

    def _cloud_step(self, number: int) -> ArrayRecord | None:
        current = self._current()
        tier = self._tier(Place("cloud"), current.start, self.cloud_rule)
        for edge in self._roster.edges:
            if edge in current.models:
                self._send_up(edge, number, tier)
            elif edge in current.abstaining:
                tier.abstain()
            else:
                tier.drop(edge, "it had no usable update in any edge round")
        combined = tier.finish()
        self._report.lost = tier.lost
        if combined is None:
            return None
        model = combined.model(current.layout, self._with_momentum(combined.update, current.layout))
        self._observer.tier(tier.place, current.start, model)
        return to_record(model)

    def _send_up(self, edge: str, number: int, cloud: Tier) -> None:
        """Give the cloud an edge's model, in the form in which a client would send its own."""
        current, members = self._current(), self._roster.edges[edge]
        record = current.models[edge]
        metrics: Metrics = {}
        if self.edge_compression:
            rng = stream(self.seed, "edge compression", number, members[0].id)
            record, metrics["compression-error"] = self.edge_compression.pack(
                current.start, from_record(record), current.layout, rng
            )
        # An edge weighs all its members, drawn or not. Where they all abstained last, that
        # would void the work of an earlier edge round.
        counts = self._memory["counts"]
        weight = sum(float(counts[p.id]) if p.size is None else p.size for p in members)
        weight = weight or current.weights[edge]
        try:
            cloud.add(cloud.read(record, current.start, self.edge_compression), weight)
        except BadReplyError as fault:
            cloud.drop(edge, str(fault))
        else:
            self._report.answers.append(Answer(cloud.place, edge, weight, metrics))
            self._report.traffic["edge_to_cloud"] += payload_bytes(record)

    def _with_momentum(self, update: Vector, layout: Layout) -> Vector:
        if not self.cloud_momentum:
            return update
        velocity = update.astype(np.float64)
        velocity += self.cloud_momentum * self._memory.get("momentum", 0.0)
        for name in layout.buffers & layout.spans.keys():
            velocity[layout.spans[name]] = update[layout.spans[name]]
        self._memory["momentum"] = velocity
        return velocity

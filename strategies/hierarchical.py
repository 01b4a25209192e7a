"""Client-edge-cloud training: HierFAVG (Liu et al. 2020, arXiv 1905.06641) with any rules."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.serverapp import Grid

from .base import START_SECONDS, RoundStrategy, address, log, require_rule, require_whole
from .layout import Arrays, Layout, from_record, payload_bytes, to_record
from .replies import mean_metrics
from .roster import Party, Roster, draw, number_drawn, stream, wait_for_nodes
from .rounds import Answer, Place, RoundReport
from .rules import Rule, Vector
from .rules.means import WeightedMean
from .tier import Tier, TooFew


@dataclass
class _OpenRound:
    """A cloud round in progress. An edge is in ``models`` once it has combined an update."""

    start: Arrays
    layout: Layout
    edge_round: int = 1
    models: dict[str, ArrayRecord] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    abstaining: set[str] = field(default_factory=set)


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
        edges: int | Mapping[str, Iterable[int]] | Roster = 2,
        edge_rounds: int = 1,
        *,
        edge_rule: Rule | None = None,
        cloud_rule: Rule | None = None,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 1.0,
        cloud_momentum: float = 0.0,
        min_available_nodes: int | None = None,
        too_few: TooFew = "skip",
        buffers: Collection[str] = (),
        window: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(
            fraction_train=fraction_train,
            fraction_evaluate=fraction_evaluate,
            min_available_nodes=min_available_nodes,
            too_few=too_few,
            buffers=buffers,
            window=window,
            seed=seed,
        )
        self._edges = Roster.of_edges(edges) if isinstance(edges, Mapping) else edges
        if not isinstance(self._edges, Roster):
            require_whole("edges", edges)
        require_whole("edge_rounds", edge_rounds)
        if not 0 <= cloud_momentum < 1:
            raise ValueError(f"cloud_momentum must be at least 0 and below 1, not {cloud_momentum}")
        self.edge_rounds, self.cloud_momentum = edge_rounds, cloud_momentum
        self.edge_rule = WeightedMean() if edge_rule is None else edge_rule
        self.cloud_rule = WeightedMean() if cloud_rule is None else cloud_rule
        require_rule("edge_rule", self.edge_rule)
        require_rule("cloud_rule", self.cloud_rule)
        self._round: _OpenRound | None = None

    def summary(self) -> None:
        """Log the strategy's settings."""
        edges = len(self._edges.edges) if isinstance(self._edges, Roster) else self._edges
        log.info("%s: %d edges, %d edge rounds", type(self).__name__, edges, self.edge_rounds)
        log.info("\tEdges: %r on a share %g of clients", self.edge_rule, self.fraction_train)
        log.info("\tCloud: %r with momentum %g", self.cloud_rule, self.cloud_momentum)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Draw each edge's clients for the next edge round, and send them their edge's model.

        Their config gains ``server-round`` (the cloud round), ``edge-round`` and ``party-id``.
        """
        if self._round is None:  # another loop than ours is calling the hooks
            self._enrol(grid, START_SECONDS)
            self._open_round(arrays)
        current = self._current()
        extra = {"server-round": server_round, "edge-round": current.edge_round}
        messages = []
        for edge, members in self._roster.edges.items():
            model = current.models.get(edge, arrays)
            rng = stream(self.seed, "train", server_round, current.edge_round, members[0].id)
            drawn = draw(members, self.fraction_train, rng)
            messages += [address(party, MessageType.TRAIN, model, config, extra) for party in drawn]
            self._report.traffic["edge_to_client"] += len(drawn) * payload_bytes(model)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Combine each edge's replies; after the last edge round, combine the edges.

        The arrays are the cloud's new model, or ``None`` while it has not changed. The metrics
        are the clients' mean over the cloud round so far.
        """
        current = self._current()
        for edge, pairs in groupby(self._in_order(replies), key=lambda pair: pair[0].edge):
            self._edge_step(current, edge, pairs)
        metrics = mean_metrics((a.examples, a.metrics) for a in self._report.answers)
        if current.edge_round < self.edge_rounds:
            current.edge_round += 1
            return None, metrics
        self._round = None
        return self._cloud_step(current), metrics

    def _enrol(self, grid: Grid, timeout: float) -> None:
        if isinstance(self._edges, Roster):
            if not self._roster.parties:
                listed = set(self._edges.by_node)
                wait_for_nodes(grid, listed.issubset, min(timeout, START_SECONDS))
            self._roster = self._edges
        elif self._roster.parties:
            self._roster = self._roster.with_newcomers(grid.get_node_ids())
        else:
            nodes = self._connected(grid, self._edges, timeout)
            self._roster = Roster.in_blocks(nodes, self._edges)
        self._require_enough("cloud_rule", self.cloud_rule, len(self._roster.edges), "edges are")
        for edge, members in self._roster.edges.items():
            drawn = number_drawn(len(members), self.fraction_train)
            self._require_enough("edge_rule", self.edge_rule, drawn, f"{edge} draws")

    def _open_round(self, arrays: ArrayRecord) -> int:
        start = from_record(arrays)
        self._round = _OpenRound(start, Layout(start, self.buffers))
        self._report = RoundReport()
        self._report.traffic["cloud_to_edge"] = len(self._roster.edges) * payload_bytes(arrays)
        counts = np.zeros(self._roster.parties[-1].id + 1)
        known = self._memory.get("counts", counts)
        counts[: len(known)] = known
        self._memory["counts"] = counts
        return self.edge_rounds

    def _current(self) -> _OpenRound:
        if self._round is None:
            raise RuntimeError("call configure_train before aggregate_train")
        return self._round

    def _tier(self, current: _OpenRound, place: Place, base: Arrays, rule: Rule) -> Tier:
        return Tier(
            place, base, layout=current.layout, rule=rule, too_few=self.too_few, report=self._report
        )

    def _edge_step(
        self, current: _OpenRound, edge: str, replies: Iterable[tuple[Party, Message]]
    ) -> None:
        base = from_record(current.models[edge]) if edge in current.models else current.start
        tier = self._tier(current, Place(edge, current.edge_round), base, self.edge_rule)
        for party, reply in replies:
            if answer := tier.receive(party.name, reply):
                self._memory["counts"][party.id] = answer.examples
        self._report.traffic["client_to_edge"] += tier.received_bytes
        if combined := tier.finish():
            current.models[edge] = to_record(combined.model(current.layout))
            current.weights[edge] = combined.weight
        elif not tier.lost:
            current.abstaining.add(edge)

    def _cloud_step(self, current: _OpenRound) -> ArrayRecord | None:
        tier = self._tier(current, Place("cloud"), current.start, self.cloud_rule)
        for edge, members in self._roster.edges.items():
            if edge in current.models:
                # Members who abstained last would otherwise void an earlier edge round's work.
                weight = self._weight(members) or current.weights[edge]
                tier.add(from_record(current.models[edge]), weight)
                self._report.answers.append(Answer(tier.place, edge, weight, {}))
                self._report.traffic["edge_to_cloud"] += payload_bytes(current.models[edge])
            elif edge in current.abstaining:
                tier.abstain()
            else:
                tier.drop(edge, "it had no usable update in any edge round")
        combined = tier.finish()
        self._report.lost = tier.lost
        if combined is None:
            return None
        step = self._with_momentum(combined.update, current.layout)
        return to_record(combined.model(current.layout, step))

    def _weight(self, members: list[Party]) -> float:
        """Return the samples of all an edge's members, whether or not they were drawn."""
        counts = self._memory["counts"]
        return sum(float(counts[p.id]) if p.size is None else p.size for p in members)

    def _with_momentum(self, update: Vector, layout: Layout) -> Vector:
        if not self.cloud_momentum:
            return update
        velocity = update.astype(np.float64)
        velocity += self.cloud_momentum * self._memory.get("momentum", 0.0)
        for name in layout.buffers & layout.spans.keys():
            velocity[layout.spans[name]] = update[layout.spans[name]]
        self._memory["momentum"] = velocity
        return velocity

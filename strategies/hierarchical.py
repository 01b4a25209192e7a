"""Client-edge-cloud training: HierFAVG (Liu et al. 2020, arXiv 1905.06641) with any rules."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid

from . import messaging
from .base import RoundStrategy
from .compression import Compressor
from .errors import TooFewUpdatesError
from .report import CLOUD
from .rules import Vector, min_updates, require_whole
from .rules.bound import Bound, two_tier_bound
from .rules.means import WeightedMean
from .rules.traits import AnyRule, rule_or
from .tier.aggregators import RuleAggregator
from .tier.children import Children, Clients, Tiers
from .tier.clocks import WAIT_FOR_ALL, Clock, WallClock
from .tier.context import RoundContext
from .tier.discovery import connected
from .tier.edges import edge_quotas, edge_tiers
from .tier.faults import HostileTiers
from .tier.options import EdgeOptions, MetricsFn, SecureAggregation, TooFew, require_enough
from .tier.remote import RemoteEdges, replies_per_edge
from .tier.rule import TierRule
from .tier.schedules import Buffered
from .tier.tier import Tier
from .topology import Topology


class HierarchicalStrategy(RoundStrategy, EdgeOptions):
    """Edges aggregate their clients ``edge_rounds`` times; then the cloud aggregates the edges.

    It works with any ClientApp that replies with its arrays and ``num-examples``. A reply
    that is late, failed, misshapen or not finite is dropped by name, and one with 0 examples
    abstains. ``configure_train`` and ``aggregate_train`` are called once for each edge round,
    for all edges together.

    Parameters
    ----------
    edges
        A number of edges, which share the nodes in the order of their ids, or a mapping from
        each edge's name to its node ids. Under ``fedflower cloud --app``, a number means
        the real edges.
    edge_rounds
        Edge rounds in one cloud round.
    edge_rule, cloud_rule
        Any callable ``(updates, counts) -> array``, or a Flower strategy, of which each edge
        gets a copy. The default is ``WeightedMean()``.
    fraction_train
        The share of each edge's clients that is sampled anew for each edge round.
    fraction_evaluate
        The share of all clients that evaluates the model after each cloud round. By default all
        do, or under ``secure_aggregation`` none.
    secure_aggregation
        ``True`` or ``SecureAggregation(group=N)``: an edge learns only sums of its clients'
        updates, and none of their metrics. The ClientApp needs ``secure_aggregation_mod``.
    cloud_momentum
        Momentum on the cloud's update: v = momentum * v + update, and the model moves by v.
    client_compression, edge_compression
        ``Sparsify(...)`` or ``StochasticRounding(...)`` on the uplink from clients, or from
        edges. A ClientApp compresses if it has ``compression_mod``, and may also decline.
    min_available_nodes
        With a number of edges: how many nodes to wait for. By default the strategy starts
        once each edge has one and no more are arriving. Later nodes join the smallest edge.
    edge_quorum, cloud_quorum
        The minimum of valid replies at an edge, and at the cloud. With fewer, the tier skips
        the round. An abstention is a valid reply.
    too_few
        When a tier has fewer updates than its rule needs: ``"skip"`` its step, raise an
        ``"error"``, or take their plain ``"mean"``. Each is logged.
    buffers
        Names of arrays, such as normalisation statistics, that get no momentum and no
        compression, and are hidden from a privacy wrapper. By default, unless a rule is such a
        wrapper, those named like ``running_var``.
    window
        The most messages in flight. By default, what fits in 256 MiB, and at least 8.
    seed
        Fixes which clients are sampled.
    min_train_nodes, min_evaluate_nodes
        As in FedAvg: the fewest clients to sample, over all edges, and to wait for.
    weighted_by_key, arrayrecord_key, configrecord_key
        As in FedAvg: the metric that weights a reply, and the names of a message's records.
    train_metrics_aggr_fn, evaluate_metrics_aggr_fn
        As in FedAvg: ``(contents, weighted_by_key) -> MetricRecord``. It gets the valid replies
        of the cloud round's clients, without their arrays. The default is a weighted mean.
    """

    def __init__(
        self,
        edges: int | Mapping[str, Iterable[int]] = 2,
        edge_rounds: int = 1,
        *,
        edge_rule: AnyRule | None = None,
        cloud_rule: AnyRule | None = None,
        fraction_train: float = 1.0,
        fraction_evaluate: float | None = None,
        secure_aggregation: SecureAggregation | bool = False,
        cloud_momentum: float = 0.0,
        client_compression: Compressor | None = None,
        edge_compression: Compressor | None = None,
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
        if not isinstance(secure_aggregation, SecureAggregation | bool):
            raise TypeError("secure_aggregation must be True, False or a SecureAggregation")
        secure = SecureAggregation() if secure_aggregation is True else secure_aggregation or None
        if fraction_evaluate is None:
            fraction_evaluate = 0.0 if secure else 1.0
        super().__init__(
            secure_aggregation=secure,
            edge_rounds=require_whole("edge_rounds", edge_rounds),
            edge_rule=rule_or("edge_rule", edge_rule, WeightedMean()),
            edge_compression=edge_compression,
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
        if isinstance(edges, Mapping):
            self._given_topology = Topology.of_edges(edges)
        self._edges = len(edges) if isinstance(edges, Mapping) else require_whole("edges", edges)
        if not 0 <= cloud_momentum < 1:
            raise ValueError(f"cloud_momentum must be at least 0 and below 1, not {cloud_momentum}")
        self.cloud_rule = rule_or("cloud_rule", cloud_rule, WeightedMean())
        self.cloud_momentum = cloud_momentum
        self.clock: Clock = WallClock()  # for a schedule, at edges in this process
        for name in ("fraction_evaluate", "client_compression", "train_metrics_aggr_fn"):
            if secure and getattr(self, name):
                raise ValueError(
                    f"{name} needs each client's own reply, which secure_aggregation hides"
                )

    def _cloud_tier(self, context: RoundContext) -> Tier:
        """Return the cloud, whose children are tiers in this process or real edges."""
        topology, children = context.state.topology, list[Any]()
        assert topology is not None
        edges: Children
        if topology.edge_nodes:
            edges = RemoteEdges(context, self, topology)
            children += edges.members.values()
        else:
            kind = HostileTiers if any(map(context.faults.is_attacker, topology.edges)) else Tiers
            replies = replies_per_edge(self, topology)
            edges = kind(context, CLOUD.tier, self.edge_compression, replies)
            children += edge_tiers(context, self, topology, self.clock)
        children.sort(key=lambda edge: edge.id)

        def rule() -> TierRule:
            return context.rule(CLOUD.tier, self.cloud_rule)

        return Tier(
            CLOUD.tier,
            0,
            edges,
            schedule=lambda step: children,
            aggregator=functools.partial(RuleAggregator, edges, rule, self.cloud_quorum),
            optimizer=functools.partial(self._with_momentum, context),
            observers=context.observers,
        )

    def bad_client_bound(self, topology: Topology, hostile_edges: int = 0) -> Bound:
        """Return how many Byzantine clients the rules are sure to tolerate."""
        sizes = self._working_sizes(topology) or self._sample_sizes(topology)
        rules = self.edge_rule, map(self.updates_of, sizes), self.cloud_rule, hostile_edges
        # Under secure aggregation one bad client spoils one group, so groups count as clients.
        group = self.secure_aggregation.size if self.secure_aggregation else 1
        quorum = math.ceil(self.edge_quorum / group)
        quotas = sorted(edge_quotas(self, topology).values(), reverse=True) if self.schedule else []
        taken = {quota.drawn: quota.replies for quota in quotas}
        bound = two_tier_bound(*rules, edge_quorum=quorum, too_few=self.too_few, taken=taken)
        bound.warnings.extend(
            f"an edge that draws {drawn} client(s) waits for them all, in spite of the schedule"
            for drawn, replies in taken.items()
            if replies == drawn
        )
        return bound

    def require_enough_updates(self, topology: Topology) -> None:
        """Raise ``TooFewUpdatesError`` if a quorum or a rule could never be satisfied."""
        size, edge = min(zip(self._sample_sizes(topology), topology.edges, strict=True))
        source = f"the clients sampled at {edge}"
        if secure := self.secure_aggregation:
            self._require_groups(secure, size, edge)
        in_groups = f"{source}, of whom it gets only each group's sum" if secure else source
        require_enough(self, ("edge_rule",), self.updates_of(size), in_groups)
        require_enough(self, ("edge_quorum",), size, source)
        if isinstance(self.schedule, Buffered):
            self._require_fitting(self.schedule, topology)
        require_enough(self, ("cloud_rule", "cloud_quorum"), len(topology.edges), "edges")

    def why_too_few(self, topology: Topology) -> str | None:
        """Return why no round could succeed. Edges with too few clients only skip it."""
        needed = max(
            self.cloud_quorum, 1 if self.too_few == "mean" else min_updates(self.cloud_rule)
        )
        is_enough = len(self._working_sizes(topology)) >= needed
        return None if is_enough else super().why_too_few(topology)

    def _require_groups(self, secure: SecureAggregation, sampled: int, edge: str) -> None:
        if sampled < secure.smallest_sample:
            advice = f"a sum needs {secure.smallest_sample} clients, and {edge} has {sampled}."
            raise TooFewUpdatesError("secure_aggregation", secure, advice)
        if secure.group is None and TierRule(edge, self.edge_rule, self.seed).is_robust:
            advice = "the edge's rule would get one sum, and could reject nothing. Add group=2."
            raise TooFewUpdatesError("secure_aggregation", secure, advice)

    def _require_fitting(self, buffer: Buffered, topology: Topology) -> None:
        for edge, (drawn, replies, _) in edge_quotas(self, topology).items():
            if replies < buffer.size:
                advice = f"{edge} has {drawn} clients at work, and a buffer takes each one once."
                raise TooFewUpdatesError("schedule", buffer, f"{advice} Use size={drawn} or less.")
            if replies > buffer.size:
                advice = (
                    f"with {drawn} clients at work, the rule and the quorum of {edge} need "
                    f"{replies} replies. Use size={replies} or more."
                )
                raise TooFewUpdatesError("schedule", buffer, advice)

    def _evaluation_messages(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        messages = super()._evaluation_messages(server_round, arrays, config, grid)
        if config.get(WAIT_FOR_ALL):
            return messages
        return self.clock.of_idle_clients(self._managed_grid(grid), messages)

    def _summary_lines(self) -> list[str]:
        secure = self.secure_aggregation
        return [
            f"{type(self).__name__}: {self._edges} edges, {self.edge_rounds} edge rounds",
            f"\tEdges: {self.edge_rule!r} on a share {self.fraction_train:g} of clients",
            f"\tCloud: {self.cloud_rule!r} with momentum {self.cloud_momentum:g}",
            *([f"\tClients: {secure!r}, so they send no metrics"] if secure else []),
        ]

    def _discover(self, grid: Grid, timeout: float) -> Topology:
        return Topology.in_blocks(connected(grid, self._edges, self, timeout), self._edges)

    def _live_topology(self, grid: Grid) -> Topology | None:
        if self._given_topology:
            return None
        at_edges = not self.overrides_hooks
        return self._managed_grid(grid).live_topology(self, self._edges, at_edges=at_edges)

    def _rules_of_tiers(self) -> list[AnyRule]:
        return [self.edge_rule, self.cloud_rule]

    def _may_overshoot(self) -> bool:
        return bool(self.cloud_momentum or self.edge_compression) or super()._may_overshoot()

    def _nodes_of(self, context: RoundContext, topology: Topology) -> Clients | RemoteEdges:
        if topology.edge_nodes:
            return RemoteEdges(context, self, topology)
        return super()._nodes_of(context, topology)

    def _reply_deadline(self, context: RoundContext) -> float:
        """Let a real edge wait out the timeout in each edge round, and for clients to join.

        Replies that it cannot take in all at once come in turn, each with its own timeout.
        """
        if not ((topology := context.state.topology) and topology.edge_nodes):
            return context.timeout
        sampled = max(self._sample_sizes(topology))
        reply_bytes = context.spec.size * context.spec.dtype.itemsize
        turns = sampled if sampled * reply_bytes > messaging.PREFETCH_BYTES else 1
        turns += bool(self.schedule)  # a client may first have to finish a job that was dropped
        short_steps = 4 if self.secure_aggregation else 0
        return context.timeout * (self.edge_rounds * (turns + short_steps) + 2)

    def _sample_sizes(self, topology: Topology) -> list[int]:
        return [quota.drawn for quota in edge_quotas(self, topology).values()]

    def _working_sizes(self, topology: Topology) -> list[int]:
        updates = 1 if self.too_few == "mean" else min_updates(self.edge_rule)
        secure, sizes = self.secure_aggregation, self._sample_sizes(topology)
        clients = max(self.edge_quorum, secure.least if secure else 1)
        return [size for size in sizes if size >= clients and self.updates_of(size) >= updates]

    def _with_momentum(self, context: RoundContext, change: Vector) -> Vector:
        """Return the cloud's step. Buffers get no momentum, or a variance could turn negative."""
        if not self.cloud_momentum:
            return change
        velocity, spec, state = change.astype(np.float64), context.spec, context.state
        if state.momentum is not None:
            velocity += self.cloud_momentum * state.momentum
        for name in spec.buffers & spec.spans.keys():
            velocity[spec.spans[name]] = change[spec.spans[name]]
        state.momentum = velocity
        return velocity

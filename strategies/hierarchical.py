"""Client-edge-cloud training: HierFAVG (Liu et al. 2020, arXiv 1905.06641) with any rules."""

from collections.abc import Collection, Iterable, Mapping
from typing import cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from .base import RoundStrategy, streaming
from .compression import Compressor
from .messaging.arrays import Arrays
from .messaging.replies import NoUpdate, Update
from .rules import Vector, min_updates, require_whole
from .rules.bound import Bound, two_tier_bound
from .rules.means import WeightedMean
from .rules.traits import AnyRule, rule_or
from .sampling import sample_sizes
from .tier.discovery import connected
from .tier.faults import with_hostile_edges
from .tier.local_edges import LocalEdges
from .tier.options import EdgeOptions, MetricsFn, TooFew, require_enough
from .tier.remote_edges import RemoteEdges
from .tier.round import Round, log
from .tier.state import CLOUD, ClientResult
from .tier.topology import Topology

Edges = LocalEdges | RemoteEdges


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
        The share of all clients that evaluates the model after each cloud round.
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
        fraction_evaluate: float = 1.0,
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
        super().__init__(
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

    def summary(self) -> None:
        """Log the strategy's settings."""
        log.info("%s: %d edges, %d edge rounds", type(self).__name__, self._edges, self.edge_rounds)
        log.info("\tEdges: %r on a share %g of clients", self.edge_rule, self.fraction_train)
        log.info("\tCloud: %r with momentum %g", self.cloud_rule, self.cloud_momentum)

    def bad_client_bound(self, topology: Topology, hostile_edges: int = 0) -> Bound:
        """Return how many Byzantine clients the rules are sure to tolerate."""
        sizes = self._working_sizes(topology) or self._sample_sizes(topology)
        rules = self.edge_rule, sizes, self.cloud_rule, hostile_edges
        return two_tier_bound(*rules, edge_quorum=self.edge_quorum, too_few=self.too_few)

    def require_enough_updates(self, topology: Topology) -> None:
        """Raise ``TooFewUpdatesError`` if a quorum or a rule could never be satisfied."""
        size, edge = min(zip(self._sample_sizes(topology), topology.edges, strict=True))
        require_enough(self, ("edge_rule", "edge_quorum"), size, f"the clients sampled at {edge}")
        require_enough(self, ("cloud_rule", "cloud_quorum"), len(topology.edges), "edges")

    def shortage(self, topology: Topology) -> str | None:
        """Return why no round could succeed. Edges with too few clients only skip it."""
        needed = max(
            self.cloud_quorum, 1 if self.too_few == "mean" else min_updates(self.cloud_rule)
        )
        return None if len(self._working_sizes(topology)) >= needed else super().shortage(topology)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Sample each edge's clients for the next edge round, and send them their edge's model.

        Their config gains ``server-round`` (the cloud round), ``edge-round`` and ``party-id``.
        """
        edges = cast("Edges", self._begin_sub_round(server_round, arrays, grid))
        current = edges.round
        if current.sub_round == 1:
            ids = {edge: k for k, edge in enumerate(current.topology.edges)}
            asked = current.configure("cloud", self.cloud_rule, server_round, arrays, ids)
            current.config = next(iter(asked.values()), {})
            current.report.traffic["cloud_to_edge"] = len(ids) * edges.downlink_bytes(arrays)
        return edges.train_messages(arrays, {**config, **current.config})

    @streaming
    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Combine each edge's replies; after the last edge round, combine the edges.

        The arrays are the cloud's new model, or ``None`` while it has not changed. The metrics
        are the clients' over the cloud round so far.
        """
        edges = cast("Edges", self._training())
        current, updates = edges.round, edges.updates(replies)
        if current.sub_round < edges.sub_rounds:
            return self._end_sub_round(None)
        if current.faults:
            updates = with_hostile_edges(current.faults, current, updates, edges.edge_uplink)
        return self._end_sub_round(self._cloud_step(current, updates))

    def _discover(self, grid: Grid, timeout: float) -> Topology:
        return Topology.in_blocks(connected(grid, self._edges, self, timeout), self._edges)

    def _next_topology(self, grid: Grid, timeout: float) -> Topology | None:
        """Take the real edges of a Grid that has some, and who is behind them just now."""
        live = None if self._given_topology else getattr(grid, "live_topology", None)
        ours = HierarchicalStrategy
        hooks = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")
        is_plain = all(
            getattr(getattr(self, h), "__func__", None) is getattr(ours, h) for h in hooks
        )
        topology = live(self, self._edges, at_edges=is_plain) if live else None
        return topology or super()._next_topology(grid, timeout)

    def _children_of(self, current: Round) -> Edges:
        return (RemoteEdges if current.topology.edge_nodes else LocalEdges)(current, self)

    def _sample_sizes(self, topology: Topology) -> list[int]:
        pools = [len(clients) for clients in topology.edges.values()]
        return sample_sizes(pools, self.fraction_train, self.min_train_nodes)

    def _working_sizes(self, topology: Topology) -> list[int]:
        needed = max(self.edge_quorum, 1 if self.too_few == "mean" else min_updates(self.edge_rule))
        return [size for size in self._sample_sizes(topology) if size >= needed]

    def _cloud_step(self, current: Round, updates: Iterable[Update | NoUpdate]) -> Arrays | None:
        step, report = (
            current.step(CLOUD, current.model, self.cloud_rule, self.cloud_quorum),
            current.report,
        )
        for update in map(step.add, updates):
            if update and update.weight:
                report.results.append(
                    ClientResult(CLOUD, update.sender, update.weight, update.metrics)
                )
                report.traffic["edge_to_cloud"] += update.nbytes
            del update  # or its model would stay through the next edge's step
        return current.finish_cloud_step(step, lambda change: self._with_momentum(current, change))

    def _with_momentum(self, current: Round, change: Vector) -> Vector:
        if not self.cloud_momentum:
            return change
        velocity, spec = change.astype(np.float64), current.spec
        velocity += self.cloud_momentum * current.memory.get("momentum", 0.0)
        for name in spec.buffers & spec.spans.keys():
            velocity[spec.spans[name]] = change[spec.spans[name]]
        current.memory["momentum"] = velocity
        return velocity

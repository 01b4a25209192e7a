"""What the strategies share: a cloud round as state in and state out, and client evaluation."""

import dataclasses
import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from . import internals
from .errors import RoundError, TooFewUpdatesError
from .messaging import Arrays, Exchange, ModelSpec, from_record, to_record
from .messaging.exchange import InOrder
from .messaging.replies import mean_metrics
from .messaging.stragglers import Stragglers
from .rules.bound import Bound
from .rules.filters import steps_of
from .sampling import sample, sample_sizes, stream
from .tier.buffers import turned_negative, usual_buffers
from .tier.clients import Clients
from .tier.discovery import connected, wait_for_topology
from .tier.faults import with_faulty_clients
from .tier.history import EvaluateFn, History, log_warnings
from .tier.hooks import FaultInjector, Observer
from .tier.options import MetricsFn, Options, require_valid
from .tier.round import Round
from .tier.rule import TierRule
from .tier.rule_state import load_state, save_state
from .tier.state import CLOUD, RoundReport, RoundState, stop_if_lost
from .tier.statistics import MethodRequest
from .tier.topology import Topology

WINDOW_BYTES, SMALLEST_WINDOW = 2**28, 8
TIMEOUT = 3600.0  # Flower's default
NO_MODEL = ModelSpec({"": np.zeros(0)})  # replies to an evaluation hold none

Hook = TypeVar("Hook", bound=Callable[..., object])
_streaming_hooks: list[object] = []


def streaming(hook: Hook) -> Hook:
    """Mark a hook that reads each reply once. Any other gets a list, as Flower's Grids give."""
    _streaming_hooks.append(hook)
    return hook


class RoundStrategy(Options, Strategy):
    """A strategy whose unit is one cloud round, with the training hooks called in each sub-round.

    Methods beyond Flower's serve fedflower's round loop, and are not part of the public interface.
    """

    def __init__(self, *, buffers: Collection[str] | None, **options: Any) -> None:
        super().__init__(buffers=frozenset(buffers or ()), **options)
        require_valid(self)
        self.tier_rules: dict[str, TierRule] = {}
        self.deployed: bool | None = None  # unless its owner says, the Grid tells
        self._finds_buffers = buffers is None
        self._given_topology: Topology | None = None
        self._last_round = RoundState(-1, {})  # without its model
        self._open_training: Clients | None = None
        self._open_evaluation: Clients | None = None
        self._stragglers = Stragglers()

    @abstractmethod
    def bad_client_bound(self, topology: Topology, hostile_edges: int = 0) -> Bound:
        """Return how many Byzantine clients the rules are sure to tolerate."""

    @abstractmethod
    def require_enough_updates(self, topology: Topology) -> None:
        """Raise ``TooFewUpdatesError`` if a quorum or a rule could never be satisfied."""

    @abstractmethod
    def _children_of(self, current: Round) -> Clients:
        """Return those whom this strategy sends its messages to."""

    def shortage(self, topology: Topology) -> str | None:
        """Return why no round could succeed with these clients, if none could."""
        try:
            self.require_enough_updates(topology)
        except TooFewUpdatesError as error:
            return str(error)
        return None

    def has_privacy_wrapper(self) -> bool:
        """Tell whether one of Flower's wrappers for differential privacy combines any tier."""
        rules = (getattr(self, n, None) for n in ("edge_rule", "group_rule", "cloud_rule", "inner"))
        return any(internals.unwrapped(r) is not r for rule in rules for r in steps_of(rule))

    def _discover(self, grid: Grid, timeout: float) -> Topology:
        return Topology.in_blocks(connected(grid, 1, self, timeout), 1)

    def _next_topology(self, grid: Grid, timeout: float) -> Topology | None:
        """Return the topology for the next round of ``start``, if it is known."""
        return self._last_round.topology

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = TIMEOUT,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: EvaluateFn | None = None,
    ) -> Result:
        """Run ``num_rounds`` cloud rounds. The arguments, the log and the result are Flower's.

        Raises
        ------
        RoundError
            After three cloud rounds in a row were lost to faults, or when a rule fails. Its
            ``result`` holds the last good model.
        """
        timeout = math.inf if timeout is None else timeout  # as Flower's Grids take it
        state = RoundState(0, from_record(initial_arrays))
        history = History(self, grid, state, evaluate_fn)
        try:
            self._last_round = RoundState(-1, {})
            while state.round < num_rounds:
                topology = self._connect(grid, self._next_topology(grid, timeout), timeout)
                history.begin_round(state.round + 1, num_rounds, self.bad_client_bound(topology))
                state = dataclasses.replace(state, topology=topology)
                state, report = self.train_round(grid, state, train_config, timeout)
                history.trained(state, report)
                stop_if_lost(state, report)
                history.evaluated(self.evaluate_round(grid, state, evaluate_config, timeout))
        except RoundError as error:
            error.result = history.result
            raise
        return history.end()

    def train_round(
        self,
        grid: Grid,
        state: RoundState,
        config: ConfigRecord | None,
        timeout: float,
        observer: Observer | None = None,
        faults: FaultInjector | None = None,
        request: MethodRequest | None = None,
    ) -> tuple[RoundState, RoundReport]:
        """Run the cloud round after ``state``, which is left as it was."""
        topology, memory = self._connect(grid, state.topology, timeout), dict(state.memory)
        if state.round != self._last_round.round:  # not the state that this object left
            self.tier_rules = {}
            load_state(self, memory, "strategy")
        server_round, arrays = state.round + 1, to_record(state.arrays)
        children = self._open(server_round, from_record(arrays), topology, memory, request)
        current = children.round
        current.timeout = timeout
        current.own_loop, current.faults, current.observer = True, faults, observer or Observer()
        try:
            for _ in range(children.sub_rounds):
                own = ConfigRecord(dict(config or {}))
                current.is_available = self._stragglers.availability(grid)
                messages = self.configure_train(server_round, arrays, own, grid)
                replies = self._exchange(grid, children, messages, arrays, timeout)
                trained, current.report.metrics = self.aggregate_train(server_round, replies)
                arrays = arrays if trained is None else trained
        finally:
            self._open_training = None
        for rule in self.tier_rules.values():
            rule.save(memory)
        save_state(self, memory, "strategy")
        lost = state.lost + 1 if current.report.lost else 0
        self._last_round = RoundState(server_round, {}, memory, lost, topology)
        return dataclasses.replace(self._last_round, arrays=from_record(arrays)), current.report

    def evaluate_round(
        self, grid: Grid, state: RoundState, config: ConfigRecord | None, timeout: float
    ) -> RoundReport:
        """Have clients evaluate the model of ``state``, which ``train_round`` returned."""
        children = self._open_evaluation = self._evaluation(state.round)
        children.round.timeout = timeout
        arrays, config = to_record(state.arrays), ConfigRecord(dict(config or {}))
        try:
            messages = self.configure_evaluate(state.round, arrays, config, grid)
            replies = self._exchange(grid, children, messages, arrays, timeout)
            children.round.report.metrics = self.aggregate_evaluate(state.round, replies)
        finally:
            self._open_evaluation = None
        return children.round.report

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send the cloud's model to a share ``fraction_evaluate`` of all clients."""
        if internals.in_flowers_loop():  # a loop of the user's own may evaluate at any time
            self._require_whole_round()
        if not self.fraction_evaluate:
            return []
        topology = self._connect(grid, self._last_round.topology, TIMEOUT)
        children, clients = self._evaluation(server_round), topology.clients
        children.round.topology = children.round.tiers = topology  # with any newcomers
        if not topology.edge_nodes:
            free = [c for c in clients if self._stragglers.is_available(grid, c.node_id)]
            clients = free or clients
        [size] = sample_sizes([len(clients)], self.fraction_evaluate, self.min_evaluate_nodes)
        sampled = sample(clients, size, stream(self.seed, "evaluate", server_round))
        entries = {**config, "server-round": server_round}
        return children.evaluate_messages(sampled, arrays, entries)

    @streaming
    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Aggregate the clients' metrics, leaving out bad replies."""
        children = self._evaluation(server_round)
        children.round.report.results, children.round.records = [], []  # of an earlier call
        children.collect_evaluation(replies)
        if not self._open_evaluation:
            log_warnings(server_round, children.round.report)
        return self._client_metrics(children.round, self.evaluate_metrics_aggr_fn)

    def _connect(self, grid: Grid, topology: Topology | None, timeout: float) -> Topology:
        """Return the next round's topology, once its nodes have had time to connect."""
        is_simulation = (
            internals.is_simulation(grid) if self.deployed is None else not self.deployed
        )
        self.secret_noise = not is_simulation
        topology = topology or self._given_topology or self._discover(grid, timeout)
        if topology.is_open:
            topology = topology.with_newcomers(grid.get_node_ids())
        elif topology is not self._last_round.topology:
            wait_for_topology(grid, topology, timeout)
        if (count := len(topology.clients)) < self.min_train_nodes:
            raise TooFewUpdatesError("min_train_nodes", self.min_train_nodes, f"there are {count}.")
        if not topology.is_live:
            self.require_enough_updates(topology)
        self._last_round = dataclasses.replace(self._last_round, topology=topology)
        return topology

    def _open(
        self,
        server_round: int,
        model: Arrays,
        topology: Topology,
        memory: Arrays,
        request: MethodRequest | None = None,
    ) -> Clients:
        # A privacy wrapper sees no buffers, so none may become one unasked.
        guess = self._finds_buffers and not (self.buffers or self.has_privacy_wrapper())
        spec = ModelSpec(model, usual_buffers(model) if guess else self.buffers)
        current = Round(self, server_round, model, spec, topology, memory, self.tier_rules)
        current.request = request or current.request
        self._open_training = self._children_of(current)
        return self._open_training

    def _begin_sub_round(self, server_round: int, arrays: ArrayRecord, grid: Grid) -> Clients:
        """Return the open round's children. Under another loop than ours, a round opens here."""
        children = self._open_training
        if children is None or (children.round.sub_round == 1 and not children.round.own_loop):
            topology = self._connect(grid, self._last_round.topology, TIMEOUT)
            return self._open(server_round, from_record(arrays), topology, self._last_round.memory)
        if children.round.server_round != server_round:
            self._require_whole_round()
        children.round.server_round = server_round
        return children

    def _training(self) -> Clients:
        if self._open_training is None:
            raise RuntimeError("call configure_train before aggregate_train")
        return self._open_training

    def _end_sub_round(
        self, model: Arrays | None
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Return what ``aggregate_train`` does: any new model, and the clients' metrics so far."""
        children = self._training()
        current = children.round
        if model and self._finds_buffers and not current.spec.buffers and self._may_overshoot():
            current.report.notes += turned_negative(current.model, model)
        current.model, current.sub_round = model or current.model, current.sub_round + 1
        if current.sub_round > children.sub_rounds:
            self._open_training = None
            if not current.own_loop:
                log_warnings(current.server_round, current.report)
        metrics = self._client_metrics(current, self.train_metrics_aggr_fn)
        return to_record(model) if model else None, metrics

    def _require_whole_round(self) -> None:
        children = self._open_training
        if children and not children.round.own_loop and children.round.sub_round > 1:
            self._open_training, name = None, type(self).__name__
            raise RoundError(
                f"the loop around {name} moved on after {children.round.sub_round - 1} of its "
                f"{children.sub_rounds} edge rounds or periods. Flower's loop and its wrappers run "
                f"one in a round, so set edge_rounds (or periods) to 1. Or call {name}'s own "
                "start(), and make the wrapper a tier's rule, as in "
                "edge_rule=DifferentialPrivacyServerSideFixedClipping(FedAvg(), ...). "
                "In a loop of your own, give all edge rounds of a cloud round one server_round."
            )

    def _evaluation(self, server_round: int) -> Clients:
        topology = self._last_round.topology or Topology(())
        return self._open_evaluation or self._children_of(
            Round(self, server_round, {}, NO_MODEL, topology, rules=self.tier_rules)
        )

    def _may_overshoot(self) -> bool:
        averages = all(internals.only_averages(rule.steps[-1]) for rule in self.tier_rules.values())
        options = ("cloud_momentum", "client_compression", "edge_compression")
        return not averages or any(getattr(self, name, None) for name in options)

    def _client_metrics(self, current: Round, pool: MetricsFn | None) -> MetricRecord | None:
        if pool:
            return pool(list(current.records), self.weighted_by_key) if current.records else None
        own = (each for each in current.report.results if each.place != CLOUD)
        return mean_metrics(((each.examples, each.metrics) for each in own), self.weighted_by_key)

    def _exchange(
        self,
        grid: Grid,
        children: Clients,
        messages: Iterable[Message],
        arrays: ArrayRecord,
        timeout: float,
    ) -> Iterable[Message]:
        current = children.round
        window = self.window or max(SMALLEST_WINDOW, WINDOW_BYTES // max(arrays.count_bytes(), 1))
        ordered = sorted(messages, key=lambda each: current.position(each.metadata.dst_node_id))
        deadline, faults = children.deadline(timeout), current.faults
        send = functools.partial(
            Exchange, grid, ordered, window=window, timeout=deadline, stragglers=self._stragglers
        )
        replies = with_faulty_clients(faults, children, ordered, send) if faults else send()
        hooks = (self.aggregate_train, self.aggregate_evaluate)
        is_lazy = all(getattr(hook, "__func__", None) in _streaming_hooks for hook in hooks)
        return InOrder(replies) if is_lazy else list(replies)

"""What the strategies share: a cloud round as state in and state out, and a loop of them."""

import dataclasses
import functools
import math
import re
from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from . import internals
from .errors import RoundError, TooFewUpdatesError
from .history import EvaluateFn, History
from .hooks import Hooks
from .messaging import Arrays, Exchange, FlowerGrid, ManagedGrid, ModelSpec, from_record, to_record
from .report import CLOUD, RoundReport
from .rules.bound import Bound
from .rules.filters import steps_of
from .rules.traits import AnyRule
from .state import RoundState, stop_if_lost
from .tier.children import Clients, in_order
from .tier.context import FaultInjector, Observer, RoundContext
from .tier.discovery import connected, wait_for_topology
from .tier.faults import with_faulty_clients
from .tier.options import require_valid
from .tier.remote import RemoteEdges
from .tier.rule import Rules
from .tier.statistics import MethodRequest
from .topology import Topology

WINDOW_BYTES, SMALLEST_WINDOW = 2**28, 8
TIMEOUT = RoundContext.timeout
NO_MODEL = ModelSpec({"": np.zeros(0)})  # replies to an evaluation hold none
# BatchNorm's statistics, as PyTorch and MLX, Keras, Flax and Paddle name them.
USUAL_BUFFERS = re.compile(
    r"(running|moving)_(mean|var|variance)(:\d+)?$|batch_stats[./]|\._(mean|variance)$"
)


class RoundStrategy(Hooks):
    """A strategy whose unit is one cloud round. A subclass says which tiers it has.

    Methods beyond Flower's serve fedflower's round loop, and are not part of the public interface.
    """

    def __init__(self, *, buffers: Collection[str] | None, **options: Any) -> None:
        super().__init__(buffers=frozenset(buffers or ()), **options)
        require_valid(self)
        self.tier_rules = Rules()
        self._finds_buffers = buffers is None
        self._given_topology: Topology | None = None
        self._last_round = RoundState(-1, {})  # after the last round, without its model
        self._grid_adapter: FlowerGrid | None = None

    @abstractmethod
    def bad_client_bound(self, topology: Topology, hostile_edges: int = 0) -> Bound:
        """Return how many Byzantine clients the rules are sure to tolerate."""

    @abstractmethod
    def require_enough_updates(self, topology: Topology) -> None:
        """Raise ``TooFewUpdatesError`` if a quorum or a rule could never be satisfied."""

    @abstractmethod
    def _rules_of_tiers(self) -> Sequence[AnyRule]:
        """Return the rule of each kind of tier."""

    def why_too_few(self, topology: Topology) -> str | None:
        """Return why no round could succeed with these clients, if none could."""
        try:
            self.require_enough_updates(topology)
        except TooFewUpdatesError as error:
            return str(error)
        return None

    def has_privacy_wrapper(self) -> bool:
        """Tell whether one of Flower's wrappers for differential privacy combines any tier."""
        steps = (step for rule in self._rules_of_tiers() for step in steps_of(rule))
        return any(internals.unwrapped(step) is not step for step in steps)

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
        state, self._last_round = RoundState(0, from_record(initial_arrays)), RoundState(-1, {})
        history = History(self, self._managed_grid(grid), state, evaluate_fn)
        self._is_in_flowers_loop = False  # the history has called summary()
        try:
            while state.round < num_rounds:
                known = self._live_topology(grid) or self._last_round.topology
                state.topology = topology = self._connect(grid, known, timeout)
                history.begin_round(state.round + 1, num_rounds, self.bad_client_bound(topology))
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
        observers: Sequence[Observer] = (),
        faults: FaultInjector | None = None,
        request: MethodRequest | None = None,
    ) -> tuple[RoundState, RoundReport]:
        """Run the cloud round after ``state``, which is left as it was."""
        topology = self._connect(grid, state.topology, timeout)
        if state.round != self._last_round.round:  # not the state that this object left
            self.tier_rules.clear()
            state.restore("strategy", self)
        after = state.copy(round=state.round + 1, arrays={}, topology=topology)
        context = self._round_of_own_loop = RoundContext(
            self,
            self._spec_of(state.arrays),
            after,
            self.tier_rules,
            request or MethodRequest(),
            observers,
            faults or FaultInjector(),
            self._managed_grid(grid).unavailable,
            timeout,
            grid=self._managed_grid(grid),
        )
        arrays, self._training_in_progress, exchanges = to_record(state.arrays), None, 0
        try:
            while True:
                entries = ConfigRecord(dict(config or {}))
                messages = self.configure_train(after.round, arrays, entries, grid)
                training = self._training_in_progress or self._begin_training(
                    context, arrays, after.round
                )
                messages = in_order(messages, training.recipients, outgoing=True)
                send = functools.partial(self._exchange, grid, messages, arrays, context)
                batches = training.running.batches()
                replies = with_faulty_clients(batches, messages, send) if faults else send()
                # An overriding hook gets a list, as from Flower's Grids. Ours takes each in turn.
                trained, context.report.metrics = self.aggregate_train(
                    after.round, list(replies) if self.overrides_hooks else replies
                )
                arrays, exchanges = arrays if trained is None else trained, exchanges + 1
                if exchanges >= training.exchanges_planned:
                    break
        finally:
            self._training_in_progress = self._round_of_own_loop = None
        self.tier_rules.save(after)
        after.save("strategy", self)
        after.lost, self._last_round = state.lost + 1 if context.report.lost else 0, after
        return after.copy(arrays=from_record(arrays)), context.report

    def evaluate_round(
        self, grid: Grid, state: RoundState, config: ConfigRecord | None, timeout: float
    ) -> RoundReport:
        """Have clients evaluate the model of ``state``, which ``train_round`` returned."""
        nodes = self._open_evaluation = self._evaluators(grid, timeout)
        arrays, config = to_record(state.arrays), ConfigRecord(dict(config or {}))
        try:
            messages = self.configure_evaluate(state.round, arrays, config, grid)
            messages = in_order(messages, [nodes], outgoing=True)
            replies = list(self._exchange(grid, messages, arrays, nodes.context))
            nodes.context.report.metrics = self.aggregate_evaluate(state.round, replies)
        finally:
            self._open_evaluation = None
        return nodes.context.report

    def _context_for(self, grid: Grid, arrays: ArrayRecord) -> RoundContext:
        self._connect(grid, self._last_round.topology, TIMEOUT)
        spec, managed = self._spec_of(from_record(arrays)), self._managed_grid(grid)
        return RoundContext(self, spec, self._last_round, self.tier_rules, grid=managed)

    def _evaluators(self, grid: Grid | None, timeout: float = TIMEOUT) -> Clients | RemoteEdges:
        context = RoundContext(self, NO_MODEL, self._last_round, self.tier_rules, timeout=timeout)
        if grid is not None and self.fraction_evaluate:
            self._connect(grid, self._last_round.topology, timeout)
            context = dataclasses.replace(context, unavailable=self._managed_grid(grid).unavailable)
        return self._nodes_of(context, self._last_round.topology or Topology(()))

    def _nodes_of(self, context: RoundContext, topology: Topology) -> Clients | RemoteEdges:
        """Return the nodes that this strategy sends its messages to."""
        return Clients(context, CLOUD.tier, topology.by_node)

    def _reply_deadline(self, context: RoundContext) -> float:
        """Return the seconds to wait for one of those nodes."""
        return context.timeout

    def _exchange(
        self,
        grid: Grid,
        messages: Iterable[Message],
        arrays: ArrayRecord,
        context: RoundContext,
        **options: Any,
    ) -> Exchange:
        window = self.window or max(SMALLEST_WINDOW, WINDOW_BYTES // max(arrays.count_bytes(), 1))
        deadline = self._reply_deadline(context)
        return Exchange(
            self._managed_grid(grid), messages, window=window, timeout=deadline, **options
        )

    def _managed_grid(self, grid: Grid) -> ManagedGrid:
        if isinstance(grid, ManagedGrid):
            return grid
        if not (self._grid_adapter and self._grid_adapter.adapts(grid)):  # it remembers who is late
            self._grid_adapter = FlowerGrid(grid)
        return self._grid_adapter

    def _discover(self, grid: Grid, timeout: float) -> Topology:
        """Return the topology of the nodes that connect."""
        return Topology.in_blocks(connected(grid, 1, self, timeout), 1)

    def _live_topology(self, grid: Grid) -> Topology | None:
        """Return who is behind the Grid's real edges just now, if this strategy uses those."""
        return None

    def _connect(self, grid: Grid, topology: Topology | None, timeout: float) -> Topology:
        """Return the next round's topology, once its nodes have had time to connect."""
        topology = topology or self._given_topology or self._discover(grid, timeout)
        if topology.is_open:
            topology = topology.with_newcomers(grid.get_node_ids())
        elif topology is not self._last_round.topology:
            wait_for_topology(grid, topology, timeout)
        if (count := len(topology.clients)) < self.min_train_nodes:
            raise TooFewUpdatesError("min_train_nodes", self.min_train_nodes, f"there are {count}.")
        if not topology.is_live:
            self.require_enough_updates(topology)
        self._last_round.topology = topology
        return topology

    def _spec_of(self, model: Arrays) -> ModelSpec:
        # A privacy wrapper sees no buffers, so none may become one unasked.
        if self._finds_buffers and not (self.buffers or self.has_privacy_wrapper()):
            return ModelSpec(model, list(filter(USUAL_BUFFERS.search, model)))
        return ModelSpec(model, self.buffers)

    def _may_overshoot(self) -> bool:
        """Tell whether a step could leave the range of the clients' values."""
        averages = all(
            internals.only_averages(steps_of(rule)[-1]) for rule in self._rules_of_tiers()
        )
        return bool(self.client_compression) or not averages

    def _warnings_about(self, context: RoundContext, before: Arrays, after: Arrays) -> list[str]:
        if context.spec.buffers or not (self._finds_buffers and self._may_overshoot()):
            return []
        return [
            f"array {name!r} was positive and now is not. If it holds a variance, name the "
            "normalisation statistics in buffers=; if the model has none, pass buffers=()"
            for name, array in before.items()
            if array.ndim == 1 and (array > 0).all() and (after[name] < 0).any()
        ]

"""The round driver: it builds the strategy from the settings, and runs one cloud round."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from fedflower.core.import_paths import is_plugin
from fedflower.core.plugins import Plugin
from fedflower.errors import RunError, setting_error
from fedflower.experiment.components import Experiment
from fedflower.faults.injector import SimulatedFaults
from fedflower.faults.optimal_statistics import OptimalStatistics
from fedflower.learning.devices import Weights
from fedflower.server.aggregation import LIMITS, tier_options
from fedflower.server.callback import Callback
from fedflower.server.method_state import MethodState
from fedflower.server.privacy import budget_for
from fedflower.server.privacy_checks import require_covered, wrapper_warnings
from fedflower.server.sampling_risk import sampling_risk
from fedflower.server.simulated_clients import SimulatedClients
from fedflower.server.timing import Timing
from fedflower.server.trainer import ServerTrainer
from fedflower.strategies import base, errors, sampling, tier

# Queued work keeps workers busy while a slow client holds up the head of the window.
WINDOW_PER_WORKER, WINDOW_BYTES = 8, 2**27
# In-process, a window's clients take each stage together, which pays while their replies are small.
STAGED_WINDOW, STAGED_BYTES = 64, 2**25
SETTING_OF = {"group_rule": "edge-rule", "groups": "edges", "inner": "strategy"}

Outcome = tuple[tier.RoundState, tier.RoundReport]


class RoundDriver(ABC):
    """Runs cloud rounds. Building one checks that the strategy can work as it is set."""

    kind: ClassVar[str]

    def __init__(
        self, experiment: Experiment, trainer: ServerTrainer, plugin: Plugin | None, deployed: bool
    ) -> None:
        self._experiment, self._settings, self._trainer = experiment, experiment.settings, trainer
        self.plugin, self._deployed = plugin, deployed
        # The keys that our clients read, and those that the run has already warned of.
        self._config_keys = {"server-round", "proximal-mu", "gradient-in-edge-round"}
        self.warnings: list[str] = []
        self.server_metrics: dict[str, float] | None = None
        self.pseudo_label_accuracy: float | None = None
        self._method = MethodState(experiment, trainer)
        if (wanted := self._settings.clients_per_round or 0) > (clients := self._settings.clients):
            raise setting_error(
                "clients-per-round", wanted, f"there are {clients} clients; use no more."
            )
        self.timing = Timing(experiment, self.kind, deployed=deployed)
        self.strategy = self._build()
        self.strategy.limits = LIMITS
        statistics = self._method.statistics
        self.privacy = budget_for(experiment, payloads=2 if statistics else 1)
        if self.privacy:
            require_covered(self._settings, trainer, statistics)
        if self.strategy.has_privacy_wrapper():
            self.warnings += wrapper_warnings(trainer)
        if statistics and self.strategy.has_privacy_wrapper():
            advice = "its statistics would pass the privacy wrapper unclipped and without noise."
            raise setting_error("method", self._settings.method, f"{advice} Leave out one of them.")
        if experiment.method.works_on_features and experiment.start:
            self.warnings.append(
                "this method fits the head anew from this run's images, so init gives it only the "
                "backbone, the preprocessing and any kept classes. Keep the earlier images in the "
                "data"
            )
        self.faults = SimulatedFaults(self._settings, experiment.attackers)
        aims_at_sums = any(isinstance(each, OptimalStatistics) for each in self.faults.attacks)
        if aims_at_sums and experiment.clients_train and not statistics:
            advice = f"{self._settings.method} sends no statistics; try optimal-alie."
            raise setting_error("attack", self._settings.attack, advice)
        self.connect(range(clients))  # the checks need the topology, not its nodes

    @abstractmethod
    def _build(self) -> base.RoundStrategy:
        """Return the strategy."""

    def connect(self, node_ids: Sequence[int]) -> tier.Topology:
        """Return the topology in which these nodes are the clients, in order; and check it."""
        settings, edge = self._settings, self._experiment.partition.edge
        clients = (
            tier.Client(k, node_ids[k], f"client-{k}", f"edge-{edge[k]}", size)
            for k, size in enumerate(self._experiment.sizes)
        )
        topology = tier.Topology(clients)
        if (wanted := settings.clients_per_round) and self.kind == "hierarchical":
            pools = list(map(len, topology.edges.values()))
            if (total := sum(sampling.sample_sizes(pools, settings.fraction_sampled))) != wanted:
                advice = f"each edge samples the same share of its clients, which makes {total}."
                raise setting_error(
                    "clients-per-round", wanted, f"{advice} Use that, or fraction-train."
                )
        try:
            self.strategy.require_enough_updates(topology)
        except errors.TooFewUpdatesError as error:
            key = SETTING_OF.get(error.option, error.option.replace("_", "-"))
            from_plugin = self.plugin and key != "strategy"  # a subclass may have set another value
            value = error.value if from_plugin else settings.as_config()[key]
            advice = error.advice
            if key in ("edge-rule", "edge-quorum"):
                advice += " A larger fraction-train, more clients or fewer edges raise that number."
            raise setting_error(key, value, advice) from None
        self.assess(topology)
        return topology

    def assess(self, topology: tier.Topology) -> None:
        """Work out what the rules tolerate among these clients."""
        self.bound = self.strategy.bad_client_bound(topology, self._settings.hostile_edges)
        self.sampling_risk = sampling_risk(self.strategy, topology, self._settings)

    def first_state(self, state: tier.RoundState) -> tier.RoundState:
        """Return the state for round 1: the pretrained model, and the method's own state."""
        return self._method.started(dataclasses.replace(state, arrays=self._trainer.first_model()))

    def restore(self, state: tier.RoundState) -> None:
        """Give the attacks and the clock the state that a checkpoint holds."""
        self.timing.restore(state)
        for place, attack in enumerate(self.faults.attacks):
            state.restore(f"attack/{place}", attack)

    def run_round(
        self, grid: Grid | None, state: tier.RoundState, config: ConfigRecord, callback: Callback
    ) -> Outcome:
        """Run the round after ``state``: the clients, if there is a Grid, and then the server.

        A round lost to faults changes nothing.
        """
        state, report = self._train_clients(grid, state, config, callback)
        if report.lost:
            return state, report
        try:
            arrays = self._train_server(state.arrays, state.round, callback)
        except RunError as error:  # the notes name any client whose update was far too large
            raise RunError(
                " ".join([str(error), *(f"In it, {x}." for x in report.notes[:3])])
            ) from None
        return dataclasses.replace(state, arrays=arrays), report

    def evaluate_on_clients(self, grid: Grid | None, state: tier.RoundState) -> tier.RoundReport:
        """Have clients evaluate a round's model, if any are to."""
        if grid is None or not self.strategy.fraction_evaluate:
            return tier.RoundReport()
        config = self.timing.evaluation_config(state.round)
        return self.strategy.evaluate_round(grid, state, config, self._settings.deadline)

    def _train_clients(
        self, grid: Grid | None, state: tier.RoundState, config: ConfigRecord, callback: Callback
    ) -> Outcome:
        self.server_metrics, settings = None, self._settings
        if grid is None:
            return dataclasses.replace(state, round=state.round + 1), tier.RoundReport()
        faults = self.faults if settings.simulates_faults else None
        simulated, request = self._simulated(grid, state), self._method.request(state)
        self.faults.request = request
        state, report = self.strategy.train_round(
            simulated or grid,
            state,
            config,
            settings.deadline,
            callback.observers(),
            faults,
            request,
        )
        if simulated and not self.privacy:  # it is measured on the clients' data, without noise
            self.pseudo_label_accuracy = simulated.pseudo_label_accuracy
        if simulated and not report.lost:
            state.clients = simulated.states
        self.timing.end_round(state, report)
        state = self._method.updated(state, report)
        for place, attack in enumerate(self.faults.attacks):
            state.save(f"attack/{place}", attack)
        adapters = (rule.adapter for rule in self.strategy.tier_rules.values() if rule.adapter)
        if ignored := {key for each in adapters for key in each.config_keys} - self._config_keys:
            self._config_keys |= ignored
            keys = ", ".join(sorted(ignored))
            report.notes.append(f"fedflower's own clients ignore these config keys: {keys}")
        return state, report

    def _simulated(self, grid: Grid, state: tier.RoundState) -> SimulatedClients | None:
        """Return the simulation's Grid, unless plain messages will do."""
        experiment, frozen = self._experiment, self._trainer.learner.digest
        is_needed = frozen or experiment.method.uses_unlabelled or is_plugin(self._settings.method)
        if self._deployed or not is_needed:
            return None
        return SimulatedClients(grid, experiment, state, frozen)

    def _train_server(
        self,
        model: Weights,
        server_round: int,
        callback: Callback,
        sub_round: int = 1,
        sub_rounds: int = 1,
    ) -> Weights:
        trained, self.server_metrics = self._trainer.train(
            model, server_round, sub_round, sub_rounds
        )
        if sub_round == sub_rounds and self._trainer.has_labels:
            callback.on_server_update(model, trained)
        return trained

    def _instance(self, kind: Any, *args: object, **options: Any) -> Any:
        """Build one of our strategies, or the user's subclass of it."""
        if self.plugin is None:
            return kind(*args, **options)
        advice = "given the settings (its __init__ must take and pass on *args and **kwargs), it"
        with self.plugin.wrap_errors(advice):
            strategy = self.plugin.target(*args, **options | self.plugin.options)
        vars(strategy)["__name__"] = self.plugin.name
        return strategy

    def _shared_options(self) -> dict[str, Any]:
        settings = self._settings
        return tier_options(settings, self._trainer.buffers) | {
            "fraction_evaluate": settings.fraction_evaluate,
            "cloud_quorum": settings.cloud_quorum,
            "window": self._window(),
        }

    def _window(self) -> int:
        """Return how many messages may be open at once. No result depends on it."""
        settings, model_bytes = self._settings, 4 * self._trainer.sent
        if self._deployed:
            return settings.clients
        workers = settings.num_workers
        window = max(workers + 1, min(WINDOW_PER_WORKER * workers, WINDOW_BYTES // model_bytes))
        if settings.engine == "in-process" and not self._method.statistics:
            return max(window, min(STAGED_WINDOW, STAGED_BYTES // model_bytes))
        return window

    def _require_unused(self, reasons: Mapping[str, tuple[object, str]]) -> None:
        """Refuse settings that this strategy has no use for, unless at their neutral value."""
        values = self._settings.as_config()
        for key, (neutral, reason) in reasons.items():
            if values[key] != neutral:
                advice = f"under strategy = {self._settings.strategy!r}, {reason}; use {neutral}."
                raise setting_error(key, values[key], advice)

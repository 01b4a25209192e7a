"""What every kind of federation does: build its strategy from the settings, and play rounds."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from flwr.serverapp import Grid

from fedflower.callbacks.diagnostics import Diagnostics
from fedflower.core import registry
from fedflower.core.plugins import Plugin
from fedflower.engines.ray.resources import workers_for
from fedflower.errors import wrong
from fedflower.experiment.components import Experiment
from fedflower.faults.injector import Adversary
from fedflower.learning.devices import Weights
from fedflower.server.aggregation import COMPRESSORS, build_rule, require_enough
from fedflower.server.plugin_state import PluginState
from fedflower.server.trainer import Server
from fedflower.strategies import base, roster, rounds, tier_rule

# Queued work keeps workers busy while a slow client holds up the head of the window.
WINDOW_PER_WORKER, WINDOW_BYTES = 8, 2**27

Outcome = tuple[rounds.RoundState, rounds.RoundReport]


class Federation(ABC):
    """Plays cloud rounds. Building one checks that the strategy can work as it is set."""

    topology: ClassVar[str]

    def __init__(self, experiment: Experiment, server: Server, plugin: Plugin | None) -> None:
        self._experiment, self._settings, self._server = experiment, experiment.settings, server
        self._plugin = plugin
        self._config_keys = {"server-round", "proximal-mu", "gradient-in-edge-round"}  # are heeded
        self.warnings: list[str] = []
        self.server_metrics: dict[str, float] | None = None
        self.plugin_state = PluginState()
        self.strategy = self._build()
        self.adversary = Adversary(self._settings, experiment.attackers)
        self.plugin_state.watch_attacks(self.adversary.attacks)
        if self._settings.simulates_faults:
            self.strategy.saboteur = self.adversary
        self.connect(range(self._settings.clients))  # the bound needs the roster, not its nodes
        self.bound = self.strategy.bad_client_bound(self._settings.hostile_edges)
        self.warnings += self.bound.warnings

    @abstractmethod
    def _build(self) -> base.RoundStrategy:
        """Return the strategy."""

    def connect(self, node_ids: Sequence[int]) -> None:
        """Have these nodes play the clients, in order."""
        edge = self._experiment.holdings.edge
        parties = (
            roster.Party(k, node_ids[k], f"client-{k}", f"edge-{edge[k]}", size)
            for k, size in enumerate(self._experiment.sizes)
        )
        self.strategy.use_roster(roster.Roster(parties))

    def play(self, grid: Grid | None, state: rounds.RoundState, watch: Diagnostics) -> Outcome:
        """Run the round after ``state``: the clients, if there is a Grid, and then the server.

        A round lost to faults changes nothing.
        """
        state, report = self._clients_round(grid, state, watch)
        if report.lost:
            return state, report
        arrays = self._train_server(state.arrays, state.round, watch)
        return dataclasses.replace(state, arrays=arrays), report

    def _clients_round(
        self, grid: Grid | None, state: rounds.RoundState, watch: Diagnostics
    ) -> Outcome:
        self.server_metrics = None
        if grid is None:
            return dataclasses.replace(state, round=state.round + 1), rounds.RoundReport()
        config, deadline = watch.train_config(), self._settings.deadline
        state, report = self.strategy.train_round(grid, state, config, deadline, watch)
        self.plugin_state.record(self.strategy, state.memory)
        foreign = (rule.foreign for rule in self.strategy.tier_rules.values() if rule.foreign)
        if ignored := {key for each in foreign for key in each.config_keys} - self._config_keys:
            self._config_keys |= ignored
            keys = ", ".join(sorted(ignored))
            report.notes.append(f"fedflower's own clients ignore these config keys: {keys}")
        return state, report

    def _train_server(
        self, model: Weights, number: int, watch: Diagnostics, turn: int = 1, turns: int = 1
    ) -> Weights:
        trained, self.server_metrics = self._server.train(model, number, turn, turns)
        if turn == turns and self._server.has_labels:
            watch.server(model, trained)
        return trained

    def _instance(self, kind: Any, *args: object, **options: Any) -> Any:
        """Build one of our strategies, or the user's subclass of it."""
        if self._plugin is None:
            return kind(*args, **options)
        advice = "given the settings (its __init__ must take and pass on *args and **kwargs), it"
        with self._plugin.blamed(advice):
            strategy = self._plugin.target(*args, **options | self._plugin.options)
        self.plugin_state.watch_subclass(strategy, kind(*args, **options), self._plugin.name)
        return strategy

    def _shared_options(self, fraction_train: float) -> dict[str, Any]:
        settings = self._settings
        return {
            "fraction_train": fraction_train,
            "fraction_evaluate": settings.fraction_evaluate,
            "client_compression": registry.build(
                "client-compression", settings.client_compression, COMPRESSORS
            ),
            "edge_quorum": settings.edge_quorum,
            "cloud_quorum": settings.cloud_quorum,
            "too_few": settings.too_few,
            "buffers": self._server.buffers,
            "window": self._window(),
            "seed": settings.seed,
        }

    def _window(self) -> int:
        """Return the most messages in flight. Real clients all work at once."""
        if self._experiment.deployment:
            return self._settings.clients
        workers, fitting = workers_for(self._settings), WINDOW_BYTES // 4 // self._server.parameters
        return max(workers + 1, min(WINDOW_PER_WORKER * workers, fitting))

    def _draw(self, pools: Sequence[int]) -> tuple[float, list[int]]:
        """Return the share of clients to draw, and how many that takes from each pool."""
        wanted, clients = self._settings.clients_per_round, self._settings.clients
        if wanted and wanted > clients:
            raise wrong("clients-per-round", wanted, f"there are {clients} clients; use no more.")
        fraction = self._settings.share_drawn
        drawn = [roster.number_drawn(size, fraction) for size in pools]
        if wanted and sum(drawn) != wanted:
            advice = f"each edge draws the same share of its clients, which makes {sum(drawn)}."
            raise wrong("clients-per-round", wanted, f"{advice} Use that, or fraction-train.")
        return fraction, drawn

    def _rule(self, tier: str, updates: int) -> tier_rule.AnyRule:
        """Return the rule of the ``edge`` or the ``cloud``, which has at most so many updates."""
        key, spelling = f"{tier}-rule", getattr(self._settings, f"{tier}_rule")
        rule = build_rule(key, spelling)
        senders = "edges" if tier == "cloud" else "the clients drawn"
        if self._settings.too_few != "mean":
            require_enough(key, spelling, rule, updates, senders)
        self._require_quorum(tier, updates, senders)
        self.plugin_state.watch_rule(key, rule)
        return rule

    def _require_quorum(self, tier: str, replies: int, senders: str) -> None:
        if (quorum := getattr(self._settings, f"{tier}_quorum")) > replies:
            advice = f"there can be only {replies} replies; use at most that, or raise {senders}."
            raise wrong(f"{tier}-quorum", quorum, advice)

    def _require_unused(self, reasons: Mapping[str, tuple[object, str]]) -> None:
        """Refuse settings that this federation has no use for, unless at their neutral value."""
        values = self._settings.as_config()
        for key, (neutral, reason) in reasons.items():
            if values[key] != neutral:
                advice = f"under strategy = {self._settings.strategy!r}, {reason}; use {neutral}."
                raise wrong(key, values[key], advice)

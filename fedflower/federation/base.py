"""The strategy that the settings describe, and when the server trains beside it."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import Grid

from fedflower import parts, strategies
from fedflower.diagnostics import Diagnostics
from fedflower.engines.resources import workers_for
from fedflower.errors import wrong
from fedflower.experiment import Experiment
from fedflower.learning.devices import Weights
from fedflower.server import Server
from fedflower.strategies import base, compression, layout, roster, rounds, rules

RULES: parts.Catalogue[rules.Rule] = {
    "weighted-mean": strategies.WeightedMean,
    "mean": strategies.Mean,
    "trimmed-mean": strategies.TrimmedMean,
    "median": strategies.Median,
}
COMPRESSORS: parts.Catalogue[compression.Compressor | None] = {
    "none": lambda: None,
    "sparsify": strategies.Sparsify,
    "stochastic-rounding": strategies.StochasticRounding,
}
WINDOW_PER_WORKER = 8  # enough queued work to cover the engine's 0.1 s between polls

Outcome = tuple[rounds.RoundState, rounds.RoundReport]


class Federation(ABC):
    """Plays cloud rounds. Building one checks that the strategy can work as it is set."""

    def __init__(self, experiment: Experiment, server: Server) -> None:
        self._experiment, self._settings, self._server = experiment, experiment.settings, server
        self.warnings: list[str] = []
        self.server_metrics: dict[str, float] | None = None
        self.strategy = self._build()

    @abstractmethod
    def _build(self) -> base.RoundStrategy:
        """Return the strategy."""

    @abstractmethod
    def play(self, grid: Grid | None, state: rounds.RoundState, watch: Diagnostics) -> Outcome:
        """Run the round after ``state``, with the server's training. No Grid means no clients."""

    def connect(self, node_ids: Sequence[int]) -> None:
        """Have these nodes play the clients, in order."""
        holdings = self._experiment.holdings
        parties = (
            roster.Party(k, node_ids[k], f"client-{k}", f"edge-{holdings.edge[k]}", len(held))
            for k, held in enumerate(holdings.clients)
        )
        self.strategy.use_roster(roster.Roster(parties))

    def _clients_round(
        self, grid: Grid | None, state: rounds.RoundState, watch: Diagnostics
    ) -> Outcome:
        self.server_metrics = None
        if grid is None:
            return dataclasses.replace(state, round=state.round + 1), rounds.RoundReport()
        config, deadline = watch.train_config(), self._settings.deadline
        return self.strategy.train_round(grid, state, config, deadline, watch)

    def _train_server(
        self, model: Weights, number: int, watch: Diagnostics, turn: int = 1, turns: int = 1
    ) -> Weights:
        trained, self.server_metrics = self._server.train(model, number, turn, turns)
        if turn == turns and self._server.has_labels:
            watch.server(model, trained)
        return trained

    def _shared_options(self, fraction_train: float) -> dict[str, Any]:
        settings = self._settings
        return {
            "cloud_rule": self._rule("cloud-rule", settings.cloud_rule, settings.edges, "edges"),
            "fraction_train": fraction_train,
            "fraction_evaluate": settings.fraction_evaluate,
            "client_compression": parts.build(
                "client-compression", settings.client_compression, COMPRESSORS
            ),
            "too_few": settings.too_few,
            "buffers": self._server.buffers,
            "window": WINDOW_PER_WORKER * workers_for(settings),
            "seed": settings.seed,
        }

    def _draw(self, pools: Sequence[int]) -> tuple[float, list[int]]:
        """Return the share of clients to draw, and how many that takes from each pool."""
        wanted, clients = self._settings.clients_per_round, self._settings.clients
        if wanted and wanted > clients:
            raise wrong("clients-per-round", wanted, f"there are {clients} clients; use no more.")
        fraction = wanted / clients if wanted else self._settings.fraction_train or 1.0
        drawn = [roster.number_drawn(size, fraction) for size in pools]
        if wanted and sum(drawn) != wanted:
            advice = f"each edge draws the same share of its clients, which makes {sum(drawn)}."
            raise wrong("clients-per-round", wanted, f"{advice} Use that, or fraction-train.")
        return fraction, drawn

    def _edge_rule(self, updates: int) -> rules.Rule:
        return self._rule("edge-rule", self._settings.edge_rule, updates, "the clients drawn")

    def _rule(self, key: str, spelling: str, updates: int, remedy: str) -> rules.Rule:
        rule = parts.build(key, spelling, RULES)
        needed = rules.min_updates(rule)
        if updates < needed and self._settings.too_few != "mean":
            raise wrong(
                key,
                spelling,
                f"the trim leaves nothing of {updates} updates, and needs at least {needed}. "
                f"Use count={(updates - 1) // 2} or less, or raise {remedy}.",
            )
        if isinstance(rule, strategies.TrimmedMean | strategies.Median) and not rule.trimmed(
            updates
        ):
            self.warnings.append(
                f"{key} = {spelling!r} trims none of {updates} updates, so it is a plain mean."
            )
        return rule


class Hierarchy(Federation):
    """Edges and a cloud. The server fine-tunes the cloud's model after each cloud round."""

    def _build(self) -> base.RoundStrategy:
        settings = self._settings
        fraction, drawn = self._draw(np.bincount(self._experiment.holdings.edge).tolist())
        return strategies.HierarchicalStrategy(
            settings.edges,
            settings.edge_rounds,
            edge_rule=self._edge_rule(min(drawn)),
            cloud_momentum=settings.cloud_momentum,
            edge_compression=parts.build(
                "edge-compression", settings.edge_compression, COMPRESSORS
            ),
            **self._shared_options(fraction),
        )

    def play(self, grid: Grid | None, state: rounds.RoundState, watch: Diagnostics) -> Outcome:
        """Run the clients, then the server. A round lost to faults changes nothing."""
        state, report = self._clients_round(grid, state, watch)
        if report.lost:
            return state, report
        arrays = self._train_server(state.arrays, state.round, watch)
        return dataclasses.replace(state, arrays=arrays), report


class Groups(Federation):
    """SSFL's groups. The server trains beside the clients in each period, and joins each group."""

    def _build(self) -> base.RoundStrategy:
        settings = self._settings
        for key, value, neutral, reason in (
            (
                "cloud-momentum",
                settings.cloud_momentum,
                0,
                "groups are never reset to a cloud model",
            ),
            ("edge-compression", settings.edge_compression, "none", "groups have no uplink"),
            ("edge-assignment", settings.edge_assignment, "blocks", "groups are drawn each period"),
        ):
            if value != neutral:
                raise wrong(key, value, f"under strategy = 'grouped', {reason}; use {neutral}.")
        fraction, [drawn] = self._draw([settings.clients])
        if drawn < settings.edges:
            advice = f"each group needs one of the {drawn} clients drawn; use at most {drawn}."
            raise wrong("edges", settings.edges, advice)
        return strategies.GroupedStrategy(
            settings.edges,
            settings.edge_rounds,
            server_train=self._beside_clients if self._server.has_labels else None,
            group_rule=self._edge_rule(drawn // settings.edges),
            **self._shared_options(fraction),
        )

    def play(self, grid: Grid | None, state: rounds.RoundState, watch: Diagnostics) -> Outcome:
        """Run the round's periods. Without clients, the server takes the same turns alone."""
        self._watch = watch
        state, report = self._clients_round(grid, state, watch)
        arrays, periods = state.arrays, self._settings.edge_rounds
        for period in range(1, periods + 1) if grid is None else ():
            arrays = self._train_server(arrays, state.round, watch, period, periods)
        return dataclasses.replace(state, arrays=self._server.calibrated(arrays)), report

    def _beside_clients(self, number: int, period: int, record: ArrayRecord) -> ArrayRecord:
        model, periods = layout.from_record(record), self._settings.edge_rounds
        return layout.to_record(self._train_server(model, number, self._watch, period, periods))


FEDERATIONS: parts.Catalogue[Federation] = {"hierarchical": Hierarchy, "grouped": Groups}

"""The opt-in measurements of a round. They read models and change no result.

Edge accuracies are taken in every edge round of a measured round, the others in its last.
"""

import copy
from dataclasses import dataclass
from typing import Literal

from flwr.app import ConfigRecord

from fedflower.config.settings import OutputSettings
from fedflower.core import registry
from fedflower.core.files import Record, finite
from fedflower.core.specs import name_of
from fedflower.errors import setting_error
from fedflower.learning.devices import Weights
from fedflower.learning.diversity import Divergence, Diversity
from fedflower.runs.folder import RunFolder
from fedflower.runs.result import Run
from fedflower.server.callback import Callback
from fedflower.server.setup import Server
from fedflower.strategies import errors, messaging, tier


@dataclass(frozen=True, kw_only=True)
class _DivergenceOptions:
    layers: Literal["all", "linear"] = "all"
    squared: Literal["no", "yes"] = "no"


DIAGNOSTICS: registry.Registry[object] = {
    **dict.fromkeys(("none", "diversity", "gradient-diversity"), lambda: None),
    "divergence": _DivergenceOptions,
    **dict.fromkeys(("edge-accuracy", "snapshots"), lambda: None),
}


def chosen_diagnostics(settings: OutputSettings) -> dict[str, object]:
    """Return the diagnostics that the setting joins with ``+``, each with its options."""
    return {
        name_of(each): registry.build("diagnostics", each, DIAGNOSTICS)
        for each in settings.diagnostics.split("+")
    }


class Diagnostics(Callback, tier.Observer):
    """Measures the rounds that are due, and adds the result to their line of metrics."""

    def __init__(self, server: Server) -> None:
        self._settings, self._trainer = server.settings, server.trainer
        self._wanted, self._last = chosen_diagnostics(server.settings), server.settings.edge_rounds
        if "edge-accuracy" in self._wanted and not len(server.experiment.evaluation_split):
            advice = "edge-accuracy needs test or validation images at the cloud."
            raise setting_error("diagnostics", server.settings.diagnostics, advice)
        options = self._wanted.get("divergence")
        self._options = options if isinstance(options, _DivergenceOptions) else _DivergenceOptions()
        kinds = server.trainer.layer_kinds
        self._trainable = list(kinds)
        self._without_norms = [name for name in kinds if kinds[name] != "norm"]
        self._shown = [n for n in self._without_norms if self._options.layers in ("all", kinds[n])]

    def on_run_start(self, run: Run) -> None:
        self._folder = RunFolder(run.path)

    def on_round_start(self, state: tier.RoundState, config: ConfigRecord) -> None:
        self._round, settings = state.round + 1, self._settings
        due = self._round % settings.diagnose_every == 0 or self._round == settings.rounds
        self._chosen = self._wanted if due else {}
        self._divergence = Divergence(self._trainable, self._shown)
        self._clients: list[str] = []
        self._diversity: dict[str, Diversity] = {}
        self._of_server: dict[str, Weights] = {}
        self._edge_accuracy: list[Record] = []
        if "gradient-diversity" in self._chosen:
            config["gradient-in-edge-round"] = self._last

    def observers(self) -> list[tier.Observer]:
        return [self] if self._chosen.keys() - {"none"} else []

    def on_client_update(self, place: tier.Place, update: tier.Update) -> None:
        if not self._chosen or place.edge_round != self._last:
            return
        start, end = update.base, update.payloads[tier.MODEL]
        self._clients.append(update.sender)
        self._snapshot(update.sender, end)
        if "divergence" in self._chosen:
            self._divergence.add(start, end)
        if "diversity" in self._chosen:
            self._diversity.setdefault("update", Diversity()).add(self._update(start, end).values())
        if "gradient-diversity" in self._chosen and "gradient" in update.records:
            expected = messaging.ModelSpec({name: start[name] for name in self._trainable})
            try:
                gradient = expected.read(update.records["gradient"])
            except errors.BadReplyError:
                return  # a measurement must not cost the client its place in the round
            self._keep_gradient(update.sender, gradient)
            measure = self._diversity.setdefault("gradient", Diversity())
            measure.add(gradient[name] for name in self._without_norms)

    def on_aggregation(self, place: tier.Place, start: Weights, end: Weights) -> None:
        if "edge-accuracy" in self._chosen and place.tier != "cloud":
            self._edge_accuracy.append(
                place._asdict() | self._trainer.evaluate_edge(end, place.tier)
            )
        if place.edge_round in (None, self._last):
            self._snapshot(f"{place.tier}-start", start)
            self._snapshot(f"{place.tier}-end", end)

    def on_server_update(self, start: Weights, end: Weights) -> None:
        self._snapshot("server", end)
        if "diversity" in self._chosen:
            self._of_server["update"] = self._update(start, end)
        if "gradient-diversity" in self._chosen:
            gradient = self._trainer.gradient(start, self._round)
            self._keep_gradient("server", gradient)
            self._of_server["gradient"] = {name: gradient[name] for name in self._without_norms}

    def on_round_end(self, run: Run, metrics: Record) -> None:
        record: Record = {"edge_accuracy": self._edge_accuracy} if self._edge_accuracy else {}
        for kind, clients in self._diversity.items():
            variants = record[f"{kind}_diversity"] = {"clients": clients.values()}
            if kind in self._of_server:
                everyone = copy.deepcopy(clients)
                everyone.add(self._of_server[kind].values())
                variants["with_server"] = everyone.values()
        if "divergence" in self._chosen and self._clients:
            tables = self._divergence.tables(2 if self._options.squared == "yes" else 1)
            record["divergence"] = {"clients": self._clients, **tables}
            record["layer_diversity"] = self._divergence.layer_diversity()
            record["mean_relative_deviation"] = self._divergence.mean_relative_deviation()
        metrics["diagnostics"] = finite(record)

    def _update(self, start: Weights, end: Weights) -> Weights:
        return {name: end[name].astype(float) - start[name] for name in self._trainable}

    def _snapshot(self, name: str, model: Weights) -> None:
        if "snapshots" in self._chosen:
            self._folder.write_snapshot(self._round, name, self._trainer.learner.whole(model))

    def _keep_gradient(self, name: str, gradient: Weights) -> None:
        if "snapshots" in self._chosen:
            self._folder.write_snapshot(self._round, f"{name}-gradient", gradient)

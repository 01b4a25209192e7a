"""The opt-in measurements of a round. They read models and change no result.

Edge accuracies are taken in every edge round of a measured round, the others in its last.
"""

import copy
from dataclasses import dataclass
from typing import Literal

from flwr.app import ConfigRecord, Message

from fedflower.config.settings import Settings
from fedflower.core import registry
from fedflower.core.files import Record
from fedflower.learning.devices import Weights
from fedflower.learning.diversity import Divergence, Diversity
from fedflower.runs.folder import RunFolder
from fedflower.server.trainer import Server
from fedflower.strategies import errors, layout, observer, rounds


@dataclass(frozen=True, kw_only=True)
class _DivergenceOptions:
    layers: Literal["all", "linear"] = "all"
    squared: Literal["no", "yes"] = "no"


DIAGNOSTICS: registry.Catalogue[object] = {
    **dict.fromkeys(("none", "diversity", "gradient-diversity"), lambda: None),
    "divergence": _DivergenceOptions,
    **dict.fromkeys(("edge-accuracy", "snapshots"), lambda: None),
}


def chosen_diagnostics(settings: Settings) -> dict[str, object]:
    """Return the diagnostics that the setting joins with ``+``, each with its options."""
    return {
        registry.name_of(each): registry.build("diagnostics", each, DIAGNOSTICS)
        for each in settings.diagnostics.split("+")
    }


class Diagnostics(observer.Observer):
    """Watches cloud round ``number``, if it is one to be measured."""

    def __init__(self, settings: Settings, number: int, server: Server, folder: RunFolder) -> None:
        due = number % settings.diagnose_every == 0 or number == settings.rounds
        self._chosen = chosen_diagnostics(settings) if due else {}
        self._number, self._last = number, settings.edge_rounds
        self._server, self._folder = server, folder
        options = self._chosen.get("divergence")
        self._options = options if isinstance(options, _DivergenceOptions) else _DivergenceOptions()
        kinds = server.layer_kinds
        self._trainable = list(kinds)
        self._without_norms = [name for name in kinds if kinds[name] != "norm"]
        shown = [n for n in self._without_norms if self._options.layers in ("all", kinds[n])]
        self._divergence = Divergence(self._trainable, shown)
        self._clients: list[str] = []
        self._diversity: dict[str, Diversity] = {}
        self._of_server: dict[str, Weights] = {}
        self._edge_accuracy: list[Record] = []

    def train_config(self) -> ConfigRecord:
        """Return what clients must be asked for."""
        wanted = "gradient-diversity" in self._chosen
        return ConfigRecord({"gradient-in-edge-round": self._last} if wanted else {})

    def client(
        self, place: rounds.Place, party: str, start: Weights, end: Weights, reply: Message
    ) -> None:
        """Take in a client's update, and its gradient if it sent one."""
        if not self._chosen or place.edge_round != self._last:
            return
        self._clients.append(party)
        self._snapshot(party, end)
        if "divergence" in self._chosen:
            self._divergence.add(start, end)
        if "diversity" in self._chosen:
            self._diversity.setdefault("update", Diversity()).add(self._update(start, end).values())
        if "gradient-diversity" in self._chosen and "gradient" in reply.content.array_records:
            expected = layout.Layout({name: start[name] for name in self._trainable})
            try:
                gradient = expected.read(reply.content.array_records["gradient"])
            except errors.BadReplyError:
                return  # a measurement must not cost the client its place in the round
            measure = self._diversity.setdefault("gradient", Diversity())
            measure.add(gradient[name] for name in self._without_norms)

    def tier(self, place: rounds.Place, start: Weights, end: Weights) -> None:
        """Score and keep the model of an edge, a group or the cloud."""
        if "edge-accuracy" in self._chosen and place.tier != "cloud":
            self._edge_accuracy.append(place._asdict() | self._server.score_edge(end, place.tier))
        if place.edge_round in (None, self._last):
            self._snapshot(f"{place.tier}-start", start)
            self._snapshot(f"{place.tier}-end", end)

    def server(self, start: Weights, end: Weights) -> None:
        """Take in the server's last training of the round."""
        self._snapshot("server", end)
        if "diversity" in self._chosen:
            self._of_server["update"] = self._update(start, end)
        if "gradient-diversity" in self._chosen:
            gradient = self._server.gradient(start, self._number)
            self._of_server["gradient"] = {name: gradient[name] for name in self._without_norms}

    def record(self) -> Record:
        """Return what was measured, for the round's line."""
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
        return record

    def _update(self, start: Weights, end: Weights) -> Weights:
        return {name: end[name].astype(float) - start[name] for name in self._trainable}

    def _snapshot(self, name: str, model: Weights) -> None:
        if "snapshots" in self._chosen:
            self._folder.write_snapshot(self._number, name, model)

"""The kinds of federation, and which of them the ``strategy`` setting asks for."""

import dataclasses
from typing import Any

import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedflower import strategies
from fedflower.callbacks.diagnostics import Diagnostics
from fedflower.config.settings import Settings, grouped_defaults
from fedflower.core import registry
from fedflower.core.import_paths import is_plugin
from fedflower.core.plugins import Plugin, load
from fedflower.engines.grpc.identity import Identity
from fedflower.errors import wrong
from fedflower.server.aggregation import COMPRESSORS, require_enough, require_honoured
from fedflower.server.driver import Federation, Outcome
from fedflower.strategies import base, flat, layout, remote, rounds, stock


class Hierarchy(Federation):
    """Edges and a cloud. The server fine-tunes the cloud's model after each cloud round."""

    topology = "hierarchical"

    def _build(self) -> Any:
        settings = self._settings
        fraction, drawn = self._draw(np.bincount(self._experiment.holdings.edge).tolist())
        kind: type[base.RoundStrategy] = strategies.HierarchicalStrategy
        edges: object = settings.edges
        if (deployment := self._experiment.deployment) and deployment.real_edges:
            nodes = [Identity("edge", number) for number in range(settings.edges)]
            kind, edges = remote.CloudStrategy, {str(node): node.node_id for node in nodes}
        return self._instance(
            kind,
            edges,
            settings.edge_rounds,
            edge_rule=self._rule("edge", min(drawn)),
            cloud_rule=self._rule("cloud", settings.edges),
            cloud_momentum=settings.cloud_momentum,
            edge_compression=registry.build(
                "edge-compression", settings.edge_compression, COMPRESSORS
            ),
            **self._shared_options(fraction),
        )


class Groups(Federation):
    """SSFL's groups. The server trains beside the clients in each period, and joins each group."""

    topology = "grouped"

    def _build(self) -> Any:
        settings = self._settings
        self._require_unused(
            {
                "cloud-momentum": (0, "groups are never reset to a cloud model"),
                "edge-compression": ("none", "groups have no uplink"),
                "edge-assignment": ("blocks", "groups are drawn each period"),
                "hostile-edges": (0, "the cloud itself keeps the groups"),
            }
        )
        fraction, [drawn] = self._draw([settings.clients])
        if drawn < settings.edges:
            advice = f"each group needs one of the {drawn} clients drawn; use at most {drawn}."
            raise wrong("edges", settings.edges, advice)
        return self._instance(
            strategies.GroupedStrategy,
            settings.edges,
            settings.edge_rounds,
            server_train=self._beside_clients if self._server.has_labels else None,
            group_rule=self._rule("edge", drawn // settings.edges),
            cloud_rule=self._rule("cloud", settings.edges),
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


class Flat(Federation):
    """Any other Flower strategy, over all clients. The server trains after each cloud round."""

    topology = "flat"

    def _build(self) -> base.RoundStrategy:
        settings, plugin = self._settings, self._plugin
        assert plugin is not None
        instead = "that strategy combines the clients' models (it can also be a tier's rule)"
        self._require_unused(
            {
                "edge-rule": ("weighted-mean", instead),
                "cloud-rule": ("weighted-mean", instead),
                "cloud-momentum": (0, instead),
                "edge-compression": ("none", "there are no edges"),
                "hostile-edges": (0, "there are no edges"),
            }
        )
        inner = plugin.target if isinstance(plugin.target, Strategy) else plugin.call()
        if isinstance(inner, base.RoundStrategy):
            raise plugin.refusal("name a subclass of it instead, so that the settings reach it.")
        if not isinstance(inner, Strategy):
            found = type(inner).__name__
            raise plugin.refusal(f"it gave a {found}, not a flwr.serverapp.strategy.Strategy.")
        vars(inner)["__name__"] = plugin.name
        if settings.edges > 1:
            self.warnings.append(f"{plugin.name} has one tier, so the edges take no part")
        if type(inner).start is not Strategy.start:
            self.warnings.append(f"start() of {plugin.name} is not called, only its hooks")
        fraction, [drawn] = self._draw([settings.clients])
        require_honoured(plugin, inner)
        require_enough("strategy", plugin.spelling, inner, drawn, "the clients drawn")
        self._require_quorum("edge", drawn, "the clients drawn")
        self._require_quorum("cloud", drawn, "the clients drawn")
        options = self._shared_options(fraction) | {"min_available_nodes": None}
        options["cloud_quorum"] = max(settings.edge_quorum, settings.cloud_quorum)
        options["fraction_evaluate"] = plugin.options.get(
            "fraction_evaluate", settings.fraction_evaluate
        )
        self._pass_on_shares(plugin, inner, drawn)
        self.plugin_state.watch_rule("strategy", inner)
        return flat.FlatStrategy(inner, settings.edge_rounds, **options)

    def _pass_on_shares(self, plugin: Plugin, outer: Strategy, drawn: int) -> None:
        """Set the attributes by which Flower's strategies draw, unless an option has."""
        settings, inner = self._settings, stock.unwrapped(outer)
        wanted = {}
        if drawn < settings.clients:  # Flower rounds down, in floating point
            wanted["fraction_train"] = (drawn + 0.5) / settings.clients
        if settings.fraction_evaluate:
            wanted["fraction_evaluate"] = settings.fraction_evaluate
        for name in ("min_train_nodes", "min_evaluate_nodes", "min_available_nodes"):
            if getattr(inner, name, None) == 2:  # Flower's default, which would draw too many
                wanted[name] = 1
        for name in wanted.keys() - plugin.options.keys():
            if hasattr(inner, name):
                setattr(inner, name, wanted[name])
            elif name == "fraction_train":
                self.warnings.append(f"{plugin.name} draws its own clients, whatever is set")


KINDS: dict[str, type[Federation]] = {"hierarchical": Hierarchy, "grouped": Groups}


def choose(settings: Settings) -> tuple[type[Federation], Plugin | None, Settings]:
    """Return the kind of federation, its plug-in if any, and the settings with its defaults."""
    if not is_plugin(settings.strategy):
        registry.check("strategy", settings.strategy, KINDS)
        return KINDS[registry.name_of(settings.strategy)], None, settings
    plugin = load("strategy", settings.strategy)
    ancestors = getattr(plugin.target, "__mro__", ())
    if strategies.HierarchicalStrategy in ancestors:
        return Hierarchy, plugin, settings
    given = settings.model_dump(by_alias=True, exclude_unset=True, exclude_none=True)
    if strategies.GroupedStrategy in ancestors:
        return Groups, plugin, Settings.model_validate(grouped_defaults(given))
    return Flat, plugin, Settings.model_validate({"edges": 1, "edge-rounds": 1} | given)

"""The kinds of round driver, and which of them the ``strategy`` setting asks for."""

import dataclasses
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedflower import strategies
from fedflower.config import defaults
from fedflower.config.settings import Settings
from fedflower.core import registry
from fedflower.core.import_paths import is_plugin
from fedflower.core.plugins import Plugin, load
from fedflower.core.specs import name_of
from fedflower.errors import setting_error
from fedflower.server.aggregation import (
    build_rule,
    edge_options,
    privacy_of,
    require_honoured,
    secure_options,
)
from fedflower.server.callback import Callback
from fedflower.server.driver import Outcome, RoundDriver
from fedflower.strategies import base, flat, internals, messaging, sampling, tier


class Hierarchy(RoundDriver):
    """Edges and a cloud. The server fine-tunes the cloud's model after each cloud round."""

    kind = "hierarchical"

    def _build(self) -> Any:
        settings = self._settings
        repeats = self._experiment.method.works_on_features and not settings.is_private
        if settings.has_secure_sums and repeats and settings.fraction_sampled < 1:
            advice = (
                "this method's sums change little between rounds, so those of different samples "
                "would show single clients. Let every client take part in each round."
            )
            raise setting_error("secure-aggregation", settings.secure_aggregation, advice)
        strategy = self._instance(
            strategies.HierarchicalStrategy,
            settings.edges,
            cloud_rule=build_rule("cloud-rule", settings.cloud_rule),
            cloud_momentum=settings.cloud_momentum,
            **edge_options(settings) | self._shared_options(),
            **secure_options(settings, deployed=self._deployed),
        )
        strategy.edge_privacy = privacy_of(settings)
        self.timing.configure(strategy, has_statistics=self._method.statistics is not None)
        return strategy


class Groups(RoundDriver):
    """SSFL's groups. The server trains beside the clients in each period, and joins each group."""

    kind = "grouped"

    def _build(self) -> Any:
        settings = self._settings
        if self._experiment.method.works_on_features:
            advice = "it sets the cloud's model, which groups never start from; use hierarchical."
            raise setting_error("method", settings.method, advice)
        self._require_unused(
            {
                "cloud-momentum": (0, "groups are never reset to a cloud model"),
                "edge-compression": ("none", "groups have no uplink"),
                "edge-assignment": ("blocks", "groups are formed anew in each period"),
                "hostile-edges": (0, "the cloud itself keeps the groups"),
            }
        )
        return self._instance(
            strategies.GroupedStrategy,
            settings.edges,
            settings.edge_rounds,
            server_train=self._beside_clients if self._trainer.has_labels else None,
            group_rule=build_rule("edge-rule", settings.edge_rule),
            cloud_rule=build_rule("cloud-rule", settings.cloud_rule),
            **self._shared_options(),
        )

    def run_round(
        self, grid: Grid | None, state: tier.RoundState, config: ConfigRecord, callback: Callback
    ) -> Outcome:
        """Run the round's periods. Without clients, the server trains as often, alone."""
        self._callback = callback
        state, report = self._train_clients(grid, state, config, callback)
        arrays, periods = state.arrays, self._settings.edge_rounds
        if grid is None:
            for period in range(1, periods + 1):
                arrays = self._train_server(arrays, state.round, callback, period, periods)
        return dataclasses.replace(state, arrays=self._trainer.calibrated(arrays)), report

    def _beside_clients(self, server_round: int, period: int, record: ArrayRecord) -> ArrayRecord:
        model, periods = messaging.from_record(record), self._settings.edge_rounds
        return messaging.to_record(
            self._train_server(model, server_round, self._callback, period, periods)
        )


class Flat(RoundDriver):
    """Any other Flower strategy, over all clients. The server trains after each cloud round."""

    kind = "flat"

    def _build(self) -> base.RoundStrategy:
        settings, plugin = self._settings, self.plugin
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
        if any("start" in vars(kind) for kind in type(inner).__mro__ if kind is not Strategy):
            self.warnings.append(f"start() of {plugin.name} is not called, only its hooks")
        require_honoured(plugin, inner)
        options = self._shared_options()
        options["fraction_evaluate"] = plugin.options.get(
            "fraction_evaluate", settings.fraction_evaluate
        )
        self._pass_on_fractions(plugin, inner)
        return flat.FlatStrategy(inner, settings.edge_rounds, **options)

    def _pass_on_fractions(self, plugin: Plugin, outer: Strategy) -> None:
        """Set the attributes by which Flower's strategies sample, unless an option has."""
        settings, inner = self._settings, internals.unwrapped(outer)
        [sampled], wanted = sampling.sample_sizes([settings.clients], settings.fraction_sampled), {}
        if sampled < settings.clients:  # Flower rounds down, in floating point
            wanted["fraction_train"] = (sampled + 0.5) / settings.clients
        if settings.fraction_evaluate:
            wanted["fraction_evaluate"] = settings.fraction_evaluate
        for name in ("min_train_nodes", "min_evaluate_nodes", "min_available_nodes"):
            if getattr(inner, name, None) == 2:  # Flower's default, which would sample too many
                wanted[name] = 1
        for name in wanted.keys() - plugin.options.keys():
            if hasattr(inner, name):
                setattr(inner, name, wanted[name])
            elif name == "fraction_train":
                self.warnings.append(f"{plugin.name} samples its own clients, whatever is set")


KINDS: dict[str, type[RoundDriver]] = {"hierarchical": Hierarchy, "grouped": Groups}


def choose(settings: Settings) -> tuple[type[RoundDriver], Plugin | None, Settings]:
    """Return the kind of driver, its plug-in if any, and the settings with its defaults."""
    if not is_plugin(settings.strategy):
        registry.check("strategy", settings.strategy, KINDS)
        return KINDS[name_of(settings.strategy)], None, settings
    plugin = load("strategy", settings.strategy)
    ancestors = getattr(plugin.target, "__mro__", ())
    if strategies.HierarchicalStrategy in ancestors:
        return Hierarchy, plugin, settings
    if strategies.GroupedStrategy in ancestors:
        return Groups, plugin, settings.with_defaults(defaults.for_groups(settings.given))
    return Flat, plugin, settings.with_defaults(defaults.FOR_ONE_TIER)

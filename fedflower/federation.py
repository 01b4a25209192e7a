"""Building the strategy that the settings describe."""

from collections.abc import Collection, Sequence

import numpy as np

from fedflower import parts
from fedflower.engines.resources import workers_for
from fedflower.errors import wrong
from fedflower.experiment import Experiment
from fedflower.strategies import (
    HierarchicalStrategy,
    Mean,
    Median,
    TrimmedMean,
    WeightedMean,
    base,
    roster,
    rules,
)

RULES: parts.Catalogue[rules.Rule] = {
    "weighted-mean": WeightedMean,
    "mean": Mean,
    "trimmed-mean": TrimmedMean,
    "median": Median,
}
WINDOW_PER_WORKER = 8  # enough queued work to cover the engine's 0.1 s between polls


class Federation:
    """The tiers and their rules. Building one checks that each rule can have enough updates."""

    def __init__(self, experiment: Experiment, buffers: Collection[str]) -> None:
        self._experiment, self._buffers = experiment, buffers
        settings = experiment.settings
        parts.build("strategy", settings.strategy, {"hierarchical": lambda: None})
        self.warnings: list[str] = []
        smallest = int(np.bincount(experiment.holdings.edge).min())
        drawn = roster.number_drawn(smallest, settings.fraction_train)
        self._edge_rule = self._rule(
            "edge-rule", settings.edge_rule, drawn, "clients or fraction-train"
        )
        self._cloud_rule = self._rule("cloud-rule", settings.cloud_rule, settings.edges, "edges")

    def strategy(self, node_ids: Sequence[int]) -> base.RoundStrategy:
        """Return the strategy, with these nodes playing the clients in order."""
        settings, holdings = self._experiment.settings, self._experiment.holdings
        parties = roster.Roster(
            roster.Party(k, node_ids[k], f"client-{k}", f"edge-{holdings.edge[k]}", len(held))
            for k, held in enumerate(holdings.clients)
        )
        return HierarchicalStrategy(
            parties,
            settings.edge_rounds,
            edge_rule=self._edge_rule,
            cloud_rule=self._cloud_rule,
            fraction_train=settings.fraction_train,
            fraction_evaluate=settings.fraction_evaluate,
            cloud_momentum=settings.cloud_momentum,
            too_few=settings.too_few,
            buffers=self._buffers,
            window=WINDOW_PER_WORKER * workers_for(settings),
            seed=settings.seed,
        )

    def _rule(self, key: str, spelling: str, updates: int, remedy: str) -> rules.Rule:
        rule = parts.build(key, spelling, RULES)
        needed = rules.min_updates(rule)
        if updates < needed and self._experiment.settings.too_few != "mean":
            raise wrong(
                key,
                spelling,
                f"the trim leaves nothing of {updates} updates, and needs at least {needed}. "
                f"Use count={(updates - 1) // 2} or less, or raise {remedy}.",
            )
        if isinstance(rule, TrimmedMean | Median) and not rule.trimmed(updates):
            self.warnings.append(
                f"{key} = {spelling!r} trims none of {updates} updates, so it is a plain mean."
            )
        return rule

"""The server of one run: what it is made of, and the state that it has reached."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedflower.config.settings import Settings
from fedflower.errors import setting_error
from fedflower.experiment.components import Allocate, Experiment
from fedflower.runs.checkpoints import Checkpoint
from fedflower.runs.deployment import Deployment
from fedflower.server.drivers import choose
from fedflower.server.trainer import ServerTrainer
from fedflower.strategies import tier


class Server:
    """Building one checks the settings, and writes nothing.

    ``state`` holds the arrays that travel, once pretraining or a checkpoint has given it some.
    ``warnings`` are those of the latest round.
    """

    def __init__(
        self,
        settings: Settings,
        allocate: Allocate,
        *,
        deployed: bool,
        saved_model: Path | None = None,
    ) -> None:
        kind, plugin, settings = choose(settings)
        self.experiment = Experiment(settings, allocate, saved_model)
        self.settings = self.experiment.settings
        self.trainer = ServerTrainer(self.experiment)
        self.driver = kind(self.experiment, self.trainer, plugin, deployed)
        self.state = tier.RoundState(0, {})
        self.warnings: list[str] = []
        if self.settings.baseline == "yes":
            if not self.experiment.method.uses_unlabelled:
                raise setting_error(
                    "baseline", "yes", f"{settings.method} uses no unlabelled images."
                )
            if deployed and self.settings.labels_at == "clients":
                raise setting_error(
                    "baseline", "yes", "the cloud would need the clients' labels for it."
                )

    @property
    def needs_clients(self) -> bool:
        """Whether clients have any round left to train in."""
        return self.experiment.clients_train and self.state.round < self.settings.rounds

    def connect(self, node_ids: Sequence[int], edge_nodes: Mapping[str, int] | None = None) -> None:
        """Have these nodes be the clients, in order, and ``edge_nodes`` any real edges."""
        topology = self.driver.connect(node_ids, edge_nodes)
        self.state = dataclasses.replace(self.state, topology=topology)

    def register(self, deployment: Deployment) -> None:
        """Take the sizes and edges that deployed clients state, in place of simulated ones."""
        self.experiment.register(deployment, edges_matter=self.driver.kind == "hierarchical")

    def restore(self, checkpoint: Checkpoint) -> None:
        """Go on from a checkpoint."""
        arrays = self.trainer.learner.travelling(checkpoint.model)
        saved = checkpoint.round, arrays, checkpoint.memory
        self.state = tier.RoundState(*saved, topology=self.state.topology)
        if self.needs_clients:
            self.warnings = self.driver.plugin_state.restore(checkpoint.memory)

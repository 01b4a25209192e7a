"""The server of one run: what it is made of, and the state that it has reached."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from fedflower.config.settings import Settings
from fedflower.core.files import Record
from fedflower.errors import InputError
from fedflower.experiment.baseline import with_baseline
from fedflower.experiment.components import Allocate, Experiment
from fedflower.learning.devices import Weights
from fedflower.learning.models.trainable import frozen_names
from fedflower.runs.checkpoints import Checkpoint, Checkpoints
from fedflower.runs.deployment import Deployment
from fedflower.runs.novelty_file import novelty_in
from fedflower.server.drivers import choose
from fedflower.server.early_stop import EarlyStop, best_round
from fedflower.server.saved_state import restored
from fedflower.server.trainer import ServerTrainer
from fedflower.strategies import tier


class Server:
    """Building one checks the settings, and writes nothing.

    ``state`` holds the shared weights, once pretraining or a checkpoint has given it some.
    ``warnings`` are those of the latest round. A deployment ``owes_closing`` if it was stopped
    between its last round and its closing message.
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
        if deployed and settings.init and not saved_model:
            _send_what_clients_cannot_build(self.experiment)
        self.experiment.settings = with_baseline(self.experiment, deployed=deployed)
        self.settings = settings = self.experiment.settings
        patience = settings.early_stop
        self.early_stop = EarlyStop(self.experiment, patience) if patience else None
        self.trainer = ServerTrainer(self.experiment)
        self.driver = kind(self.experiment, self.trainer, plugin, deployed)
        self.state = tier.RoundState(0, {})
        self.warnings, self.owes_closing = list(self.trainer.warnings), False

    @property
    def needs_clients(self) -> bool:
        """Whether clients have any round left to train in."""
        return self.experiment.clients_train and not self.is_finished

    @property
    def is_finished(self) -> bool:
        """Whether the last round has been run, or early stopping or max-epsilon has ended it."""
        has_stopped = self.early_stop and self.early_stop.has_stopped
        is_spent = self.driver.privacy and self.driver.privacy.is_spent(self.state)
        return bool(has_stopped or is_spent or self.state.round >= self.settings.rounds)

    @property
    def result(self) -> Weights:
        """The run's model: the latest, or with early stopping the best."""
        return (self.early_stop.arrays if self.early_stop else None) or self.state.arrays

    @property
    def writes_model(self) -> bool:
        """Whether the finished run has a ``model.safetensors``."""
        return self.settings.whole_model == "yes" or not self.trainer.learner.frozen

    @property
    def novelty(self) -> Weights:
        """The arrays of the result's novelty score, if the method has one."""
        best = self.early_stop if self.early_stop and self.early_stop.arrays else self.state
        return novelty_in(best.method)

    def connect(self, node_ids: Sequence[int]) -> None:
        """Have these nodes be the clients that the partition plans, in order."""
        self.state = dataclasses.replace(self.state, topology=self.driver.connect(node_ids))

    def follow(self, deployment: Deployment, topology: tier.Topology) -> None:
        """Go on with the deployed clients that are present, and the sizes that they state."""
        self.experiment.register(deployment)
        self.driver.assess(topology)
        self.state = dataclasses.replace(self.state, topology=topology)

    def restore(self, checkpoint: Checkpoint, kept: Checkpoints, lines: Sequence[Record]) -> None:
        """Go on from a checkpoint, which is one of those ``kept``, after these rounds."""
        arrays = self.trainer.learner.shared_weights(checkpoint)
        saved = restored(checkpoint.round, arrays, checkpoint.memory)
        self.state = saved.copy(topology=self.state.topology)
        if self.early_stop and (best := best_round(lines)):
            stop, then = self.early_stop, kept.load(best)
            stop.arrays = self.trainer.learner.shared_weights(then)
            stop.method = restored(best, stop.arrays, then.memory).method
            stop.observe(lines, stop.arrays, stop.method)
        if self.needs_clients:
            self.driver.restore(self.state)


def _send_what_clients_cannot_build(experiment: Experiment) -> None:
    """Have frozen tensors travel where ``init`` has others than a deployed client would build."""
    if not (frozen := frozen_names(model := experiment.new_model())):
        return
    with contextlib.suppress(InputError):  # then the clients' source is not to be had either
        ours, theirs = model.state_dict(), experiment.new_model(fresh=True).state_dict()
        if all(ours[name].equal(theirs[name]) for name in frozen):
            return
    experiment.settings = experiment.settings.changed({"send-frozen": "yes"})

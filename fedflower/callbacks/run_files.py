"""The callback that writes the run folder: its setup and summary, metrics and checkpoints."""

from collections.abc import Callable, Sequence

from flwr.app import ConfigRecord

from fedflower.core import files
from fedflower.core.files import Record
from fedflower.core.version import READER
from fedflower.experiment.sides import record_sides
from fedflower.runs.checkpoints import Arrays, Checkpoint
from fedflower.runs.contents import INIT, MODEL, REPORT
from fedflower.runs.folder import RunFolder
from fedflower.runs.frozen import write_frozen
from fedflower.runs.novelty_file import NOVELTY, novelty_file
from fedflower.runs.result import Run
from fedflower.server.callback import Callback
from fedflower.server.early_stop import best_round
from fedflower.server.saved_state import flattened
from fedflower.server.setup import Server
from fedflower.strategies import tier


class RunFiles(Callback):
    """Writes a checkpoint and ``model.safetensors`` after pretraining and after each round.

    With early stopping, the second is the best model. A frozen part is written once, and is in no
    checkpoint; ``model.safetensors``, which repeats it, then waits until the run ends.
    """

    def __init__(self, server: Server, warn: Callable[[str], None]) -> None:
        self._server, self._warn, self._whole = server, warn, server.trainer.learner.whole
        self._unwritten: Arrays = {}  # the shared weights that model.safetensors is waiting with
        self._novelty: Arrays = {}  # and their novelty score

    def on_run_start(self, run: Run) -> None:
        server, experiment, folder = self._server, self._server.experiment, RunFolder(run.path)
        self._folder = folder
        if experiment.deployment:  # first, so that no resume takes it for a simulation
            experiment.deployment.save(run.path)
        folder.write_setup(experiment.settings, experiment.partition.to_npz(experiment.dataset))
        if experiment.dataset.reader == READER:  # a released run knows nothing of its ancestors
            split = experiment.settings, experiment.dataset, experiment.partition.validation
            record_sides(run.path, *split, deployed=experiment.deployment is not None)
        if experiment.start and not (run.path / INIT).exists():
            first = self._whole(server.trainer.weights())
            experiment.start.save(first, experiment.settings, run.summary, run.path)
        learner = server.trainer.learner
        if learner.frozen:
            share = not server.writes_model
            write_frozen(run.path, learner.digest, learner.frozen_weights, share=share)
        folder.write_summary(run.summary)
        folder.write_metrics(run.metrics)  # a resume forgets the rounds after its checkpoint
        if server.state.arrays:  # a resume, which may have gone back a round
            self._keep(server.result)
        elif warning := experiment.save_graph(run.path):
            self._warn(warning)

    def on_round_start(self, state: tier.RoundState, config: ConfigRecord) -> None:
        if state.round == 0:
            self._save(state, [])

    def on_privacy_spent(self, run: Run) -> None:
        """Leave no file that states a lower epsilon, however the process ends."""
        self._folder.write_summary(run.summary)
        (run.path / REPORT).unlink(missing_ok=True)

    def on_round_end(self, run: Run, metrics: Record) -> None:
        self._folder.append_metrics(metrics)
        if not metrics["lost"]:  # without a checkpoint, a resume tries the round again
            self._save(self._server.state, run.metrics)

    def on_run_end(self, run: Run) -> None:
        if not (folder := RunFolder(run.path)).has_begun():
            return
        if self._unwritten and self._server.writes_model:
            if run.summary["status"] != "completed":  # first, as the disk may be full
                folder.write_summary(run.summary)
            if content := novelty_file(self._novelty, self._unwritten):
                files.replace(run.path / NOVELTY, content)
            folder.write_model(self._whole(self._unwritten))
        folder.write_summary(run.summary)

    def _save(self, state: tier.RoundState, lines: Sequence[Record]) -> None:
        settings, data = self._server.settings, self._server.experiment.dataset.fingerprint
        keep, early_stop = settings.keep_checkpoints, self._server.early_stop
        checkpoint = Checkpoint(
            *(state.round, state.arrays, flattened(state), data, settings.as_config()),
            frozen=self._server.trainer.learner.digest,
            best=(best_round(lines) or 0) if early_stop else 0,
        )
        # A resume from any kept checkpoint needs the round that was the best at that time.
        backs = range(min(keep, len(lines) + 1) if early_stop else 0)
        spared = [best_round(lines[: len(lines) - back]) for back in backs]
        self._folder.checkpoints.save(checkpoint, keep=keep, spared=spared)
        if self._server.result is state.arrays:
            self._keep(state.arrays)

    def _keep(self, weights: Arrays) -> None:
        if self._server.trainer.learner.frozen:
            (self._folder.path / MODEL).unlink(missing_ok=True)  # it would soon be out of date
            self._unwritten, self._novelty = weights, self._server.novelty
        else:
            self._folder.write_model(weights)

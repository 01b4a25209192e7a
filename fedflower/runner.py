"""The loop over cloud rounds: the strategy's round, server training, a score, a checkpoint."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from flwr.serverapp import Grid

from fedflower import records
from fedflower.display import Display
from fedflower.errors import InputError, RunError
from fedflower.experiment import Experiment
from fedflower.federation import Federation
from fedflower.runs.checkpoints import Checkpoint
from fedflower.runs.folder import RunFolder
from fedflower.runs.result import Run
from fedflower.server import Server
from fedflower.settings import Settings
from fedflower.strategies import RoundError, base, rounds

Engine = AbstractContextManager[Grid]


class Runner:
    """One run. Building it checks every setting and writes nothing."""

    def __init__(self, settings: Settings, display: Display) -> None:
        self.settings, self._display = settings, display
        self.experiment = Experiment(settings)
        self.needs_clients = self.experiment.method.clients_train
        self._server = Server(self.experiment)
        self._federation = Federation(self.experiment, self._server.buffers)
        self._fingerprint = self.experiment.dataset.fingerprint()

    def start(self, engine: Engine) -> Run:
        """Train from the beginning, in a new run folder. ``engine`` is entered only if needed."""
        with RunFolder.create(self.settings) as folder:
            return self._run(folder, engine, None)

    def resume(self, engine: Engine, path: Path) -> Run:
        """Go on from the folder's latest sound checkpoint."""
        with RunFolder.open(path) as folder:
            checkpoint = folder.checkpoints.latest(self._display.warn)
            if checkpoint:
                self._require_same_run(folder, checkpoint)
            return self._run(folder, engine, checkpoint)

    def _require_same_run(self, folder: RunFolder, checkpoint: Checkpoint) -> None:
        if checkpoint.data != self._fingerprint:
            raise InputError(
                f"dataset = {self.settings.dataset!r} is not the data that {folder.path} was "
                "trained on. Restore it, or start a new run."
            )
        if not folder.has_partition(self.experiment.holdings.arrays()):
            raise InputError(
                f"{folder.path}: config.toml no longer gives the partition in partition.npz. "
                "Undo the change to it, or start a new run."
            )
        if checkpoint.round > self.settings.rounds:
            raise InputError(
                f"rounds = {self.settings.rounds}: the run is already at round "
                f"{checkpoint.round}; use that or more."
            )

    def _run(self, folder: RunFolder, engine: Engine, checkpoint: Checkpoint | None) -> Run:
        done = checkpoint.round if checkpoint else 0
        with self._recording_failure(folder):
            folder.begin(self.settings, self.experiment.holdings.arrays(), done)
            folder.write_summary(records.summary(self.experiment, folder.metrics(), "running"))
            self._display.begin(self.experiment, self._server.parameters, folder.path, done)
            for warning in self._federation.warnings if self.needs_clients else ():
                self._display.warn(warning)
            with self._display.progress(done, self.settings.rounds):
                if checkpoint:
                    state = rounds.RoundState(done, checkpoint.model, checkpoint.memory)
                else:
                    state = rounds.RoundState(0, self._server.first_model())
                    self._save(folder, state)
                busy = self.needs_clients and done < self.settings.rounds
                with engine if busy else contextlib.nullcontext() as grid:
                    state = self._rounds(folder, grid, state)
            folder.write_model(state.arrays)
            score = self._server.score(state.arrays)
            folder.write_summary(
                records.summary(self.experiment, folder.metrics(), "completed", score=score)
            )
        run = Run.load(folder.path)
        self._display.end(run)
        return run

    def _rounds(
        self, folder: RunFolder, grid: Grid | None, state: rounds.RoundState
    ) -> rounds.RoundState:
        settings = self.settings
        strategy = self._federation.strategy(sorted(grid.get_node_ids())) if grid else None
        while state.round < settings.rounds:
            began = time.monotonic()
            trained, scored, own = rounds.RoundReport(), rounds.RoundReport(), None
            if strategy and grid:
                state, trained = strategy.train_round(grid, state, None, settings.deadline)
            else:
                state = dataclasses.replace(state, round=state.round + 1)
            if not trained.lost:
                arrays, own = self._server.train(state.arrays, state.round)
                state = dataclasses.replace(state, arrays=arrays)
            if strategy and grid and settings.fraction_evaluate:
                scored = strategy.evaluate_round(grid, state, None, settings.deadline)
            score = self._server.score(state.arrays)
            line = records.line(state.round, score, trained, scored, own, time.monotonic() - began)
            folder.append_metrics(line)
            # A lost round leaves no checkpoint, so a resume tries it again.
            if not trained.lost:
                self._save(folder, state)
            self._display.round(state.round, score.accuracy, trained.warnings() + scored.warnings())
            base.stop_if_lost(state, trained, min(rounds.MAX_LOST_ROUNDS, settings.rounds))
        return state

    def _save(self, folder: RunFolder, state: rounds.RoundState) -> None:
        checkpoint = Checkpoint(state.round, state.arrays, state.memory, self._fingerprint)
        folder.checkpoints.save(checkpoint, keep=self.settings.keep_checkpoints)
        folder.write_model(state.arrays)

    @contextlib.contextmanager
    def _recording_failure(self, folder: RunFolder) -> Iterator[None]:
        """Leave the cause of an early end in the summary, and say how to go on."""
        try:
            yield
        except BaseException as error:
            status = "failed" if isinstance(error, Exception) else "interrupted"
            with contextlib.suppress(OSError):  # a full disk must not hide the first error
                lines, cause = folder.metrics(), str(error) or None
                folder.write_summary(records.summary(self.experiment, lines, status, error=cause))
            self._display.stopped(status, folder.path)
            if isinstance(error, RoundError | OSError):
                raise RunError(str(error)) from error
            raise

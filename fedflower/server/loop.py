"""The loop over cloud rounds: the strategy's round, server training, a score, a checkpoint."""

import contextlib
import errno
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fedflower.callbacks.console import Display
from fedflower.callbacks.diagnostics import Diagnostics, chosen_diagnostics
from fedflower.config.settings import Settings
from fedflower.core.plugins import place_of
from fedflower.deployment.cloud_data import allocate_at_cloud
from fedflower.engines.launch import launch
from fedflower.errors import FedflowerError, RunError, wrong
from fedflower.experiment.allocation import allocate
from fedflower.experiment.components import Experiment
from fedflower.experiment.preview import preview_of
from fedflower.runs.checkpoints import Checkpoint
from fedflower.runs.deployment import Deployment
from fedflower.runs.folder import RunFolder
from fedflower.runs.result import BASELINE, CONFIG, Run
from fedflower.server import records
from fedflower.server.drivers import choose
from fedflower.server.resume import require_same_run
from fedflower.server.trainer import Server
from fedflower.strategies import RoundError, enrolment, rounds

Engine = AbstractContextManager[Grid]
RETURN_SECONDS = 30.0


class Runner:
    """One run. Building it checks every setting and writes nothing."""

    def __init__(self, settings: Settings, display: Display, *, deployed: bool = False) -> None:
        chosen_diagnostics(settings)
        self._kind, self._plugin, settings = choose(settings)
        self.experiment = Experiment(settings, allocate_at_cloud if deployed else allocate)
        self.settings, self._display = self.experiment.settings, display
        self.server = Server(self.experiment)
        self._federation = self._kind(self.experiment, self.server, self._plugin)
        self._deployed = deployed
        if self.settings.baseline == "yes":
            if not self.experiment.method.uses_unlabelled:
                raise wrong("baseline", "yes", f"{settings.method} uses no unlabelled images.")
            if deployed and self.settings.labels_at == "clients":
                raise wrong("baseline", "yes", "the cloud would need the clients' labels for it.")

    def why_no_real_edges(self) -> str | None:
        """Return why edges that are processes of their own cannot serve this run, if so."""
        if self._plugin or self._federation.topology != "hierarchical":
            return "with the cloud's strategy, clients dial the cloud itself"
        if set(chosen_diagnostics(self.settings)) != {"none"}:
            return "the cloud's diagnostics need clients' updates, which an edge keeps to itself"
        return None

    def enrol(self, deployment: Deployment, nodes: Sequence[int]) -> None:
        """Work with the clients of a deployment, in order, in place of simulated ones."""
        self.experiment.enrol(deployment, edges_matter=self._federation.topology == "hierarchical")
        self._federation = self._kind(self.experiment, self.server, self._plugin)
        self._federation.connect(nodes)

    def start(self, engine: Engine) -> Run:
        """Train from the beginning, in a new run folder. ``engine`` is entered only if needed."""
        with RunFolder.create(self.settings) as folder:
            return self._run(folder, engine, None)

    def resume(self, engine: Engine, path: Path) -> Run:
        """Go on from the folder's latest sound checkpoint."""
        with RunFolder.open(path) as folder:
            checkpoint = folder.checkpoints.latest(
                self._display.warn, expected=bool(folder.metrics())
            )
            if checkpoint:
                require_same_run(self.experiment, folder, checkpoint, self._display.warn)
            return self._run(folder, engine, checkpoint)

    def _run(self, folder: RunFolder, engine: Engine, checkpoint: Checkpoint | None) -> Run:
        done = checkpoint.round if checkpoint else 0
        with self._recording_failure(folder):
            if self.experiment.deployment:  # first, so that no resume takes it for a simulation
                self.experiment.deployment.save(folder.path)
            folder.begin(
                self.settings, self.experiment.holdings.to_npz(self.experiment.dataset), done
            )
            self._summarise(folder, "running")
            preview_of(self.experiment).save(folder.path)
            federation, parameters = self._federation, self.server.parameters
            self._display.begin(self.experiment, federation, parameters, folder.path, done)
            needs_clients = self.experiment.clients_train
            busy = needs_clients and done < self.settings.rounds
            of_rules = federation.warnings if needs_clients else ()
            lost = federation.plugin_state.restore(checkpoint.memory) if checkpoint and busy else ()
            for warning in (*self.experiment.dataset.notes, *of_rules, *lost):
                self._display.warn(warning)
            with (
                self._display.progress(done, self.settings.rounds),
                engine if busy else contextlib.nullcontext() as grid,  # starts during pretraining
            ):
                state = self._rounds(folder, grid, self._first_state(folder, checkpoint))
            folder.write_model(state.arrays)
            score, baseline = self.server.score(state.arrays), self._baseline(folder)
            self._summarise(folder, "completed", score=score, baseline=baseline)
            self._report(folder)
        run = Run.load(folder.path)
        self._display.end(run)
        return run

    def _first_state(self, folder: RunFolder, checkpoint: Checkpoint | None) -> rounds.RoundState:
        if checkpoint:
            return rounds.RoundState(checkpoint.round, checkpoint.model, checkpoint.memory)
        state = rounds.RoundState(0, self.server.first_model())
        self._save(folder, state)
        return state

    def _rounds(
        self, folder: RunFolder, grid: Grid | None, state: rounds.RoundState
    ) -> rounds.RoundState:
        settings, federation = self.settings, self._federation
        if grid and not self.experiment.deployment:
            federation.connect(sorted(grid.get_node_ids()))
        while state.round < settings.rounds:
            began = time.monotonic()
            watch = Diagnostics(settings, state.round + 1, self.server, folder)
            state, report = federation.play(grid, state, watch)
            scored = rounds.RoundReport()
            if grid and federation.strategy.fraction_evaluate:
                scored = federation.strategy.evaluate_round(grid, state, None, settings.deadline)
            score = self.server.score(state.arrays)
            report.notes += records.collapse_notes(score, self.experiment) if score else []
            line = records.line(settings, federation.topology, state.round, score, report, scored)
            line |= {"server": federation.server_metrics, "diagnostics": watch.record()}
            folder.append_metrics(line | {"seconds": round(time.monotonic() - began, 3)})
            # A lost round leaves no checkpoint, so a resume tries it again.
            if not report.lost:
                self._save(folder, state)
            warnings = report.warnings() + scored.warnings()
            self._display.round(state.round, line["accuracy"], warnings)
            rounds.stop_if_lost(state, report, min(rounds.MAX_LOST_ROUNDS, settings.rounds))
            if grid and report.lost and self.experiment.deployment:
                _wait_for_a_return(grid, min(settings.deadline, RETURN_SECONDS))
        return state

    def _baseline(self, folder: RunFolder) -> float | None:
        """Return what the labels alone reach, from a run of its own inside this one's folder."""
        if self.settings.baseline == "no":
            return None
        self._display.say("Training on the labels alone, to compare")
        path = folder.path / BASELINE
        changes = {"method": "labels-only", "baseline": "no", "report": "no", "diagnostics": "none"}
        where = {"engine": "in-process", "ray_address": None, "out": str(path)}
        settings = self.settings.model_copy(update=changes | where)
        try:
            runner = Runner(settings, Display(engine="", silent=True), deployed=self._deployed)
            engine = launch(runner.settings, runner.experiment.device, verbose=False)
            run = runner.resume(engine, path) if (path / CONFIG).exists() else runner.start(engine)
        except FedflowerError as error:  # this run's own result stands without it
            self._display.warn(f"no baseline, as the run on the labels alone failed: {error}")
            return None
        if notes := [note for line in run.metrics for note in line["notes"]]:
            if runner.experiment.clients_train and not any(x["aggregations"] for x in run.metrics):
                self._display.warn(f"no baseline, as the labels alone trained nothing: {notes[0]}")
                return None
            self._display.warn(f"on the labels alone, {notes[-1]}")
        return run.accuracy

    def _report(self, folder: RunFolder) -> None:
        try:
            if self.settings.report == "yes":
                folder.write_report()
        except Exception as error:  # the run's result stands without its picture
            self._display.warn(f"no report was written ({error}); fedflower report tries again")

    def _summarise(self, folder: RunFolder, status: str, **outcome: Any) -> None:
        about = self.experiment, self._federation, folder.metrics()
        folder.write_summary(records.summary(*about, status, **outcome))

    def _save(self, folder: RunFolder, state: rounds.RoundState) -> None:
        trained_on = self.experiment.dataset.fingerprint, self.settings.as_config()
        checkpoint = Checkpoint(state.round, state.arrays, state.memory, *trained_on)
        folder.checkpoints.save(checkpoint, keep=self.settings.keep_checkpoints)
        folder.write_model(state.arrays)

    @contextlib.contextmanager
    def _recording_failure(self, folder: RunFolder) -> Iterator[None]:
        """Leave the cause of an early end in the summary, and say how to go on."""
        try:
            yield
        except BaseException as error:
            status = "failed" if isinstance(error, Exception) else "interrupted"
            reworded = isinstance(error, RoundError | OSError)
            why = str(error) + (place_of(error.__cause__) if reworded and error.__cause__ else "")
            with contextlib.suppress(OSError):  # a full disk must not hide the first error
                if folder.has_begun():
                    self._display.stopped(status, folder.path)
                    self._summarise(folder, status, error=why or None)
                    if status == "failed":
                        self._report(folder)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                advice = "Free some space; what was saved before is whole."
                raise RunError(
                    f"cannot write {error.filename}: {error.strerror}. {advice}"
                ) from error
            if reworded:
                raise RunError(why) from error
            raise


def _wait_for_a_return(grid: Grid, seconds: float) -> None:
    """Give lost nodes time to come back: without any, three rounds would be lost in an instant."""
    before = set(grid.get_node_ids())
    enrolment.wait_for_nodes(grid, lambda nodes: bool(nodes - before), seconds)

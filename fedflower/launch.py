"""Putting a run together: its server, its callbacks, its engine and its folder."""

from pathlib import Path

from fedflower import client_app
from fedflower.callbacks.backdoor import backdoor_callbacks
from fedflower.callbacks.console import Console
from fedflower.callbacks.diagnostics import Diagnostics, chosen_diagnostics
from fedflower.callbacks.plugins import chosen_callbacks
from fedflower.callbacks.report import Report
from fedflower.callbacks.run_files import RunFiles
from fedflower.callbacks.sites import SiteRecords
from fedflower.callbacks.status import StatusFile
from fedflower.callbacks.suggestions import Suggestions, owes_batch
from fedflower.callbacks.terminal import Terminal
from fedflower.config.settings import Settings
from fedflower.core.files import Record
from fedflower.deployment.cloud import Cloud
from fedflower.deployment.cloud_data import allocate_at_cloud
from fedflower.engines.launch import launch
from fedflower.errors import FedflowerError
from fedflower.experiment.allocation import allocate
from fedflower.experiment.baseline import baseline_settings
from fedflower.experiment.features_first import FeaturesFirst
from fedflower.runs.contents import BASELINE, CONFIG
from fedflower.runs.folder import RunFolder
from fedflower.runs.result import Run
from fedflower.runs.sites import Sites
from fedflower.server.callback import Callback, CallbackList
from fedflower.server.loop import Engine, NoRounds, RoundLoop
from fedflower.server.resume import require_same_run, warn_of_gaps
from fedflower.server.setup import Server


class Launcher:
    """One run, on the engine that ``where`` names. Building it checks, and writes nothing.

    With ``resumed``, it goes on from the latest valid checkpoint in that folder.
    """

    def __init__(
        self, settings: Settings, terminal: Terminal, where: str, resumed: Path | None = None
    ) -> None:
        self._resumed = resumed
        chosen_diagnostics(settings)  # both are checked before the data is loaded
        plugins = chosen_callbacks(settings.callbacks)
        self._terminal, self._where = terminal, where
        self._deployed = deployed = where == "deployed"
        self.server = server = Server(
            settings,
            allocate_at_cloud if deployed else allocate,
            deployed=deployed,
            saved_model=resumed,
        )
        self.status_file = StatusFile(server)
        suggestions = [Suggestions(server, terminal)] if settings.suggest else []
        self._callbacks: list[Callback] = [*suggestions]
        if server.experiment.only_proposes:
            return
        # A round's line is complete before it is written, and written before its checkpoint.
        files = (
            Diagnostics(server),
            *backdoor_callbacks(server),
            RunFiles(server, terminal.warn),
            SiteRecords(server, terminal.warn),
            Report(server.experiment, terminal.warn),
        )
        self._callbacks = [*files, Console(server, terminal, where), *suggestions, *plugins]

    def engine(self, *, verbose: bool = False) -> Engine:
        """Return the simulation that the settings name, with fedflower's ClientApp."""
        saved = {client_app.SAVED_MODEL: str(self._resumed)} if self._resumed else None
        work = FeaturesFirst(self.server.experiment, self.server.trainer.learner)
        engine = launch(
            work.engine_settings(),
            client_app.app,
            self.server.experiment.device,
            prepare=client_app.prepare,
            in_stages=client_app.answer_in_stages,
            warn=self._terminal.warn,
            verbose=verbose,
            more_config=saved,
        )
        return work.while_starting(engine)

    def run(self, engine: Engine, *first: Callback) -> Run:
        """Train, and return the result. A deployment has a callback to go ``first``."""
        server, warn, resume = self.server, self._terminal.warn, self._resumed
        with RunFolder.open(resume) if resume else RunFolder.create(server.settings) as folder:
            callback = CallbackList([self.status_file, *first, *self._callbacks])
            if server.experiment.only_proposes:
                (proposing := NoRounds(server, callback, folder.path, [])).run(engine, lambda: None)
                return proposing.as_run("completed")
            lines = folder.metrics()
            checkpoint = folder.checkpoints.latest(warn, expected=bool(lines))
            if budget := server.driver.privacy:
                rounds = [checkpoint.round if checkpoint else 0, *(x["round"] for x in lines)]
                budget.open(folder.path, trained=max(rounds))
            lines = [line for line in lines if checkpoint and line["round"] <= checkpoint.round]
            if checkpoint:
                require_same_run(server.experiment, folder, checkpoint, warn)
                warn_of_gaps(folder, lines, checkpoint.round, warn)
                server.restore(checkpoint, folder.checkpoints, lines)
                if self._deployed and not Sites.load(folder.path, checkpoint.round):
                    status = Run.load(folder.path).summary.get("status", "completed")
                    server.owes_closing = status != "completed"
            server.owes_closing |= owes_batch(server.settings, folder, deployed=self._deployed)
            loop = RoundLoop(server, callback, folder.path, lines)
            loop.run(engine, lambda: self._baseline(folder.path / BASELINE))
            return Run.load(folder.path)

    def _baseline(self, path: Path) -> Record | None:
        """Return the baseline's method and accuracy, from a run inside this one's folder."""
        if self.server.settings.baseline == "no":
            return None
        self._terminal.say("Training on the labels alone, to compare")
        try:
            settings = baseline_settings(self.server.experiment, path, deployed=self._deployed)
            resumed = path if (path / CONFIG).exists() else None
            alone = Launcher(settings, Terminal(silent=True), self._where, resumed)
            run = alone.run(alone.engine())
        except FedflowerError as error:  # this run's own result stands without it
            self._terminal.warn(f"no baseline, as the run on the labels alone failed: {error}")
            return None
        notes = [note for line in run.metrics for note in line["notes"]]
        has_aggregated = any(line["aggregations"] for line in run.metrics)
        if notes and alone.server.experiment.clients_train and not has_aggregated:
            self._terminal.warn(f"no baseline, as the labels alone trained nothing: {notes[0]}")
            return None
        if notes:
            self._terminal.warn(f"on the labels alone, {notes[-1]}")
        return {"method": settings.method, "accuracy": run.accuracy}


def cloud(settings: Settings, resumed: Path | None, terminal: Terminal) -> Cloud:
    """Return the cloud of a new deployed run, or of the rest of the run in ``resumed``."""
    launcher = Launcher(settings, terminal, "deployed", resumed)
    return Cloud(launcher.server, launcher.run, launcher.status_file.status, resumed)

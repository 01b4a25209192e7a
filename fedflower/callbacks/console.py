"""The callback that shows a run in the terminal: its topology, its progress and its result."""

import shlex
import time
from datetime import timedelta

from fedflower.callbacks import description, guarantees
from fedflower.callbacks.terminal import Terminal
from fedflower.core.class_metrics import shown_accuracy, shown_gain, shown_means
from fedflower.core.files import Record
from fedflower.core.specs import name_of
from fedflower.errors import plain
from fedflower.runs.contents import REPORT
from fedflower.runs.figures import shown_suspects
from fedflower.runs.folder import RunFolder
from fedflower.runs.result import Run
from fedflower.runs.site_table import SiteTable
from fedflower.server.callback import Callback
from fedflower.server.setup import Server

MAX_WARNINGS_SHOWN, SITES_SHOWN = 6, 20
LINES_IN_A_LOG = 20
SPLITS = {"test": "Test", "validation": "Validation", "clients": "Clients'"}


class Console(Callback):
    """Outside a terminal, the progress bar becomes lines."""

    def __init__(self, server: Server, terminal: Terminal, engine: str) -> None:
        self._server, self._terminal, self._engine = server, terminal, engine
        self._out, self._bar, self._rounds = terminal.out, terminal.bar, server.settings.rounds
        self._times: list[float] = []
        self._suspects: set[str] = set()  # each is named once as it happens, and again at the end

    def on_run_start(self, run: Run) -> None:
        server, done = self._server, self._server.state.round
        experiment, driver, learner = server.experiment, server.driver, server.trainer.learner
        self._out.print(description.headline(server, self._engine), style="bold")
        for line in description.inputs(server):
            self._out.print(plain(line))
        self._out.print(description.topology(experiment, driver.kind), soft_wrap=False)
        for line in description.defences(server):
            self._out.print(line)
        resumed = f" (resumed after round {done})" if done else ""
        self._out.print(f"Run folder: {run.path}{resumed}")
        if learner.training.model is not learner.model and not done:
            self._out.print("Round 1 is the slow one: the frozen backbone sees each new image once")
        of_rules = [*driver.warnings, *driver.bound.warnings] if experiment.clients_train else []
        for warning in (*experiment.dataset.notes, *of_rules, *server.warnings):
            self._terminal.warn(warning)
        self._task = self._bar.add_task("starting", total=self._rounds, completed=done, detail="")
        if not self._bar.disable and done < self._rounds:
            self._bar.start()

    def on_round_end(self, run: Run, metrics: Record) -> None:
        server_round, warnings = metrics["round"], self._server.warnings
        new = {
            x["party"]: x["reason"] for x in metrics["suspects"] if x["party"] not in self._suspects
        }
        warnings = [*(f"{name} is a suspect: {why}" for name, why in new.items()), *warnings]
        self._suspects |= new.keys()
        if (hidden := len(warnings) - MAX_WARNINGS_SHOWN) > 0:
            # The last ones say what became of the round, so the cut is in the middle.
            warnings = [*warnings[:3], f"{hidden} more in metrics.jsonl", *warnings[3 + hidden :]]
        for warning in warnings:
            self._terminal.warn(f"round {server_round}, {warning}")
        self._times.append(time.monotonic())
        label = f"round {server_round}/{self._rounds}"
        detail = f"accuracy {shown_accuracy(metrics['accuracy'], metrics['examples'])}"
        detail += guarantees.progress(metrics)
        if len(self._times) > 1:  # the first round includes start-up, and would mislead
            pace = (self._times[-1] - self._times[0]) / (len(self._times) - 1)
            detail += f", {_clock(pace * (self._rounds - server_round))} left"
        self._bar.update(self._task, completed=server_round, description=label, detail=detail)
        every = 1 if self._terminal.is_log else max(1, self._rounds // LINES_IN_A_LOG)
        if self._bar.disable and (server_round % every == 0 or server_round in (1, self._rounds)):
            at = "" if self._terminal.is_log else time.strftime(", at %H:%M:%S")
            self._terminal.say(f"{label}: {detail}{at}")
        if self._server.is_finished:
            self._stop_bar()

    def on_run_end(self, run: Run) -> None:
        self._stop_bar()
        if (status := run.summary["status"]) == "completed":
            self._show_result(run)
        elif RunFolder(run.path).has_begun():
            command = f"fedflower resume {shlex.quote(str(run.path))}"
            self._terminal.err.print(f"Run {status}. To go on from its last checkpoint: {command}")

    def _stop_bar(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def _show_result(self, run: Run) -> None:
        summary, took = run.summary, _clock(time.monotonic() - self._terminal.began)
        if not self._out.quiet and (sites := SiteTable.of(run)):
            sites.show(SITES_SHOWN)
        for line in shown_suspects(summary["suspects"], SITES_SHOWN):
            self._out.print(line, style="yellow")
        if best := summary["best_round"]:
            ended = f"Stopped early after round {summary['round']}. "
            kept = f"The model of round {best} is kept, the best on validation"
            self._out.print(ended + kept if summary["stopped_early"] else kept)
        accuracy = shown_accuracy(run.accuracy, summary["examples"])
        result = f"{SPLITS[summary['split']]} accuracy {accuracy}"
        if run.accuracy is None:
            result = "No accuracy, for lack of test images,"
        rounds = description.counted(best or summary["round"], "round")
        self._out.print(f"{result} after {rounds}, in {took}", style="bold green")
        if summary["macro_f1"] is not None:
            self._out.print(shown_means(summary))
        if test := summary["test"]:
            accuracy = shown_accuracy(test["accuracy"], test["examples"])
            self._out.print(f"Test accuracy {accuracy}. {shown_means(test)}", style="bold")
        if kept_classes := (summary["init"] or {}).get("kept_classes"):
            self._out.print(
                f"Kept classes can fade, and the data has no label to test them: "
                f"{plain(description.names(kept_classes))}. Evaluate on earlier data to check"
            )
        if (alone := summary["baseline_accuracy"]) is not None and run.accuracy is not None:
            labels = "The labels alone"
            if self._server.experiment.deployment:
                labels = "The cloud's labels alone, without the clients' images and labels,"
            split = " on validation" if summary["split"] == "validation" else ""
            self._out.print(
                f"{labels} reach {shown_accuracy(alone, summary['examples'])}{split} by "
                f"{name_of(summary['baseline_method'])}. "
                f"This run: {shown_gain(run.accuracy, alone, summary['examples'])}"
            )
        for line in guarantees.closing_lines(self._server, run):
            self._out.print(line)
        if (run.path / REPORT).exists():
            self._out.print(f"Report: {run.path / REPORT}")


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))

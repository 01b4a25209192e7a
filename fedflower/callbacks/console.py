"""The callback that shows a run in the terminal: its topology, its progress and its result."""

import shlex
import time
from collections.abc import Iterable, Sequence
from datetime import timedelta

import numpy as np
from rich.text import Text
from rich.tree import Tree

from fedflower.callbacks import guarantees
from fedflower.callbacks.terminal import Terminal
from fedflower.core.class_metrics import shown_accuracy, shown_gain, shown_means
from fedflower.core.files import Record
from fedflower.data.dataset import UNLABELLED
from fedflower.errors import plain
from fedflower.experiment.components import Experiment
from fedflower.runs.deployment import ACCOMPLICES
from fedflower.runs.folder import RunFolder
from fedflower.runs.result import REPORT, Run
from fedflower.runs.suspects import suspects, trimmed_shares
from fedflower.server.callback import Callback
from fedflower.server.setup import Server

MAX_EDGES_SHOWN = 8
NAMES_SHOWN = 10
MAX_WARNINGS_SHOWN = 6
LINES_IN_A_LOG = 20
SPLITS = {"test": "Test", "validation": "Validation", "clients": "Clients'"}


class Console(Callback):
    """Outside a terminal, the progress bar becomes lines."""

    def __init__(self, server: Server, terminal: Terminal, engine: str) -> None:
        self._server, self._terminal, self._engine = server, terminal, engine
        self._out, self._bar, self._rounds = terminal.out, terminal.bar, server.settings.rounds
        self._times: list[float] = []

    def on_run_start(self, run: Run) -> None:
        experiment, driver, done = (
            self._server.experiment,
            self._server.driver,
            self._server.state.round,
        )
        settings, trainer = experiment.settings, self._server.trainer
        sent = f", of which {trainer.sent:,} travel" * (trainer.sent < trainer.parameters)
        where = self._engine if experiment.clients_train else "no clients"
        self._out.print(
            f"{settings.dataset}: {settings.method} with {settings.model} "
            f"({trainer.parameters:,} parameters{sent}) on {experiment.device.type}, {where}",
            style="bold",
        )
        if sent:
            self._out.print(f"Trained: {_listed(trainer.trained_layers)}")
        if settings.own_data:  # so that a misread layout shows at once
            data, held = experiment.dataset, len(experiment.partition.validation)
            self._out.print(
                f"{len(data.train) - held:,} training{f', {held:,} validation' * bool(held)} and "
                f"{len(data.test):,} test images of "
                f"{'x'.join(map(str, data.shape))} in {len(data.classes)} classes: "
                f"{_listed(data.classes)}"
            )
            if hidden := _unused_labels(experiment):
                self._out.print(
                    f"An experiment: num-labels and labels-at leave {_many(hidden, 'label')} unused"
                )
            if data.pixel_range:
                self._out.print(
                    "Pixels from {:g} to {:g} are black to white".format(*data.pixel_range)
                )
            if data.client_names:
                kind = "Clients" if settings.labels else "Client folders"
                self._out.print(f"{kind}: {_listed(data.client_names)}")
        for line in experiment.start.statement() if experiment.start else ():
            self._out.print(plain(line))
        self._out.print(topology(experiment, driver.kind), soft_wrap=False)
        if experiment.clients_train and driver.bound.statement and not settings.is_private:
            self._out.print(driver.bound.statement)
            if experiment.deployment and experiment.deployment.real_edges:
                self._out.print(ACCOMPLICES)
        for line in guarantees.opening_lines(self._server):
            self._out.print(line)
        if bad := driver.faults.attackers:
            self._out.print(f"{_many(len(bad), 'attacker')} ({settings.attack}): {_listed(bad)}")
        self._out.print(
            f"Run folder: {run.path}" + (f" (resumed after round {done})" if done else "")
        )
        if trainer.learner.training.model is not trainer.learner.model and not done:
            self._out.print("Round 1 is the slow one: the frozen backbone sees each new image once")
        of_rules = [*driver.warnings, *driver.bound.warnings] if experiment.clients_train else []
        for warning in (*experiment.dataset.notes, *of_rules, *self._server.warnings):
            self._terminal.warn(warning)
        self._task = self._bar.add_task("starting", total=self._rounds, completed=done, detail="")
        if not self._bar.disable and done < self._rounds:
            self._bar.start()

    def on_round_end(self, run: Run, metrics: Record) -> None:
        server_round, warnings = metrics["round"], self._server.warnings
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
        seconds = time.monotonic() - self._terminal.began
        if found := suspects(trimmed_shares(run.metrics)):
            each = [f"{name} {share:.0%}" for name, share in found.items()]
            self._out.print(f"Trimmed far more than the rest: {_listed(each)}")
        summary = run.summary
        if best := summary["best_round"]:
            ended = f"Stopped early after round {summary['round']}. " * summary["stopped_early"]
            self._out.print(f"{ended}The model of round {best} is kept, the best on validation")
        examples = summary["examples"]
        self._out.print(
            f"{SPLITS[summary['split']]} accuracy {shown_accuracy(run.accuracy, examples)} after "
            f"{_many(best or summary['round'], 'round')}, in {_clock(seconds)}",
            style="bold green",
        )
        if summary["macro_f1"] is not None:
            self._out.print(shown_means(summary))
        if test := summary["test"]:
            accuracy = shown_accuracy(test["accuracy"], test["examples"])
            self._out.print(f"Test accuracy {accuracy}. {shown_means(test)}", style="bold")
        if (alone := summary["baseline_accuracy"]) is not None and run.accuracy is not None:
            labels = "The labels alone"
            if self._server.experiment.deployment:
                labels = "The cloud's labels alone, without the clients' images and labels,"
            self._out.print(
                f"{labels} reach {shown_accuracy(alone, examples)} by "
                f"{summary['baseline_method']}. This run: {shown_gain(run.accuracy, alone)}"
            )
        for line in guarantees.closing_lines(self._server, run):
            self._out.print(line)
        if (run.path / REPORT).exists():
            self._out.print(f"Report: {run.path / REPORT}")


def topology(experiment: Experiment, kind: str) -> Tree:
    """Return the cloud and what lies below it as a tree."""
    settings, partition = experiment.settings, experiment.partition
    cloud = f"cloud: {len(partition.server):,} labelled images, {_many(settings.rounds, 'round')}"
    if not experiment.clients_train:
        return Tree(Text(cloud))
    tree = Tree(Text(f"{cloud}, {settings.strategy if kind == 'flat' else settings.cloud_rule}"))
    known = np.zeros(len(experiment.dataset.train), bool)
    known[partition.labelled] = True
    if experiment.method.supervised:
        known = experiment.dataset.train.labels != UNLABELLED

    present = (
        {each.id: each for each in experiment.deployment.present} if experiment.deployment else {}
    )
    edge_of = {k: each.edge for k, each in present.items()} or dict(
        enumerate(partition.edge.tolist())
    )

    def describe(clients: Iterable[int]) -> str:
        if experiment.deployment:  # only they know which of their images have labels
            sizes = [present[k].size or 0 for k in clients]
            return _many(len(sizes), "client") + f", {sum(sizes):,} images" * all(sizes) + rule
        held = [known[partition.clients[k]] for k in clients]
        labelled = sum(int(each.sum()) for each in held)
        kinds = {"labelled": labelled, "unlabelled": sum(map(len, held)) - labelled}
        images = " and ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
        return f"{_many(len(held), 'client')}, {images} images{rule}"

    rule = "" if kind == "flat" else f", {settings.edge_rule}"
    rule = ", clipped mean with noise" if settings.is_private else rule
    if kind == "flat":
        tree.add(Text(describe(edge_of)))
        return tree
    if kind == "grouped":
        everyone = describe(edge_of)
        groups, periods = _many(settings.edges, "group"), _many(settings.edge_rounds, "period")
        tree.add(Text(f"{groups}: {everyone}, {periods}"))
        return tree
    for edge in range(min(settings.edges, MAX_EDGES_SHOWN)):
        own = describe([k for k in edge_of if edge_of[k] == edge])
        tree.add(Text(f"edge-{edge}: {own}, {_many(settings.edge_rounds, 'edge round')}"))
    if settings.edges > MAX_EDGES_SHOWN:
        tree.add(Text(f"and {settings.edges - MAX_EDGES_SHOWN:,} more edges"))
    return tree


def _unused_labels(experiment: Experiment) -> int:
    partition, is_unused = experiment.partition, experiment.dataset.train.labels != UNLABELLED
    if experiment.deployment:  # the cloud's copy of a client's folder is no label of its own
        return 0
    at_clients = partition.clients if experiment.method.supervised else [partition.labelled]
    is_unused[np.concatenate([partition.server, partition.validation, *at_clients])] = False
    return int(is_unused.sum())


def _many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _listed(names: Sequence[str]) -> str:
    shown = (f'"{name}"' if "," in name else name for name in names[:NAMES_SHOWN])
    return plain(", ".join(shown) + ", ..." * (len(names) > NAMES_SHOWN))


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))

"""What a run shows in the terminal. Text from users and clients is never read as markup."""

import contextlib
import shlex
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text
from rich.tree import Tree

from fedflower.data.dataset import UNLABELLED
from fedflower.errors import plain
from fedflower.experiment.components import Experiment
from fedflower.runs.result import REPORT, Run
from fedflower.runs.suspects import suspects, trimmed_shares
from fedflower.server.driver import Federation

MAX_EDGES_SHOWN = 8
NAMES_SHOWN = 10
MAX_WARNINGS_SHOWN = 6
LINES_IN_A_LOG = 20
SPLITS = {"test": "Test", "validation": "Validation", "clients": "Clients'"}


class Display:
    """A topology, a progress bar and a result. Outside a terminal, the bar becomes lines."""

    def __init__(self, *, engine: str, quiet: bool = False, silent: bool = False) -> None:
        self._engine, quiet = engine, quiet or silent
        self._out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=quiet)
        self._err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)
        self._err.quiet = silent
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=24),
            TextColumn("{task.fields[detail]}"),
            console=self._out,
            disable=quiet or not (self._out.is_terminal or self._out.is_jupyter),
        )
        self._times: list[float] = []
        self._began = time.monotonic()
        self._rounds = 0

    def begin(
        self,
        experiment: Experiment,
        federation: Federation,
        parameters: int,
        folder: Path,
        done: int,
    ) -> None:
        """Show what is about to be trained, and by whom."""
        settings = experiment.settings
        where = self._engine if experiment.clients_train else "no clients"
        self._out.print(
            f"{settings.dataset}: {settings.method} with {settings.model} "
            f"({parameters:,} parameters) on {experiment.device.type}, {where}",
            style="bold",
        )
        if settings.own_data:  # so that a misread layout shows at once
            data = experiment.dataset
            self._out.print(
                f"{len(data.train):,} training and {len(data.test):,} test images of "
                f"{'x'.join(map(str, data.shape))} in {len(data.classes)} classes: "
                f"{_listed(data.classes)}"
            )
            if data.client_names:
                self._out.print(f"Client folders: {_listed(data.client_names)}")
        self._out.print(topology(experiment, federation.topology), soft_wrap=False)
        if experiment.clients_train and federation.bound.statement:
            self._out.print(federation.bound.statement)
        if bad := federation.adversary.parties:
            self._out.print(f"{_many(len(bad), 'attacker')} ({settings.attack}): {_listed(bad)}")
        self._out.print(
            f"Run folder: {folder}" + (f" (resumed after round {done})" if done else "")
        )

    @contextlib.contextmanager
    def progress(self, done: int, rounds: int) -> Iterator[None]:
        """Show a progress bar within the block."""
        self._rounds = rounds
        self._task = self._bar.add_task("starting", total=rounds, completed=done, detail="")
        with contextlib.nullcontext() if self._bar.disable else self._bar:
            yield

    def round(self, number: int, accuracy: float | None, warnings: list[str]) -> None:
        """Show that a cloud round has ended."""
        if (hidden := len(warnings) - MAX_WARNINGS_SHOWN) > 0:
            # The last ones say what became of the round, so the cut is in the middle.
            warnings = [*warnings[:3], f"{hidden} more in metrics.jsonl", *warnings[3 + hidden :]]
        for warning in warnings:
            self.warn(f"round {number}, {warning}")
        self._times.append(time.monotonic())
        label, detail = f"round {number}/{self._rounds}", f"accuracy {_percent(accuracy, 1)}"
        if len(self._times) > 1:  # the first round includes start-up, and would mislead
            pace = (self._times[-1] - self._times[0]) / (len(self._times) - 1)
            detail += f", {_clock(pace * (self._rounds - number))} left"
        self._bar.update(self._task, completed=number, description=label, detail=detail)
        every = max(1, self._rounds // LINES_IN_A_LOG)
        if self._bar.disable and (number % every == 0 or number in (1, self._rounds)):
            self._out.print(f"{label}: {detail}")

    def end(self, run: Run) -> None:
        """Show the result."""
        if found := suspects(trimmed_shares(run.metrics)):
            each = [f"{party} {share:.0%}" for party, share in found.items()]
            self._out.print(f"Trimmed far more than the rest: {_listed(each)}")
        self._out.print(
            f"{SPLITS[run.summary['split']]} accuracy {_percent(run.accuracy, 2)} after "
            f"{_many(run.summary['round'], 'round')}, in {_clock(time.monotonic() - self._began)}",
            style="bold green",
        )
        if (alone := run.summary["baseline_accuracy"]) is not None and run.accuracy is not None:
            gain = f"{100 * (run.accuracy - alone):+.2f} points"
            source = (
                "clients, attackers included" if run.summary["attackers"] else "unlabelled images"
            )
            self._out.print(f"The labels alone reach {alone:.2%}: {gain} from {source}")
        if (run.path / REPORT).exists():
            self._out.print(f"Report: {run.path / REPORT}")

    def stopped(self, status: str, folder: Path) -> None:
        """Say how to go on with a run that ended early."""
        command = f"fedflower resume {shlex.quote(str(folder))}"
        self._err.print(f"Run {status}. To go on from its last checkpoint: {command}")

    def say(self, text: str) -> None:
        """Show an event of a deployment, such as a node that joins."""
        self._out.print(plain(text))

    def warn(self, text: str) -> None:
        """Show a warning, above the bar if there is one."""
        console = self._out if self._bar.live.is_started else self._err
        console.print(f"Warning: {plain(text)}", style="yellow")

    def error(self, text: str) -> None:
        """Show why a run cannot start or go on."""
        self._err.print(f"Error: {text}", style="red")


def topology(experiment: Experiment, kind: str) -> Tree:
    """Return the cloud and what lies below it as a tree."""
    settings, holdings = experiment.settings, experiment.holdings
    cloud = f"cloud: {len(holdings.server):,} labelled images, {_many(settings.rounds, 'round')}"
    if not experiment.clients_train:
        return Tree(Text(cloud))
    tree = Tree(Text(f"{cloud}, {settings.strategy if kind == 'flat' else settings.cloud_rule}"))
    known = np.zeros(len(experiment.dataset.train), bool)
    known[holdings.labelled] = True
    if experiment.method.clients_have_all_labels:
        known = experiment.dataset.train.labels != UNLABELLED

    def describe(clients: Iterable[int]) -> str:
        if experiment.deployment:  # only they know which of their images have labels
            sizes = [experiment.sizes[k] or 0 for k in clients]
            return _many(len(sizes), "client") + f", {sum(sizes):,} images" * all(sizes) + rule
        held = [known[holdings.clients[k]] for k in clients]
        labelled = sum(int(each.sum()) for each in held)
        kinds = {"labelled": labelled, "unlabelled": sum(map(len, held)) - labelled}
        images = " and ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
        return f"{_many(len(held), 'client')}, {images} images{rule}"

    rule = "" if kind == "flat" else f", {settings.edge_rule}"
    if kind == "flat":
        tree.add(Text(describe(range(settings.clients))))
        return tree
    if kind == "grouped":
        everyone = describe(range(settings.clients))
        groups, periods = _many(settings.edges, "group"), _many(settings.edge_rounds, "period")
        tree.add(Text(f"{groups}: {everyone}, {periods}"))
        return tree
    for edge in range(min(settings.edges, MAX_EDGES_SHOWN)):
        members = describe(np.flatnonzero(holdings.edge == edge).tolist())
        tree.add(Text(f"edge-{edge}: {members}, {_many(settings.edge_rounds, 'edge round')}"))
    if settings.edges > MAX_EDGES_SHOWN:
        tree.add(Text(f"and {settings.edges - MAX_EDGES_SHOWN:,} more edges"))
    return tree


def _many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _listed(names: Sequence[str]) -> str:
    shown = (f'"{name}"' if "," in name else name for name in names[:NAMES_SHOWN])
    return plain(", ".join(shown) + ", ..." * (len(names) > NAMES_SHOWN))


def _percent(share: float | None, digits: int) -> str:
    return "unknown" if share is None else f"{share:.{digits}%}"


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))

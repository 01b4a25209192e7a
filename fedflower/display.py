"""What a run shows in the terminal. Text from users and clients is never read as markup."""

import contextlib
import shlex
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text
from rich.tree import Tree

from fedflower.experiment import Experiment
from fedflower.runs.result import Run

MAX_EDGES_SHOWN = 8
MAX_WARNINGS_SHOWN = 6
LINES_IN_A_LOG = 20


class Display:
    """A topology, a progress bar and a result. Outside a terminal, the bar becomes lines."""

    def __init__(self, *, engine: str, quiet: bool = False) -> None:
        self._engine = engine
        self._out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=quiet)
        self._err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)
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

    def begin(self, experiment: Experiment, parameters: int, folder: Path, done: int) -> None:
        """Show what is about to be trained, and by whom."""
        settings = experiment.settings
        where = self._engine if experiment.method.clients_train else "no clients"
        self._out.print(
            f"{settings.dataset}: {settings.method} with {settings.model} "
            f"({parameters:,} parameters) on {experiment.device.type}, {where}",
            style="bold",
        )
        self._out.print(topology(experiment), soft_wrap=False)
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

    def round(self, number: int, accuracy: float, warnings: list[str]) -> None:
        """Show that a cloud round has ended."""
        for warning in warnings[:MAX_WARNINGS_SHOWN]:
            self.warn(f"round {number}, {warning}")
        if len(warnings) > MAX_WARNINGS_SHOWN:
            self.warn(f"round {number}: {len(warnings) - MAX_WARNINGS_SHOWN} more in metrics.jsonl")
        self._times.append(time.monotonic())
        label, detail = f"round {number}/{self._rounds}", f"accuracy {accuracy:.1%}"
        if len(self._times) > 1:  # the first round includes start-up, and would mislead
            pace = (self._times[-1] - self._times[0]) / (len(self._times) - 1)
            detail += f", {_clock(pace * (self._rounds - number))} left"
        self._bar.update(self._task, completed=number, description=label, detail=detail)
        every = max(1, self._rounds // LINES_IN_A_LOG)
        if self._bar.disable and (number % every == 0 or number in (1, self._rounds)):
            self._out.print(f"{label}: {detail}")

    def end(self, run: Run) -> None:
        """Show the result."""
        self._out.print(
            f"{run.summary['split'].capitalize()} accuracy {run.accuracy:.2%} after "
            f"{run.summary['round']} rounds, in {_clock(time.monotonic() - self._began)}",
            style="bold green",
        )

    def stopped(self, status: str, folder: Path) -> None:
        """Say how to go on with a run that ended early."""
        command = f"fedflower resume {shlex.quote(str(folder))}"
        self._err.print(f"Run {status}. To go on from its last checkpoint: {command}")

    def warn(self, text: str) -> None:
        """Show a warning, above the bar if there is one."""
        console = self._out if self._bar.live.is_started else self._err
        console.print(f"Warning: {text}", style="yellow")

    def error(self, text: str) -> None:
        """Show why a run cannot start or go on."""
        self._err.print(f"Error: {text}", style="red")


def topology(experiment: Experiment) -> Tree:
    """Return the cloud, its edges and their clients as a tree."""
    settings, holdings = experiment.settings, experiment.holdings
    labels = f"cloud: {len(holdings.server):,} labelled images"
    if not experiment.method.clients_train:
        return Tree(Text(f"{labels}, {settings.rounds} rounds"))
    tree = Tree(Text(f"{labels}, {settings.cloud_rule} of edges, {settings.rounds} rounds"))
    kind = "labelled" if experiment.method.clients_have_all_labels else "unlabelled"
    clients = np.bincount(holdings.edge)
    images = np.bincount(holdings.edge, [len(held) for held in holdings.clients])
    for edge in range(min(len(clients), MAX_EDGES_SHOWN)):
        held = f"{clients[edge]:,} clients, {images[edge]:,.0f} {kind} images"
        work = f"{settings.edge_rule}, {settings.edge_rounds} edge rounds"
        tree.add(Text(f"edge-{edge}: {held}, {work}"))
    if len(clients) > MAX_EDGES_SHOWN:
        tree.add(Text(f"and {len(clients) - MAX_EDGES_SHOWN:,} more edges"))
    return tree


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))

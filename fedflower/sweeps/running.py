"""Running a sweep's cells, each in a process of its own, so that a crash spares the others."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock

from fedflower.config.settings import Tag, tagged
from fedflower.core import files
from fedflower.core.class_metrics import shown_accuracy
from fedflower.errors import InputError
from fedflower.runs.contents import CONFIG
from fedflower.runs.result import Run
from fedflower.sweeps.grid import Cell

POLL_SECONDS, RETRY_SECONDS, STOP_SECONDS = 0.05, 0.5, 30.0
REFUSED = 2  # the exit code of a run whose folder is taken, as for any wrong input
LOGS, CSV, MARKDOWN, PLOT = "logs", "results.csv", "results.md", "results.png"


class Outcome(NamedTuple):
    """A cell's finished run, or why there is none."""

    cell: Cell
    run: Run | None
    error: str | None


def run_cells(
    cells: Sequence[Cell], out: Path, jobs: int, say: Callable[[str], None]
) -> list[Outcome]:
    """Skip the cells that are finished, resume those that are not, and start the others.

    A cell whose folder another process is writing is postponed until that process has ended.
    """
    return _Scheduler(cells, out, jobs, say).run()


class _Scheduler:
    """Runs cells, which it knows by their place in the sweep, ``jobs`` at a time."""

    def __init__(
        self, cells: Sequence[Cell], out: Path, jobs: int, say: Callable[[str], None]
    ) -> None:
        self._cells, self._out, self._jobs, self._say = cells, out, jobs, say
        self._outcomes: dict[int, Outcome] = {}
        self._folders: dict[int, Path] = {}
        self._shared: dict[str, Path] = {}  # by digest: cells with the same settings share a run
        self._active: dict[Path, tuple[int, subprocess.Popen[bytes]]] = {}
        self._postponed: set[int] = set()

    def run(self) -> list[Outcome]:
        places = range(len(self._cells))
        try:
            while todo := [place for place in places if place not in self._outcomes]:
                if self._postponed:
                    time.sleep(RETRY_SECONDS)
                for place in todo:
                    self._attempt(place)
                self._wait_while(lambda: bool(self._active))
        finally:
            _stop([process for _, process in self._active.values()])
        for place, folder in self._folders.items():  # somebody may have completed a failed cell
            with contextlib.suppress(InputError):
                if not self._outcomes[place].run and (run := _finished(folder)):
                    self._note(place, run, None, " (finished meanwhile)")
        return [self._outcomes[place] for place in places]

    def _attempt(self, place: int) -> None:
        with self._failing_alone(place):
            folder = self._folder(place)
            self._wait_while(lambda: len(self._active) >= self._jobs or folder in self._active)
            if run := _finished(folder):
                when = "meanwhile" if place in self._postponed else "before"
                self._note(place, run, None, f" (finished {when})")
            elif in_use(folder):
                self._postpone(place)
            else:
                self._active[folder] = place, _start(self._cells[place], folder)

    def _folder(self, place: int) -> Path:
        if place not in self._folders:
            folder = self._cells[place].folder(self._out)
            self._folders[place] = self._shared.setdefault(folder.name.rpartition("-")[2], folder)
        return self._folders[place]

    def _wait_while(self, must_wait: Callable[[], bool]) -> None:
        while must_wait():
            time.sleep(POLL_SECONDS)
            for folder, (place, process) in list(self._active.items()):
                if process.poll() is None:
                    continue
                del self._active[folder]
                with self._failing_alone(place):
                    if process.returncode == REFUSED and in_use(folder):
                        self._postpone(place)
                    else:
                        error = _failure(process.returncode, _log(folder))
                        self._note(place, _finished(folder), error)

    @contextlib.contextmanager
    def _failing_alone(self, place: int) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._note(place, None, " ".join(str(error).split()))

    def _postpone(self, place: int) -> None:
        if place not in self._postponed:
            self._postponed.add(place)
            label, folder = self._cells[place].label, self._folders[place]
            self._say(f"{label}: waiting for another process that is using {folder}")

    def _note(self, place: int, run: Run | None, error: str | None, how: str = "") -> None:
        cell = self._cells[place]
        self._outcomes[place] = Outcome(cell, run, error)
        result = f"failed: {error}"
        if run:
            result = shown_accuracy(run.accuracy, run.summary.get("examples")) + how
        self._say(f"[{len(self._outcomes)}/{len(self._cells)}] {cell.label}: {result}")


def in_use(folder: Path) -> bool:
    """Tell whether a process is writing a run folder."""
    if not (folder / files.LOCK).exists():
        return False
    try:
        with filelock.FileLock(folder / files.LOCK).acquire(blocking=False):
            return False
    except OSError as error:  # for any other fault, the cell's own process names the cause
        return isinstance(error, filelock.Timeout)


def _finished(folder: Path) -> Run | None:
    run = Run.load(folder) if (folder / CONFIG).exists() else None
    return run if run and run.summary.get("status") == "completed" else None


def _log(folder: Path) -> Path:
    return folder.parent / LOGS / f"{folder.name}.log"


def _start(cell: Cell, folder: Path) -> subprocess.Popen[bytes]:
    command, given = ["run", f"--out={folder}"], {"baseline": "no"} | cell.given
    if (folder / CONFIG).exists():
        command = ["resume", str(folder)]
        given = {key: given[key] for key in tagged(Tag.RESUMABLE) if key in given}
    flags = [f"--{key}={value}" for key, value in given.items()]
    files.make_folder(_log(folder).parent)
    with open(_log(folder), "ab", opener=files.open_private) as log:
        return subprocess.Popen(
            # -P: as under the fedflower command, the user's files shadow no module.
            [sys.executable, "-P", "-m", "fedflower", *command, *flags],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
        )


def _failure(code: int, log: Path) -> str | None:
    if code < 0:
        return f"it was killed by signal {-code}"
    lines = log.read_text(errors="replace").strip().splitlines() or [f"exit code {code}"]
    return lines[-1].removeprefix("Error: ") if code else None


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)  # Ctrl-C in a terminal has reached it already
        process.terminate()
    for process in processes:
        try:
            process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()

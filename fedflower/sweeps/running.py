"""Running a sweep's cells, in other processes, so that a crash spares the other cells."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock

from fedflower.config.settings import Tag, tagged
from fedflower.core import files
from fedflower.core.class_metrics import shown_accuracy
from fedflower.core.import_paths import is_plugin
from fedflower.core.memo import remembering
from fedflower.core.specs import steps_of
from fedflower.errors import InputError
from fedflower.runs.contents import CONFIG, MODEL, REPORT
from fedflower.runs.result import Run
from fedflower.runs.settings import saved_settings
from fedflower.sweeps.grid import Cell
from fedflower.sweeps.worker import Worker, stop

POLL_SECONDS, RETRY_SECONDS = 0.05, 0.5
REFUSED = 2  # the exit code of a run whose folder is taken, as for any wrong input
LOGS, CSV, MARKDOWN, PLOT = "logs", "results.csv", "results.md", "results.png"
CELL_DEFAULTS = {"baseline": "no", "report": "no", "whole-model": "no"}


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
    with remembering():  # the data that earlier runs are compared with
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
        self._active: dict[Path, tuple[int, Worker]] = {}
        self._idle: list[Worker] = []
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
            stop([*self._idle, *(worker for _, worker in self._active.values())])
        for place, folder in self._folders.items():  # somebody may have completed a failed cell
            with contextlib.suppress(InputError):
                if not self._outcomes[place].run and (run := _finished(folder)):
                    self._note(place, run, None, " (finished meanwhile)")
        return [self._outcomes[place] for place in places]

    def _attempt(self, place: int) -> None:
        with self._failing_alone(place):
            folder = self._folder(place)
            self._wait_while(lambda: len(self._active) >= self._jobs or folder in self._active)
            cell, run = self._cells[place], _finished(folder)
            if run and not _lacks_output(cell, run):
                when = "meanwhile" if place in self._postponed else "before"
                self._note(place, run, None, f" (finished {when})")
            elif in_use(folder):
                self._postpone(place)
            else:
                worker = self._worker(is_shared=_can_share_a_process(cell))
                self._active[folder] = place, worker
                _start(worker, cell, folder)

    def _worker(self, *, is_shared: bool) -> Worker:
        while is_shared and self._idle:
            if (worker := self._idle.pop()).process.poll() is None:
                return worker
            worker.close()
        return Worker(is_shared=is_shared)

    def _folder(self, place: int) -> Path:
        if place not in self._folders:
            folder = self._cells[place].folder(self._out)
            self._folders[place] = self._shared.setdefault(folder.name.rpartition("-")[2], folder)
        return self._folders[place]

    def _wait_while(self, must_wait: Callable[[], bool]) -> None:
        while must_wait():
            time.sleep(POLL_SECONDS)
            for folder, (place, worker) in list(self._active.items()):
                if (code := worker.poll()) is None:
                    continue
                del self._active[folder]
                if worker.is_shared:
                    self._idle.append(worker)
                with self._failing_alone(place):
                    if code == REFUSED and in_use(folder):
                        self._postpone(place)
                    else:
                        self._note(place, _finished(folder), _failure(code, _log(folder)))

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


def _start(worker: Worker, cell: Cell, folder: Path) -> None:
    command, given = ["run", f"--out={folder}"], CELL_DEFAULTS | cell.given
    if (folder / CONFIG).exists():
        command = ["resume", str(folder)]
        given = {key: cell.given[key] for key in tagged(Tag.RESUMABLE) if key in cell.given}
    files.make_folder(_log(folder).parent)
    files.append(_log(folder), b"")
    worker.start([*command, *(f"--{key}={value}" for key, value in given.items())], _log(folder))


def _can_share_a_process(cell: Cell) -> bool:
    """Tell whether a run leaves nothing behind for the next, as Ray and the user's code might."""
    settings = cell.settings()
    steps = (step for value in settings.as_config().values() for step in steps_of(str(value)))
    return settings.engine == "in-process" and not any(map(is_plugin, steps))


def _lacks_output(cell: Cell, run: Run) -> bool:
    """Tell whether a finished run is without something that its cell now asks for."""
    is_missing = {
        "baseline": run.summary.get("baseline_method") is None,
        "report": not (run.path / REPORT).exists(),
        "whole-model": not (run.path / MODEL).exists(),
    }
    asked = [key for key in is_missing if is_missing[key] and cell.given.get(key, "no") != "no"]
    return any(saved_settings(run.path).get(key) == "no" for key in asked)


def _failure(code: int, log: Path) -> str | None:
    if code < 0:
        return f"it was killed by signal {-code}"
    lines = log.read_text(errors="replace").strip().splitlines() or [f"exit code {code}"]
    return lines[-1].removeprefix("Error: ") if code else None

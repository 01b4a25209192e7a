"""Running a sweep's cells, each in a process of its own, so that a crash spares the others."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from fedflower.config.settings import tagged
from fedflower.config.tags import Tag
from fedflower.errors import InputError
from fedflower.runs.result import CONFIG, Run
from fedflower.sweeps.grid import Cell

POLL_SECONDS, STOP_SECONDS = 0.05, 30.0
LOGS, CSV, PLOT = "logs", "results.csv", "results.png"


class Outcome(NamedTuple):
    """A cell's finished run, or why there is none."""

    cell: Cell
    run: Run | None
    error: str | None


def run_cells(
    cells: Sequence[Cell], out: Path, jobs: int, say: Callable[[str], None]
) -> list[Outcome]:
    """Skip the cells that are finished, resume those that are not, and start the others."""
    outcomes: dict[int, Outcome] = {}
    shared: dict[str, Path] = {}  # by digest: two cells with the same settings share a run
    active: dict[Path, tuple[int, subprocess.Popen[bytes]]] = {}

    def note(place: int, run: Run | None, error: str | None, how: str = "") -> None:
        outcomes[place] = Outcome(cells[place], run, error)
        result = f"failed: {error}" if run is None else f"{run.accuracy or 0:.2%}{how}"
        say(f"[{len(outcomes)}/{len(cells)}] {cells[place].label}: {result}")

    def wait_while(crowded: Callable[[], bool]) -> None:
        while crowded():
            time.sleep(POLL_SECONDS)
            for folder, (place, process) in list(active.items()):
                if process.poll() is not None:
                    del active[folder]
                    note(place, _finished(folder), _failure(process.returncode, _log(folder)))

    try:
        for place, cell in enumerate(cells):
            try:
                folder = cell.folder(out)
                folder = shared.setdefault(folder.name.rpartition("-")[2], folder)
                wait_while(lambda: len(active) >= jobs or folder in active)  # noqa: B023
                if run := _finished(folder):
                    note(place, run, None, " (finished before)")
                else:
                    active[folder] = place, _start(cell, folder)
            except InputError as error:
                note(place, None, " ".join(str(error).split()))
        wait_while(lambda: bool(active))
    finally:
        _stop([process for _, process in active.values()])
    return [outcomes[place] for place in range(len(cells))]


def _finished(folder: Path) -> Run | None:
    run = Run.load(folder) if (folder / CONFIG).exists() else None
    return run if run and run.summary.get("status") == "completed" else None


def _log(folder: Path) -> Path:
    return folder.parent / LOGS / f"{folder.name}.log"


def _start(cell: Cell, folder: Path) -> subprocess.Popen[bytes]:
    command, given = ["run", f"--out={folder}"], {"baseline": "no"} | cell.given
    if (folder / CONFIG).exists():
        command, given = (
            ["resume", str(folder)],
            {k: given[k] for k in tagged(Tag.RESUMABLE) if k in given},
        )
    flags = [f"--{key}={value}" for key, value in given.items()]
    _log(folder).parent.mkdir(exist_ok=True)
    with _log(folder).open("ab") as log:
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

"""A sweep beside other processes."""

import csv
import shutil
from pathlib import Path

import pytest
import tomli_w

from fedflower.cli.main import main
from fedflower.runs.folder import RunFolder
from fedflower.sweeps import running
from tests.helpers import tiny_run
from tests.sweeps.test_sweep import LIGHT, cells_of

OUT = Path("out")


@pytest.fixture
def cell():
    return cells_of(tomli_w.dumps(LIGHT))[0]


def test_a_second_sweep_is_refused_at_once_and_the_first_goes_on(cell, monkeypatch, capsys):
    tiny_run(**LIGHT, out=cell.folder(OUT))

    def meanwhile(*arguments):
        monkeypatch.setattr("fedflower.cli.sweep.run_cells", running.run_cells)
        with pytest.raises(SystemExit) as stop:
            main(["sweep", "s.toml", "--out", "out"])
        assert stop.value.code == 2
        return running.run_cells(*arguments)

    monkeypatch.setattr("fedflower.cli.sweep.run_cells", meanwhile)
    main(["sweep", "s.toml", "--out", "out"])
    assert "out is in use by another fedflower process" in capsys.readouterr().err
    [row] = csv.DictReader((OUT / "results.csv").read_text().splitlines())
    assert (row["runs"], row["failed"]) == ("1", "0")
    main(["sweep", "s.toml", "--out", "out"])  # the lock is free again


@pytest.mark.parametrize("taken", ["before", "while the cell's process starts"])
@pytest.mark.slow
def test_a_cell_that_another_process_is_running_is_waited_for(cell, taken, monkeypatch):
    run = tiny_run(**LIGHT, out=cell.folder(OUT))
    summary = (run.path / "summary.json").rename("summary.json")
    other, start, said = RunFolder.open(run.path), running._start, []

    def start_late(*arguments):
        other.__enter__()
        return start(*arguments)

    def say(text):
        said.append(text)
        if "waiting for another process" in text:
            summary.rename(run.path / "summary.json")
            other.__exit__(None, None, None)

    if taken == "before":
        other.__enter__()
    else:
        monkeypatch.setattr(running, "_start", start_late)
    [outcome] = running.run_cells([cell], OUT, 1, say)
    assert (outcome.run, outcome.error) == (run, None)
    [line] = said[1:]
    assert line.startswith(f"[1/1] seed=0: {run.accuracy:.1%} (95% CI ")
    assert line.endswith("n=450) (finished meanwhile)")


def test_a_failed_cell_that_is_completed_before_the_sweep_ends_counts_as_completed(cell):
    run, folder = tiny_run(**LIGHT), cell.folder(OUT)
    folder.mkdir(parents=True)
    (folder / "config.toml").touch()
    (folder / "summary.json").write_text('{"format": 0}')

    def complete(text):
        if "failed" in text:
            shutil.copytree(run.path, folder, dirs_exist_ok=True)

    [outcome] = running.run_cells([cell], OUT, 1, complete)
    assert outcome.run.accuracy == run.accuracy

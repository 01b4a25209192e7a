import csv
import statistics
from pathlib import Path

import pytest
import tomli_w

from fedflower import InputError
from fedflower.cli.main import main
from fedflower.sweeps import results, running
from fedflower.sweeps.grid import read_sweep
from tests.helpers import ROOT, TINY, model_bytes, tiny_run

LIGHT = TINY | {"model": "logistic", "rounds": 2, "engine": "in-process"}


def cells_of(text, **flags):
    Path("s.toml").write_text(text)
    return read_sweep(Path("s.toml"), flags)[0]


def test_lists_and_cases_make_a_grid_that_goes_seed_by_seed():
    text = (
        "seeds = [0, 1]\nlocal-steps = 3\n[cases.a]\nlr = [0.1, 0.2]\n[cases.b]\nlocal_epochs = 1"
    )
    cells = cells_of(text, rounds="7")
    labels = ["a, lr=0.1, seed=0", "a, lr=0.2, seed=0", "b, seed=0", "a, lr=0.1, seed=1"]
    assert [cell.label for cell in cells[:4]] == labels
    settings = cells[-1].settings()
    assert (settings.local_steps, settings.local_epochs, settings.rounds) == (None, 1, 7)


def test_a_cell_keeps_its_folder_unless_what_it_learns_changes():
    [first] = cells_of("lr = 0.5")
    first.folder(Path()).mkdir()
    same, other = cells_of("lr = [0.5, 0.6]\nworkers = 1\nseeds = [0]")
    assert same.folder(Path()) == first.folder(Path()) != other.folder(Path())


def test_any_axis_and_an_edited_plugin_give_runs_of_their_own():
    Path("rule.py").write_text("1")
    cells = cells_of("deadline = [1, 2]\nedge-rule = 'clip+rule.py:f'")
    for content in "12":
        Path("rule.py").write_text(content)
        for cell in cells:
            cell.folder(Path()).mkdir()
    assert len(list(Path().glob("deadline-*"))) == 4


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("rouds = [1]", "Did you mean 'rounds'"),
        ("", "is empty"),
        ("lr = []", "one or more plain values"),
        ("seeds = 3", r"list them, as in \[0, 1, 2\]"),
        ("seed = [1, 1]", "stands twice"),
        ("cases = [1]", r"like \[cases.baseline\]"),
        ("[cases.a]\nout = 'x'", "at the top of the file"),
    ],
)
def test_a_wrong_file_is_refused(text, words):
    with pytest.raises(InputError, match=words):
        cells_of(text)


def test_it_skips_the_finished_resumes_the_rest_and_survives_a_crash(capsys):
    Path("crash.py").write_text("import os; os.kill(os.getpid(), 9)")
    cases = {"=good": {"seeds": [0, 1]}, "crash": {"model": "crash.py:f"}, "wrong": {"lr": -1}}
    done, cut, *_ = sorted(cells_of(tomli_w.dumps(LIGHT | {"cases": cases})), key=lambda c: c.label)
    whole = [
        tiny_run(**LIGHT, seed=s, out=c.folder(Path("out"))) for s, c in enumerate((done, cut))
    ]
    expected = model_bytes(whole[1].path)
    for name in ("summary.json", "model.safetensors", "checkpoints/round-000002.safetensors"):
        (whole[1].path / name).unlink()
    written = (whole[0].path / "summary.json").stat().st_mtime_ns

    with pytest.raises(SystemExit) as stop:
        main(["sweep", "s.toml", "--out", "out", "--jobs", "2"])
    assert stop.value.code == 1
    assert (whole[0].path / "summary.json").stat().st_mtime_ns == written
    assert model_bytes(whole[1].path) == expected
    accuracies = [run.accuracy for run in whole]
    mean, spread = statistics.fmean(accuracies), statistics.stdev(accuracies)
    shown = capsys.readouterr().out
    assert f"{100 * mean:.2f} ± {100 * spread:.2f}" in shown
    assert "crash, seed=0: failed: it was killed by signal 9" in shown
    assert "wrong, seed=0: failed: lr = -1" in shown
    rows = {
        row["case"]: row for row in csv.DictReader(Path("out/results.csv").read_text().splitlines())
    }
    assert [float(rows["'=good"][key]) for key in ("mean", "std")] == [mean, spread]
    assert rows["crash"]["failed"] == "1"
    assert Path("out/results.png").read_bytes().startswith(b"\x89PNG")


def test_a_row_without_a_finished_run_still_has_a_table_and_a_plot():
    rows = [results.Row({"lr": -1}, failed=2)]
    assert results.table(rows)[1] == [[-1, "-", "-", "-", 0, 2]]
    assert results.as_plot(rows).startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("benchmarks/sweeps/*.toml")), ids=lambda f: f.stem
)
def test_each_committed_sweep_has_valid_cells(file):
    cells = read_sweep(file, {})[0]
    assert len({cell.folder(Path()) for cell in cells}) == len(cells)


def test_the_presets_of_the_file_a_case_and_the_flags_all_hold():
    cells = cells_of("preset = ['mnist', 'digits']\n[cases.a]\npreset = 'photos'", preset="robust")
    assert [cell.row["preset"] for cell in cells] == ["mnist+photos+robust", "digits+photos+robust"]


def test_a_repeat_loses_no_edit_of_the_results(capsys):
    [cell] = cells_of(tomli_w.dumps(LIGHT | {"rounds": 1, "seeds": [0]}))
    tiny_run(**LIGHT | {"rounds": 1}, seed=0, out=cell.folder(Path("out")))
    command, table = ["sweep", "s.toml", "--out", "out"], Path("out/results.csv")
    main(command)
    main(command)
    written = table.read_bytes()
    table.write_bytes(written + b"my notes")
    with pytest.raises(SystemExit):
        main(command)
    assert "results.csv" in capsys.readouterr().err
    assert table.read_bytes() == written + b"my notes"
    assert not list(Path("out").glob("*earlier*"))

    for checksum in Path("out").glob(".*.sha256"):  # earlier releases wrote none
        checksum.unlink()
    main(command)
    [kept] = Path("out").glob("results-earlier-*.csv")
    assert (table.read_bytes(), kept.read_bytes()) == (written, written + b"my notes")


def test_it_replaces_no_file_in_a_folder_that_is_not_a_sweeps(capsys):
    cells_of("lr = [0.1]")
    Path("results.md").write_text("my notes")
    with pytest.raises(SystemExit):
        main(["sweep", "s.toml", "--out", "."])
    assert "may hold your own work" in capsys.readouterr().err
    assert Path("results.md").read_text() == "my notes"


@pytest.mark.slow
def test_cells_share_a_process_but_for_plugins_and_gain_a_baseline_later(monkeypatch):
    Path("net.py").write_text(
        "from torch import nn\ndef f():\n    return nn.Sequential(nn.Flatten(), nn.Linear(256, 10))"
    )
    cases = {"own": {"model": "net.py:f"}, "refused": {"edges": 7}, "usual": {"seeds": [0, 1]}}
    text, workers = tomli_w.dumps(LIGHT | {"model": "lenet", "cases": cases}), []
    start = running._start
    monkeypatch.setattr(running, "_start", lambda w, *rest: (workers.append(w), start(w, *rest)))
    _, refused, _, last = running.run_cells(cells_of(text), Path("out"), 1, print)
    assert "edges = 7" in refused.error
    assert workers[0] is not workers[1] is workers[2] is workers[3]
    assert all(worker.process.poll() is not None for worker in workers)
    alone = tiny_run(**LIGHT | {"model": "lenet", "baseline": "yes"}, seed=1)
    assert model_bytes(last.run.path) == model_bytes(alone.path)

    [again] = running.run_cells(cells_of(text, baseline="auto")[-1:], Path("out"), 1, print)
    assert again.run.path == last.run.path
    assert again.run.summary["baseline_accuracy"] == alone.summary["baseline_accuracy"]

import errno
import json
from pathlib import Path

import pytest

from fedflower import InputError, RunError
from fedflower.cli.main import main
from fedflower.core import files
from fedflower.runs.site_folder import SiteFolder
from fedflower.runs.sites import Figures

GOOD = {"predicted": [3, 2], "labelled": 2, "novel": 1, "correct": 1, "examples": 2}
GOOD |= {"is_held_out": False}


def week(folder, number):
    content = f"week {number}".encode()
    return folder.replace({"model.safetensors": content}, {"to-label.csv": content})


def visible():
    return {path.name: path.read_text() for path in Path("site").glob("[!.]*")}


def test_each_week_replaces_the_last_but_for_what_the_user_has_filled_in():
    folder = SiteFolder(Path("site"))
    week(folder, 1), week(folder, 2)
    assert visible() == {"model.safetensors": "week 2", "to-label.csv": "week 2"}
    Path("site/to-label.csv").write_text("filled in")
    week(folder, 3), week(folder, 4)
    Path("site/to-label-2.csv").write_text("also filled in")
    assert week(folder, 5)["to-label.csv"].name == "to-label-3.csv"
    assert visible() == {
        **{"to-label.csv": "filled in", "to-label-2.csv": "also filled in"},
        **{"to-label-3.csv": "week 5", "model.safetensors": "week 5"},
    }


def test_a_table_that_is_saved_during_the_writing_is_kept(monkeypatch):
    folder, sync = SiteFolder(Path("site")), files.sync
    week(folder, 1)
    monkeypatch.setattr(
        files, "sync", lambda file: (Path("site/to-label.csv").write_text("mine"), sync(file))
    )
    week(folder, 2)
    assert (visible()["to-label.csv"], visible()["to-label-2.csv"]) == ("mine", "week 2")


@pytest.mark.parametrize("written", [0, 1, 2])
def test_a_full_disk_leaves_last_weeks_files_together(written, monkeypatch):
    folder, calls = SiteFolder(Path("site")), iter(range(99))
    week(folder, 1)
    before = set(Path("site").iterdir())

    def sync(file):
        if next(calls) >= written:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(files, "sync", sync)
    with pytest.raises(RunError, match="No space left"):
        week(folder, 2)
    assert (set(visible().values()), set(Path("site").iterdir())) == ({"week 1"}, before)


@pytest.mark.parametrize("name", ["config.toml", "model.safetensors"])
def test_a_client_refuses_a_folder_with_a_run_or_another_model_before_it_dials(name, capsys):
    Path(name).write_text("mine")
    with pytest.raises(SystemExit):
        main(["client", "--parent=1", "--insecure", "--client-id=0", "--out=."])
    assert "Choose another folder" in capsys.readouterr().err
    with pytest.raises(InputError, match="cannot make this folder"):
        SiteFolder(Path(name))


def test_two_clients_cannot_share_a_folder(capsys):
    with SiteFolder(Path("site")).held(), pytest.raises(SystemExit):
        main(["client", "--parent=1", "--insecure", "--client-id=0", "--out=site"])
    assert "is in use by another fedflower process" in capsys.readouterr().err


@pytest.mark.parametrize(
    "lie",
    [
        {"predicted": [3, 1, 1]},
        {"predicted": [-1, 9]},
        {"predicted": [10**30, 0]},
        {"predicted": ["<b>", 1]},
        {"predicted": [float("nan"), 1]},
        {"correct": 3},
        {"examples": 10**6},
        {"novel": 6},
        {"labelled": 6},
        {"file": "a.jpg"},
    ],
    ids=str,
)
def test_impossible_figures_are_left_out(lie):
    assert Figures.checked(json.dumps(GOOD), 2).images == 5
    assert Figures.checked(json.dumps(GOOD | lie), 2) is None

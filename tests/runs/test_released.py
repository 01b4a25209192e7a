"""Runs that release cb30b4f wrote, each with a JSON file of what that release made of it.

Never regenerate one; add others for a new format.
"""

import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fedflower
from fedflower import InputError
from fedflower.cli.main import main
from fedflower.config.resolution import resolve
from fedflower.experiment.allocation import allocate, dataset_of
from fedflower.runs.report.pages import page_for
from fedflower.runs.settings import run_settings, saved_settings
from tests.deployment import threads
from tests.helpers import tiny_run
from tests.runs.released_inputs import ROOT, pattern, relocate, write_inputs

STORED = Path(__file__).parent / "released"
NAMES = ["table", "plug-in", "private", "deployed"]


@pytest.fixture
def released(tmp_path):
    write_inputs(tmp_path)

    def restored(name):
        relocate(shutil.copytree(STORED / name, name), ROOT, str(tmp_path))
        os.utime(f"{name}/partition.npz")  # the run began after its files were written
        return json.loads((STORED / f"{name}.json").read_text())

    return restored


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", NAMES)
def test_it_evaluates_and_predicts_as_its_release_did_and_stays_as_it_is(released, name, capsys):
    expected, before = released(name), files_of(name)
    main(["evaluate", name, "--json", "--device", "cpu"])
    result = json.loads(capsys.readouterr().out)
    assert {key: result[key] for key in expected["evaluate"]} == pytest.approx(
        expected["evaluate"], abs=1e-4
    )
    for each in fedflower.Run.load(name).predict(list(expected["predict"])):
        assert each.probabilities == pytest.approx(expected["predict"][str(each.path)], abs=1e-4)
    assert files_of(name) == before


@pytest.mark.parametrize("name", NAMES)
def test_it_resumes_on_the_data_that_it_had(released, name, tmp_path):
    expected, old = released(name)["round-3"], fedflower.Run.load(name)
    partition = dict(np.load(f"{name}/partition.npz"))

    def resumed(rounds):
        if name != "deployed":
            return fedflower.resume(name, rounds=rounds, quiet=True)
        given = {key.replace("-", "_"): v for key, v in saved_settings(Path(name)).items()}
        given = {key: given[key] for key in threads.LIGHT.keys() - {"clients"} if key in given}
        sites = [{"data": str(tmp_path / f"site-{k}")} for k in range(2)]
        return threads.deployed([None, None], sites, **given | {"rounds": rounds, "out": name})

    run = resumed(3)
    assert run.metrics[:2] == old.metrics
    assert [run.summary[key] for key in ("data", "input")] == [
        old.summary[key] for key in ("data", "input")
    ]
    np.testing.assert_equal(dict(np.load(f"{name}/partition.npz")), partition)
    line = run.metrics[2]
    assert {p["party"]: p["examples"] for p in line["participants"]} == expected["examples"]
    if name != "private":  # whose noise may be drawn otherwise
        assert line["loss"] == pytest.approx(expected["loss"], rel=0.05, abs=0.01)
    if name == "deployed":
        clients = line["client_evaluation"]["loss"]
        assert clients == pytest.approx(expected["client_loss"], rel=0.05, abs=0.01)

    Path(name, "checkpoints/round-000003.safetensors").unlink()  # back to one of format 1
    assert (run.summary["format"], resumed(4).summary["data"]) == (2, old.summary["data"])


def test_its_seeded_noise_claims_no_epsilon_once_resumed(released):
    released("private")
    assert run_settings(Path("private"), {}).privacy.endswith(",repeatable=yes")
    assert b"epsilon, at delta" not in page_for([fedflower.Run.load("private")])
    assert fedflower.resume("private", rounds=3, quiet=True).summary["epsilon"] is None


def test_a_new_run_takes_no_reader_from_a_file_or_a_flag(released, capsys):
    released("plug-in")
    assert resolve({}, "plug-in/config.toml").data_reader == 3
    with pytest.raises(InputError, match="today's rules"):
        fedflower.run(data_reader=2)
    with pytest.raises(SystemExit):
        main(["run", "--data-reader", "2"])
    assert "today's rules" in capsys.readouterr().err


@pytest.mark.parametrize("saved", ["./plug-in", "./plug-in/partition.npz", "./mine.npz"])
def test_its_partition_still_names_the_same_images(released, saved):
    released("plug-in")
    shutil.copy("plug-in/partition.npz", "mine.npz")
    _, dataset, _ = allocate(resolve({"dataset": "./photos", "partition": saved}))
    assert dataset.fingerprint == fedflower.Run.load("plug-in").summary["data"]


def add_photos():
    time.sleep(0.02)  # past the clock's tick
    for k in range(100, 130):
        Image.fromarray(pattern(k, 255, (3,)).astype("uint8")).save(f"photos/pear/{k}.png")


@pytest.mark.parametrize("change", ["none", "added", "added with old dates", "added and moved"])
def test_a_run_that_starts_from_it_is_not_tested_on_its_training_images(released, change):
    released("plug-in")
    old, folder = dataset_of(run_settings(Path("plug-in"), {})), Path("photos")
    if change != "none":
        add_photos()
    for file in folder.glob("pear/1??.png") if change == "added with old dates" else ():
        os.utime(file, (0, 0))
    folder = folder.rename("moved") if change == "added and moved" else folder
    new = dataset_of(resolve({"dataset": folder.absolute(), "init": "plug-in"}))
    tested = set(new.test.keys[:, 0])
    assert tested.isdisjoint(old.train.keys[:, 0])
    assert tested >= set(old.test.keys[:, 0])
    assert (len(new.test) > len(old.test)) == (change != "none")


def test_where_its_training_images_cannot_be_told_none_is_held_out(released):
    released("plug-in")
    Path("photos/apple/0.png").unlink()
    given = {"dataset": "./photos", "model": "mine.py:net", "clients": 2, "rounds": 1}
    with pytest.raises(InputError, match=r"no record of the images.*--fraction-test 0"):
        tiny_run(**given, init="plug-in")
    tiny_run(**given, init="plug-in", fraction_test=0, out="all")
    add_photos()
    later = dataset_of(resolve({"dataset": "./photos", "init": "all"}))
    assert len(later.test) > 0
    assert set(later.test.labels) == {1}  # the new ones are all pears


def test_its_deployed_clients_are_not_evaluated_on_files_that_they_trained_on(released):
    released("deployed")
    given = {"dataset": "./photos", "method": "supervised", "fraction_evaluate": 1}
    with pytest.raises(InputError, match=r"fraction-test = 0\.2: the clients would evaluate"):
        threads.cloud(0, **given, init="deployed").result(60)


def test_a_huge_number_that_meant_never_still_opens(released):
    released("private")
    config = Path("private/config.toml")
    config.write_text(config.read_text().replace("deadline = 3600.0", "deadline = 1e30"))
    assert run_settings(Path("private"), {}).deadline == 1e9

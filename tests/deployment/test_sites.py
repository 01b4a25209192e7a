import csv
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedflower
from fedflower.cli.main import main
from tests.deployment.test_runs import photos
from tests.deployment.threads import deployed

SUPERVISED = {"method": "supervised", "fraction_train": 1, "local_steps": 10, "edge_rounds": 1}


def table(path):
    with Path(path).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def sites_of(run):
    return json.loads((run.path / "sites.json").read_text())


def two_sites(behind=(0, 1), **settings):
    configs = [{"data": photos(name, 10, dark=0, red=220), "out": f"out-{name}"} for name in "ab"]
    cloud = photos("cloud", dark=3, red=210)
    return deployed(list(behind), configs, dataset=cloud, **SUPERVISED | settings)


@pytest.mark.parametrize("behind", [(0, 1), (None, None)], ids=["edges", "direct"])
def test_each_site_gets_the_model_and_its_predictions_and_says_how_it_does(behind, capsys):
    run = two_sites(behind)
    ours, theirs = load_file(run.path / "model.safetensors"), load_file("out-b/model.safetensors")
    assert ours.keys() == theirs.keys()
    assert all(np.array_equal(ours[name], theirs[name]) for name in ours)
    assert not main(["predict", "out-a", str(Path("a").absolute()), "--out", "again.csv"])
    kept = table("out-a/predictions.csv")
    assert len(kept) == 20
    assert kept == sorted(table("again.csv"), key=lambda row: Path(row["path"]))
    assert fedflower.Run.load("out-a").predict("a") == run.predict("a")
    assert sites_of(run)["figures"]["client-1"] == {
        **{"predicted": [10, 10], "labelled": 20, "novel": None},
        **{"correct": 20, "examples": 20, "is_held_out": False},
    }
    log = capsys.readouterr().out
    assert "20 with a label (10 dark, 10 red), and 0 without" in log
    assert log.count("Round 2 of 2: took 10 training steps") == 2
    assert "on trained labels. That flatters it" in log

"""The novelty score, from a run's state to ``predict``, the ONNX file and a site's folder."""

import csv
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import fedflower
from fedflower import InputError
from fedflower.cli.main import main
from tests.deployment.threads import deployed
from tests.helpers import tiny_run
from tests.labelling.test_runs import FROZEN, KINDS, write_pile

OWN = FROZEN | {"dataset": "./own", "clients": 3, "edges": 1, "num_labels": 12, "rounds": 3}


@pytest.fixture(autouse=True)
def _images():
    for kind in KINDS[:3]:
        write_pile(Path("own", kind), [kind], count=40)
    write_pile(Path("new"), ["dent", "rust"], count=5, seed=1)


def scores_in(table):
    rows = list(csv.DictReader(Path(table).read_text().splitlines()))
    assert list(rows[0])[-1] == "novelty"
    return {Path(row["path"]).name: float(row["novelty"]) for row in rows}


def scores_of(folder, *flags):
    main(["predict", str(folder), "new", "--out", "scores.csv", *flags])
    return list(scores_in("scores.csv").values())


def test_predict_python_and_onnx_agree_that_another_kind_fits_no_class(capsys):
    run = tiny_run(**OWN)
    scores = [each.novelty for each in run.predict("new")]
    assert min(scores[:5]) > max(1, *scores[5:])
    assert np.median([each.novelty for each in run.predict("own")]) < 1
    assert scores_of(run.path) == pytest.approx(scores, abs=1e-6)
    assert "image(s) fit no class" in capsys.readouterr().err
    main(["export", str(run.path), "--out", "model.onnx"])
    session = onnxruntime.InferenceSession("model.onnx")
    assert [each.name for each in session.get_outputs()] == ["probabilities", "novelty"]
    pixels = np.stack([Image.open(path) for path in sorted(Path("new").iterdir())])
    images = pixels.transpose(0, 3, 1, 2).astype(np.float32) / 255
    assert session.run(["novelty"], {"images": images})[0] == pytest.approx(scores, rel=1e-2)


def test_the_score_is_always_that_of_the_model_beside_it():
    run = tiny_run(**OWN | {"rounds": 2})
    early = scores_of(run.path)
    fedflower.resume(run.path, rounds=3, quiet=True)
    late = scores_of(run.path)
    assert scores_of(run.path, "--round=2") == early != late
    assert scores_of(tiny_run(**OWN, whole_model="no").path) == late

    file = run.path / "novelty.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(InputError, match="is damaged"):
        run.predict("new")
    fedflower.resume(run.path, quiet=True)
    shutil.rmtree(run.path / "checkpoints")
    assert scores_of(run.path) == late


def test_an_early_stop_keeps_the_best_rounds_score():
    run = tiny_run(**OWN, early_stop=1, fraction_validation=0.2)
    best = scores_of(run.path, f"--round={run.summary['best_round']}")
    assert run.summary["best_round"] < run.summary["round"]
    assert scores_of(run.path) == best
    assert scores_of(fedflower.resume(run.path, quiet=True).path) == best


@pytest.mark.slow
def test_a_site_keeps_the_score_and_counts_its_novel_images(capsys):
    configs = []
    for k in range(3):
        Path(f"out-{k}").mkdir()
        configs.append({"data": str(write_pile(Path(f"site-{k}"), count=30, seed=k + 2))})
        configs[k]["out"] = f"out-{k}"
    write_pile(Path("site-0"), ["dent"], count=6)
    settings = {key: value for key, value in OWN.items() if key != "clients"}
    run = deployed([0, 0, 0], configs, **settings)
    assert scores_of("out-0") == scores_of(run.path)
    novel = [name for name, score in scores_in("out-0/predictions.csv").items() if score > 1]
    assert {f"dent-{k}.png" for k in range(6)} <= set(novel)
    capsys.readouterr()
    main(["status", str(run.path), "--json"])
    assert f'"novel": {len(novel)},' in capsys.readouterr().out

    deployed([0, 0, 0], configs, **settings | {"method": "self-training", "server_steps": 2})
    assert not Path("out-0/novelty.safetensors").exists()

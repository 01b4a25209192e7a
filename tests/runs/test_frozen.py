"""A frozen backbone is stored once, and shared by the runs in one process."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedflower
from fedflower import InputError, Run
from fedflower.core.memo import remembering
from fedflower.learning.models.pretrained import Timm
from fedflower.runs.checkpoints import Checkpoints
from fedflower.runs.weights import read_weights
from tests.deployment.test_runs import photos
from tests.helpers import model_bytes, tiny_run
from tests.learning.test_pretrained import SHORT, from_file

HEAD = {"model": "mlp", "trainable": "head", "rounds": 2}


def same(first, second):
    np.testing.assert_equal(dict(first), dict(second))


@pytest.fixture
def pretrained():
    model, data = from_file("test_vit") + ",blocks=1", photos("p", a=0, b=99)
    return SHORT | {"dataset": data, "model": model, "trainable": "head", "augment": "none"}


def test_checkpoints_leave_it_out_and_the_model_is_whole():
    run = tiny_run(**HEAD, out="a")
    whole, frozen = load_file("a/model.safetensors"), load_file("a/frozen.safetensors")
    trained = Checkpoints(Path("a/checkpoints")).load(2).model
    assert len(trained) == 2
    assert not trained.keys() & frozen.keys()
    same(whole, frozen | trained)
    same(whole, read_weights(run, 2))
    tiny_run(**HEAD | {"rounds": 1}, init="a/checkpoints/round-000002.safetensors", out="b")
    same(whole, load_file("b/init.safetensors"))


def test_a_kill_before_any_write_leaves_a_folder_that_serves_alone(pretrained, monkeypatch):
    replace, copies = Path.replace, []

    def copy_first(partial, target):
        if Path(target).suffix == ".safetensors" and Path("a/config.toml").exists():
            ignore = shutil.ignore_patterns(".*", "status.json")
            copies.append(shutil.copytree("a", f"killed-{len(copies)}", ignore=ignore))
        return replace(partial, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_first)
        tiny_run(**pretrained, out="a")
    assert len(copies) == 4  # the frozen part, two checkpoints and the model
    for place, copy in enumerate(copies):
        if place == 2:
            Path("weights.safetensors").unlink()
        if place >= 2:
            assert len(Run.load(copy).predict("p/a/0.png")) == 1
        fedflower.resume(copy, quiet=True)
        assert model_bytes(copy) == model_bytes("a")


def test_damage_to_it_is_noticed_and_a_resume_mends_it():
    run = tiny_run(**HEAD, whole_model="no", out="a")
    before, content = read_weights(run), bytearray(Path("a/frozen.safetensors").read_bytes())
    content[-9] ^= 1
    Path("a/frozen.safetensors").write_bytes(content)
    with pytest.raises(InputError, match=r"frozen\.safetensors is absent or damaged"):
        read_weights(run)
    same(before, read_weights(fedflower.resume("a", quiet=True)))


def test_without_the_model_file_early_stopping_still_gives_the_best_round():
    settings = HEAD | {"rounds": 5, "early_stop": 1, "fraction_validation": 0.1, "lr": 1e-9}
    run = tiny_run(**settings, whole_model="no", out="a")
    assert run.summary["best_round"] < run.summary["round"]
    assert not Path("a/model.safetensors").exists()
    best = read_weights(run)
    fedflower.resume("a", whole_model="yes", quiet=True)
    same(best, load_file("a/model.safetensors"))


def test_runs_in_one_process_build_and_store_it_once_and_stay_independent(pretrained, monkeypatch):
    alone, builds, build = tiny_run(**pretrained, seed=1), [], Timm.build
    monkeypatch.setattr(Timm, "build", lambda *given: builds.append(1) or build(*given))
    with remembering():
        first, second = (
            tiny_run(**pretrained, seed=seed, whole_model="no", out=f"sweep/{seed}")
            for seed in (0, 1)
        )
    assert len(builds) == 1
    assert (first.path / "frozen.safetensors").samefile(second.path / "frozen.safetensors")
    assert first.summary["loss"] != second.summary["loss"]
    shutil.rmtree(first.path)
    same(read_weights(alone), read_weights(second))

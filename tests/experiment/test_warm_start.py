import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import fedflower
from fedflower import InputError
from fedflower.cli.main import main
from fedflower.config.resolution import resolve
from fedflower.data.loading import load_dataset
from fedflower.experiment.evaluation import evaluate
from fedflower.runs.model import SavedModel
from tests.data.samples import write_tree
from tests.deployment import threads
from tests.helpers import TINY, model_bytes, tiny_experiment, tiny_run

SHORT = {"method": "supervised", "clients": 2, "rounds": 2, "lr_schedule": "constant"}
VIT = "timm,name=test_vit,weights=none"


def next_run(**changes):
    given = {key: value for key, value in TINY.items() if key != "model"} | SHORT
    return fedflower.run(**given | {"dataset": "june", "engine": "in-process"} | changes)


@pytest.fixture
def may(tmp_path):
    write_tree(tmp_path / "may", "apple", "kiwi", "pear", count=6)
    write_tree(tmp_path / "june", "acorn", "apple", "pear", "plum", count=7)
    return {"dataset": "may", "out": "old", "image_size": 20, "resize": "pad"} | SHORT


def test_classes_are_matched_by_name_and_the_preprocessing_is_kept(may, capsys):
    old = tiny_run(**may, model="cnn,norm=batch")
    new = next_run(init="old")
    assert new.summary["input"] == old.summary["input"]
    assert 'resize = "pad"' in (new.path / "config.toml").read_text()
    before, after = load_file("old/model.safetensors"), load_file(new.path / "init.safetensors")
    head = [name for name in before if before[name].shape != after[name].shape]
    assert len(head) == 2
    for name in before:
        rows = ([0, 2, 1], [1, 2, 4]) if name in head else (..., ...)
        np.testing.assert_array_equal(before[name][rows[0]], after[name][rows[1]])
    shown = capsys.readouterr().out
    for line in ("Classes taken: apple, pear", "New classes: acorn, plum", "test them on: kiwi"):
        assert line in shown


@pytest.mark.parametrize("engine", ["in-process", "simulation"])
def test_the_new_run_needs_no_old_folder_even_for_its_frozen_part(may, engine):
    tiny_run(**may)
    whole = next_run(init="old", trainable="head", rounds=3)
    halted = next_run(init="old", trainable="head")
    shutil.rmtree("old")
    moved = halted.path.rename("moved")
    resumed = fedflower.resume(moved, rounds=3, engine=engine)
    assert model_bytes(moved) == model_bytes(whole.path)
    assert resumed.summary["init"]["new_classes"] == ["acorn", "plum"]
    main(["evaluate", "moved"])


def test_loras_adapters_go_on_or_are_merged(may):
    old = tiny_run(**may | {"image_size": 32}, model=VIT, trainable="lora,rank=2", lr=1.0)
    images = torch.rand(3, 3, 32, 32)
    for trainable in ("lora,rank=2", "lora,rank=4", "head"):
        given = {"dataset": "may", "init": "old", "model": VIT, "trainable": trainable}
        model = tiny_experiment(**given | SHORT).new_model().eval()
        np.testing.assert_allclose(
            model(images).detach(), old.model().model(images).detach(), atol=1e-4
        )


def test_a_bare_file_gives_its_head_only_if_that_has_the_size(may, capsys):
    tiny_run(**may)
    save_file(load_file("old/model.safetensors"), "bare.safetensors")
    for dataset, taken in (("may", ["apple", "kiwi", "pear"]), ("june", [])):
        run = next_run(init="bare.safetensors", model="lenet", image_size=20, dataset=dataset)
        assert (run.summary["init"]["classes"], run.summary["init"]["by_name"]) == (taken, False)
        assert "no record of its training images" in capsys.readouterr().out
        fedflower.resume(run.path, rounds=3)


def test_a_preset_with_another_model_than_the_old_runs_is_refused(may):
    tiny_run(**may, model="cnn,depth=3")
    with pytest.raises(InputError, match=r"the preset's is timm.*--model cnn,depth=3"):
        resolve({"preset": "photos", "init": "old"})
    chosen = resolve({"preset": "photos", "init": "old", "model": "cnn,depth=3"})
    assert (chosen.method, chosen.image_size) == ("gaussian-mixture", None)
    assert resolve({"preset": "mnist", "init": "old"}).rounds == 60
    assert resolve({"preset": "photos", "init": "some.safetensors"}).image_size == 112


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"init": "nowhere"}, "no run folder"),
        ({"init": "old/config.toml"}, "no .safetensors file"),
        ({"init": "old", "model": "cnn"}, "not the weights of cnn.*Its run had model = 'lenet'"),
        ({"init": "old", "image_size": 32}, "Its run had image-size = 20"),
    ],
)
def test_what_does_not_fit_is_refused_before_a_folder_is_made(may, changes, words):
    tiny_run(**may)
    with pytest.raises(InputError, match=words):
        next_run(out="new", **changes)
    assert not Path("new").exists()


def test_a_class_that_the_data_lacks_lasts_through_a_resume_and_the_month_after(may):
    tiny_run(**may)
    june = next_run(init="old", out="june-run", report="yes", fraction_evaluate=1)
    resumed = fedflower.resume(june.path, rounds=3)
    assert resumed.summary["classes"] == ["acorn", "apple", "pear", "plum", "kiwi"]
    assert resumed.summary["init"]["kept_classes"] == ["kiwi"]
    assert evaluate(SavedModel(june.path, None, "cpu"), {})["accuracy"] == resumed.accuracy
    july = next_run(init="june-run", dataset="may")
    assert july.summary["classes"] == ["apple", "kiwi", "pear", "acorn", "plum"]
    assert july.summary["init"]["new_classes"] == []


def test_classes_are_dropped_only_on_request(may, tmp_path):
    tiny_run(**may)
    write_tree(tmp_path / "cars", "bus", "van", count=6)
    for listed in (None, "apple,bus,van"):
        with pytest.raises(InputError, match=r"none of its classes.*--classes bus,van"):
            next_run(init="old", dataset="cars", classes=listed)
    cars = next_run(init="old", dataset="cars", classes="bus,van")
    assert fedflower.resume(cars.path, rounds=3).summary["classes"] == ["bus", "van"]
    shutil.rmtree("cars/van")
    with pytest.raises(InputError, match=r"only the class 'bus'.*images of the earlier classes"):
        next_run(init="old", dataset="cars")
    chosen = next_run(init="old", classes="acorn,apple,pear,plum")
    assert chosen.summary["init"]["dropped_classes"] == ["kiwi"]
    with pytest.raises(InputError, match="has the class 'kiwis'"):
        next_run(init="old", classes="kiwis")


@pytest.mark.parametrize("name", ["Apple", "apple.", "ap_ple"])
def test_a_respelt_class_is_refused_unless_it_is_listed(may, name):
    tiny_run(**may)
    Path("june/apple").rename(f"june/{name}")
    for listed in (None, "apple,kiwi"):
        with pytest.raises(InputError, match="another spelling of 'apple'"):
            next_run(init="old", classes=listed)
    assert name in next_run(init="old", classes=name).summary["init"]["new_classes"]


def test_a_class_of_the_old_model_is_never_doubted_in_a_table(may):
    names = {"apple": "None", "kiwi": "kiwi", "pear": "pear"}
    rows = [f"{p.relative_to('may')},{names[p.parent.name]}" for p in Path("may").glob("*/*")]
    Path("may.csv").write_text("\n".join(["file,label", *rows]))
    tiny_run(**may, labels="may.csv,verbatim=yes")
    assert "None" in next_run(init="old", dataset="may", labels="may.csv").summary["classes"]


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "supervised", "model": "logistic"},
        {"method": "alternate", "model": "cnn", "num_labels": 45, "batch_size": 32},
        {"method": "label-shift", "model": "logistic", "num_labels": 90},
        {"method": "gaussian-mixture", "model": "mlp", "trainable": "head", "server_steps": 0},
    ],
    ids=lambda settings: settings["method"],
)
def test_a_kept_class_is_still_recognised(settings):
    digits = load_dataset("digits").train
    x, y = digits.images[:], digits.labels
    np.savez("first.npz", x_train=x[:700], y_train=y[:700])
    np.savez("later.npz", x_train=x[700:][y[700:] != 4], y_train=y[700:][y[700:] != 4])
    common = {"partition": "iid", "local_steps": 20, "augment": "none", "cloud_momentum": 0}
    tiny_run(**common | settings, dataset="first.npz", pretrain_steps=100, out="old")
    later = tiny_run(**common | settings, dataset="later.npz", init="old")

    def called_four(run, images):
        guesses = run.model()(torch.tensor(images / 255).float()).argmax(dim=1).numpy()
        return np.mean(np.array(run.summary["classes"])[guesses] == "4")

    fours = x[700:][y[700:] == 4]
    assert called_four(later, fours) > 0.6
    assert called_four(later, x[y != 4]) < 0.03


@pytest.mark.parametrize(
    "strategy", [{}, {"strategy": "flwr.serverapp.strategy:FedAvg", "edges": 1}], ids=str
)
def test_a_kept_class_and_a_new_one_are_both_recognised(strategy, capsys):
    digits = load_dataset("digits").train
    x, y, third = digits.images[:], digits.labels, np.arange(len(digits)) % 3
    for name, part, last in (("first", 0, 8), ("later", 1, 9)):
        chosen = (third == part) & np.isin(y, [1, 3, 5, last])
        np.savez(f"{name}.npz", x_train=x[chosen], y_train=y[chosen])
    common = {"engine": "in-process", "clients": 2, "edges": 1, "local_steps": 10, "threads": 1}
    fedflower.run(**common, dataset="first.npz", rounds=4, report="no", out="old")
    later = fedflower.run(**common | strategy, dataset="later.npz", rounds=6, init="old")
    assert "no label to test them: 8" in capsys.readouterr().out
    for digit in (8, 9):
        unseen = torch.tensor(x[(third == 2) & (y == digit)] / 255).float()
        guesses = np.array(later.summary["classes"])[later.model()(unseen).argmax(dim=1)]
        assert np.mean(guesses == str(digit)) > 0.5


@pytest.mark.parametrize("prefix", ["module.", "model._orig_mod.", "net."])
def test_a_bare_file_may_have_its_names_under_a_prefix(may, prefix):
    tiny_run(**may)
    weights = load_file("old/model.safetensors")
    save_file({prefix + name: array for name, array in weights.items()}, "bare.safetensors")
    model = tiny_experiment(init="bare.safetensors", dataset="may", image_size=20).new_model()
    for name, tensor in model.state_dict().items():
        np.testing.assert_array_equal(tensor, weights[name])


def test_deployed_clients_follow_a_cloud_that_keeps_a_class():
    digits = load_dataset("digits").train
    labels = np.where(np.arange(300) < 30, 10, digits.labels[:300])
    np.savez("eleven.npz", x_train=digits.images[:300], y_train=labels)
    tiny_run(**threads.LIGHT | {"method": "supervised"}, dataset="eleven.npz", out="old")
    real = threads.deployed([0, 0, 1, 1], init="old")
    assert real.summary["init"]["kept_classes"] == ["10"]
    assert not real.metrics[-1]["dropped"]
    assert model_bytes(real.path) == model_bytes(tiny_run(**threads.LIGHT, init="old").path)


def test_the_baseline_of_an_early_stopped_run_is_said_to_be_on_validation(capsys):
    tiny_run(rounds=1, early_stop=1, fraction_validation=0.1, baseline="yes", quiet=False)
    assert ") on validation by " in capsys.readouterr().out

"""timm's models. They are its tiny test models, with random weights from a file."""

import argparse
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import fedflower
from fedflower import InputError
from fedflower.client import run_spec
from fedflower.data.files import images
from fedflower.engines.grpc.node import Refusal
from fedflower.experiment.evaluation import evaluate
from fedflower.learning.augment.views import Views
from fedflower.runs.model import SavedModel
from tests.deployment import threads
from tests.deployment.test_runs import answer, photos, told
from tests.helpers import model_bytes, tiny_experiment, tiny_run

ONE = torch.ones(1)
SHORT = {"rounds": 1, "pretrain_steps": 2, "image_size": 32, "clients": 2, "edges": 1}


def from_file(name="test_resnet", file="weights.safetensors"):
    save_file(timm.create_model(name).state_dict(), file)
    return f"timm,name={name},weights={file}"


def test_a_run_has_the_models_own_size_and_normalisation_and_gives_a_timm_model():
    data, config = photos("p", a=0, b=99), timm.models.get_pretrained_cfg("test_resnet")
    run = tiny_run(
        **SHORT | {"image_size": None}, dataset=data, model=from_file(), trainable="head"
    )
    assert run.summary["input"] == {
        "shape": list(config.input_size),
        "mean": list(config.mean),
        "std": list(config.std),
        "range": None,
    }
    assert 'resize = "crop"' in (run.path / "config.toml").read_text()
    trained, source = load_file(run.path / "model.safetensors"), load_file("weights.safetensors")
    timm.create_model("test_resnet", num_classes=2).load_state_dict(trained)
    assert {n for n in source if not torch.equal(source[n], trained[n])} == {"fc.weight", "fc.bias"}


def test_a_grey_image_is_seen_as_its_colour_copy():
    setup = tiny_experiment(model="timm,name=resnet10t,weights=none", image_size=16)
    model, grey = setup.new_model().eval(), torch.randint(256, (2, 1, 16, 16), dtype=torch.uint8)
    config = model.pretrained_cfg
    colour = Views(config["mean"], config["std"], False).plain(grey.expand(-1, 3, -1, -1))
    assert torch.allclose(model(setup.views.plain(grey)), model.forward(colour), atol=1e-5)


@pytest.mark.parametrize("trainable", ["head", "lora,rank=2"])
@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_a_finished_run_needs_its_source_no_more(name, trainable):
    data, model = photos("p", a=0, b=99), from_file(name) + ",blocks=1" * (trainable == "head")
    run = tiny_run(**SHORT | {"rounds": 2}, dataset=data, model=model, trainable=trainable, out="a")
    Path("weights.safetensors").unlink()
    trained = SavedModel("a", None, "cpu")
    assert evaluate(trained, {})["loss"] == pytest.approx(run.summary["loss"], abs=1e-5)
    assert next(trained.predict([Path("p/a/0.png")]))[1] in "ab"
    shutil.copytree("a", "b")
    Path("b/checkpoints/round-000002.safetensors").unlink()
    fedflower.resume("b", quiet=True)
    assert model_bytes("a") == model_bytes("b")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("name=resnet18.a1_in1k", "co/timm/resnet18.a1_in1k/resolve/main/model.safetensors"),
        ("name=resnet81", "lists no model 'resnet81'"),
        ("name=resnet18.typo", "it has resnet18."),
        ("name=hf-hub:timm/resnet18", "lists no model"),
        ("name=local-dir:resnet18", "lists no model"),
        ("name=test_vit,weights=absent.pt", "there is no file"),
        ("name=test_vit,weights=weights.safetensors", "does not hold the weights of test_vit"),
        ("name=test_vit,weights=none,blocks=99", "Check blocks"),
        ("weights=none", "needs the option name"),
    ],
)
def test_what_cannot_be_built_is_refused_with_a_remedy(options, words):
    from_file()
    with pytest.raises(InputError, match=words):
        tiny_run(**SHORT, model=f"timm,{options}", out="a")
    assert not Path("a").exists()


def test_a_deployed_client_takes_weights_from_its_operator_alone_and_they_must_agree():
    cloud = {"model": from_file(), "trainable": "head", "image_size": 32}
    message = told(**cloud)
    assert "safetensors" not in message.content[run_spec.RECORD]["json"]
    assert answer(message, model=from_file(file="other.safetensors").replace("other", "weights"))
    with pytest.raises(Refusal, match="frozen part here differs"):
        answer(message, model="timm,name=test_resnet,weights=other.safetensors")
    with pytest.raises(Refusal, match="could not be downloaded"):
        answer(message)
    for model in (cloud["model"], "timm, Weights =x,name=test_vit", "timm,name=hf-hub:a/b"):
        with pytest.raises(Refusal, match="loads no code or path"):
            answer(told(change=lambda settings, model=model: settings | {"model": model}))
    assert answer(told(**cloud | {"trainable": "all"}))  # everything travels, so it needs no file


def test_lora_over_real_edges_gives_the_simulations_model(monkeypatch):
    settings = {"model": "timm,name=test_vit,weights=none", "trainable": "lora", "image_size": 16}
    real = threads.deployed([0, 0, 1, 1], **settings)
    assert model_bytes(real.path) == model_bytes(tiny_run(**threads.LIGHT | settings).path)


@pytest.mark.parametrize(
    ("resize", "corner", "side"), [("stretch", 200, 200), ("crop", 100, 100), ("pad", 0, 200)]
)
def test_a_wide_image_is_stretched_cropped_or_padded(resize, corner, side):
    pixels = np.full((30, 90), 200, np.uint8)
    pixels[:, 25:65] = 100
    [fitted] = images.fit(Image.fromarray(pixels), (1, 9, 9), resize)
    assert (fitted[0, 0], fitted[4, 0], fitted[4, 4]) == (corner, side, 100)


def test_resize_serves_any_model_and_predict_follows_it():
    data = {"dataset": photos("p", a=0, b=99), "model": "logistic"}
    padded, stretched = (tiny_run(**SHORT | data, resize=each) for each in ("pad", "stretch"))
    assert padded.summary["data"] != stretched.summary["data"]
    Image.new("RGB", (64, 16), "red").save("wide.png")
    square = Image.new("RGB", (32, 32))
    square.paste("red", (0, 12, 32, 20))
    square.save("square.png")
    wide, same = SavedModel(padded.path, None, "cpu").predict(
        [Path("wide.png"), Path("square.png")]
    )
    assert wide[1:] == same[1:]


def under(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def loaded(model):
    return tiny_experiment(model=model, image_size=32).new_model().state_dict()


@pytest.mark.parametrize(
    ("save", "option"),
    [
        (lambda w, other: {"epoch": 3, "state_dict": under("model.", w)}, ""),
        (lambda w, other: {"state_dict": under("net.encoder.", w) | {"loss.weight": ONE}}, ""),
        (lambda w, other: {"model_state_dict": w, "optimizer": {"state": {0: {"m": ONE}}}}, ""),
        (lambda w, other: {"net": under("_orig_mod.module.", w), "args": argparse.Namespace()}, ""),
        (lambda w, other: {"state_dict": other, "state_dict_ema": w}, ""),
        (lambda w, other: {name: w[name] for name in w if not name.startswith("fc")}, ""),
        (lambda w, other: {"student": other, "teacher": w}, ",prefix=teacher."),
    ],
)
def test_weights_are_found_in_a_training_scripts_checkpoint(save, option):
    weights, other = (timm.create_model("test_resnet", num_classes=7).state_dict() for _ in "ab")
    torch.save(save(weights, other), "last.ckpt")
    model = loaded(f"timm,name=test_resnet,weights=last.ckpt{option}")
    assert all(torch.equal(model[name], weights[name]) for name in model if "fc" not in name)


@pytest.mark.parametrize(
    ("save", "words"),
    [
        (lambda m: {"a": m.state_dict(), "b": m.state_dict()}, "add prefix=a. or prefix=b."),
        (lambda m: m, r"torch.save\(model.state_dict"),
        (lambda m: dict(m.named_parameters()), "it lacks .*running_var"),
        (lambda m: m.state_dict() | {"layer1.7.conv1.weight": ONE}, "also has layer1.7.conv1"),
        (lambda m: {"epoch": 3}, "holds no tensors"),
    ],
)
def test_a_checkpoint_that_does_not_give_the_model_is_refused(save, words):
    torch.save(save(timm.create_model("test_resnet")), "last.ckpt")
    with pytest.raises(InputError, match=words):
        loaded("timm,name=test_resnet,weights=last.ckpt")


@pytest.mark.parametrize(
    ("model", "words", "remedy"),
    [
        ("timm,name=test_resnet,weights=none", "trainable = 'head'", {"trainable": "head"}),
        ("timm,name=test_resnet,weights=none", "or 'lora'", {"trainable": "lora"}),
        ("cnn,norm=batch", "norm=group", {"model": "cnn,norm=group"}),
    ],
)
@pytest.mark.parametrize(
    "cause", [{"privacy": "gaussian,clip=1,noise=1,delta=1e-5"}, {"batch_size": 1}], ids=str
)
def test_the_advice_against_batchnorm_works(model, words, remedy, cause):
    settings = SHORT | cause | {"dataset": photos("p", a=0, b=99), "method": "supervised"}
    with pytest.raises(InputError, match=words) as refusal:
        tiny_run(**settings, model=model)
    assert ("norm=group" in str(refusal.value)) == ("timm" not in model)
    assert tiny_run(**settings | {"model": model} | remedy).summary["status"] == "completed"


LOADING = """
import torch
from torch import nn

def drawn():
    return nn.Sequential(nn.Flatten(), nn.Linear(256, 64), nn.Linear(64, 10))

def seeded():
    torch.manual_seed(0)
    return drawn()

def loading():
    model = drawn()
    model[1].load_state_dict(torch.load("body.pt"))
    return model

def frozen():
    model = loading()
    model[1].requires_grad_(False)
    return model
"""
FROM_SCRATCH, FINE_TUNING = ("sgd", 0.1), ("adamw,backbone=0.0003", 0.01)


@pytest.mark.parametrize(
    ("given", "trainable", "recipe"),
    [
        ({}, "head", FROM_SCRATCH),
        ({"trainable": "lora"}, "lora", FROM_SCRATCH),
        ({"trainable": "all"}, "all", FINE_TUNING),
        ({"trainable": "layer4+fc"}, "layer4+fc", FINE_TUNING),
        ({"lr": 0.003}, "all", ("sgd", 0.003)),
        ({"optimizer": "adamw"}, "all", ("adamw", 3e-5)),
        ({"model": "timm,name=test_resnet,weights=none"}, "all", FROM_SCRATCH),
        ({"model": "loading.py:loading"}, "all", FINE_TUNING),
        ({"model": "loading.py:frozen"}, "all", FROM_SCRATCH),
        ({"model": "loading.py:drawn"}, "all", FROM_SCRATCH),
        ({"model": "loading.py:seeded"}, "all", FROM_SCRATCH),
        ({"model": "cnn", "init": "weights.safetensors"}, "all", FINE_TUNING),
    ],
    ids=str,
)
def test_pretrained_weights_get_no_recipe_for_random_ones(given, trainable, recipe):
    Path("loading.py").write_text(LOADING)
    torch.save(torch.nn.Linear(256, 64).state_dict(), "body.pt")
    settings = tiny_experiment(**{"model": from_file()} | given).settings
    assert (settings.trainable, (settings.optimizer, settings.lr)) == (trainable, recipe)


def test_fine_tuning_moves_the_head_far_more_than_the_backbone():
    model = from_file("test_vit")
    run = tiny_run(**SHORT, dataset=photos("p", a=0, b=99), model=model, trainable="all")
    assert 'optimizer = "adamw,backbone=0.0003"' in (run.path / "config.toml").read_text()
    trained, source = load_file(run.path / "model.safetensors"), load_file("weights.safetensors")
    assert (
        0
        < (trained["blocks.0.mlp.fc1.weight"] - source["blocks.0.mlp.fc1.weight"]).abs().max()
        < 1e-4
    )
    assert trained["head.bias"].abs().max() > 1e-3

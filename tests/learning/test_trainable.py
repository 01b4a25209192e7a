"""Frozen tensors stay as they are, do not travel, and are not computed twice."""

import copy
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch
from safetensors.numpy import load_file
from timm.layers import Conv2dSame
from torch import nn

import fedflower
from fedflower import InputError, RunError
from fedflower.experiment.evaluation import evaluate
from fedflower.experiment.learner import Learner
from fedflower.learning.devices import weights_of
from fedflower.learning.features import FrozenFeatures
from fedflower.learning.models import lora
from fedflower.runs.checkpoints import Checkpoints
from fedflower.runs.model import SavedModel
from tests.helpers import model_bytes, tiny_experiment, tiny_run

NETS = """
import copy, torch
from torch import nn

def frozen(shape, classes):
    body = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.BatchNorm2d(2, affine=False))
    return nn.Sequential(body.requires_grad_(False), nn.Flatten(), nn.Linear(392, classes))

def loaded(shape, classes):
    model = frozen(shape, classes)
    model[0].load_state_dict(torch.load("body.pt"))
    return model

class Teacher(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.student = nn.Linear(256, classes)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
    def forward(self, x):
        return self.student(x.flatten(1))

class Reading(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.hidden, self.out = nn.Conv2d(1, 8, 16), nn.Linear(8, 8), nn.Linear(8, 10)
    def forward(self, x):
        return self.out(torch.conv2d(x, self.conv.weight).flatten(1) @ self.hidden.weight.T)

def attending():
    layer = nn.TransformerEncoderLayer(16, 2, 8, batch_first=True)
    return nn.Sequential(nn.Identity(), nn.Flatten(1, 2), layer, nn.Flatten(), nn.Linear(256, 10))

class Idle(nn.Module):
    def __init__(self):
        super().__init__()
        self.fixed = nn.Linear(256, 256).requires_grad_(False)
        self.cut, self.used = nn.Linear(256, 8), nn.Linear(8, 8)
        self.out, self.auxiliary = nn.Linear(8, 10), nn.Linear(8, 10)
    def forward(self, x):
        return self.out(self.used(self.cut(self.fixed(x.flatten(1))).detach()))

class Cosine(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.centres = nn.Linear(256, 8), nn.Parameter(torch.randn(8, 10))
    def forward(self, x):
        return self.fc(x.flatten(1)) @ self.centres

def few(parameters, lr):
    return torch.optim.SGD(parameters[2:4], lr)

def averaging(model, weak, strong, labels):
    model.teacher.weight.data.lerp_(model.student.weight.data, 0.5)
    return (model(strong) - model.teacher(weak.flatten(1)) + 1).square().mean()

def meddling(model, weak, strong, labels):
    next(model.parameters()).data += 1
    return model(weak).square().mean()
"""
HARSH = {"attack": "gaussian", "client_compression": "sparsify", "rounds": 2}
HARSH |= {"diagnostics": "diversity+gradient-diversity+divergence+edge-accuracy+snapshots"}


@pytest.fixture(autouse=True)
def _nets():
    Path("nets.py").write_text(NETS)


def changed(run, **settings):
    start = weights_of(tiny_experiment(**settings).new_model())
    end = load_file(run.path / "model.safetensors")
    assert start.keys() == end.keys()
    return {name: end[name] for name in end if not np.array_equal(start[name], end[name])}


@pytest.mark.parametrize(
    ("model", "trainable", "count"),
    [
        ("nets.py:frozen", "all", 2),
        ("nets.py:frozen", "2.bias+0.1", 9),
        ("cnn,norm=batch", "head", 2),
        ("cnn,norm=static-batch", "head", 2),
        ("nets.py:frozen", "lora,rank=2,parts=0.0", 6),
    ],
)
def test_only_what_is_trained_changes_and_travels(model, trainable, count):
    run = tiny_run(model=model, trainable=trainable, **HARSH)
    moved = changed(run, model=model, trainable=trainable)
    assert len(moved) == count
    size, sent = sum(array.nbytes for array in moved.values()), run.metrics[0]["bytes"]
    assert (sent["cloud_to_edge"], sent["edge_to_cloud"]) == (2 * size, 2 * size)
    assert sent["edge_to_client"] == 8 * size


@pytest.mark.parametrize(
    ("trainable", "words"),
    [
        ("fc", "no part 'fc'. Use all, head or lora, or join by \\+ any of 0, 2"),
        ("0.9", "any of 0.0, 0.1"),
        ("lora,rank=0", "rank must be"),
        ("lora,parts=2", "no linear or convolutional layer"),
    ],
)
def test_a_part_that_is_not_there_is_refused(trainable, words):
    with pytest.raises(InputError, match=words):
        tiny_run(model="nets.py:frozen", trainable=trainable)


@pytest.mark.parametrize(
    "layer", [nn.Linear(8, 4), nn.Conv2d(3, 4, 3, 2, 1), nn.Conv2d(3, 4, 3), Conv2dSame(3, 4, 3, 2)]
)
def test_an_adapter_adds_b_times_a_to_the_weight(layer):
    x = torch.rand(2, 3, 8, 8)
    before = layer(x)
    merged = copy.deepcopy(layer)
    lora.adapt(layer, "layer", 2)
    assert torch.equal(layer(x), before)
    nn.init.normal_(layer.lora_b)
    merged.weight.data += torch.tensordot(layer.lora_b, layer.lora_a, 1)
    assert torch.allclose(layer(x), merged(x), atol=1e-5)
    assert layer.state_dict().keys() == merged.state_dict().keys() | {"lora_a", "lora_b"}


@pytest.mark.parametrize(
    ("model", "parts"),
    [("nets.py:Reading", "conv/hidden"), ("nets.py:attending", "2.linear1/2.linear2")],
)
@pytest.mark.parametrize("method", ["supervised", "fl2,threshold=0"])
def test_an_adapter_trains_where_the_model_reads_the_layers_weight(model, parts, method):
    run = tiny_run(model=model, trainable=f"lora,rank=2,parts={parts}", method=method, rounds=1)
    weights = load_file(run.path / "model.safetensors")
    assert all(weights[f"{part}.lora_b"].any() for part in parts.split("/"))
    trained = SavedModel(run.path, None, "cpu")
    assert evaluate(trained, {})["loss"] == pytest.approx(run.summary["loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("trainable", "words"),
    [
        ("head", "the head would never change.*'auxiliary.weight'"),
        ("out+cut", "cut would never change"),
        ("lora,parts=cut+out", "LoRA in cut would never change"),
    ],
)
def test_a_named_part_that_would_never_change_is_refused(trainable, words):
    with pytest.raises(InputError, match=f"{words}|no gradient.*auxiliary.weight"):
        tiny_run(model="nets.py:Idle", trainable=trainable)


@pytest.mark.parametrize(
    ("changes", "trained", "idle"),
    [({}, "used, out", "cut, auxiliary"), ({"optimizer": "nets.py:few"}, "used", "cut, out, aux")],
)
def test_what_does_not_train_is_not_listed_as_trained(changes, trained, idle, capsys):
    run = tiny_run(model="nets.py:Idle", rounds=1, quiet=False, **changes)
    shown = capsys.readouterr()
    assert f"Trained: {trained}\n" in shown.out
    assert f"a trial did not train {idle}" in shown.err
    moved = {name.partition(".")[0] for name in changed(run, model="nets.py:Idle")}
    assert moved == set(trained.split(", "))


def test_lora_without_a_head_says_how_to_name_one_and_that_works():
    with pytest.raises(InputError, match=r"as in lora\+fc"):
        tiny_run(model="nets.py:Cosine", trainable="lora")
    settings = {"model": "nets.py:Cosine", "trainable": "lora+centres"}
    assert changed(tiny_run(**settings, rounds=1), **settings).keys() == {"centres", "fc.lora_b"}


def test_a_run_that_sent_whole_models_resumes_so_with_its_momentum():
    tiny_run(model="nets.py:frozen", send_frozen="yes", rounds=3, out="a")
    shutil.copytree("a", "b")
    config = tomllib.loads(Path("b/config.toml").read_text())
    new = ("format", "send-frozen", "trainable", "resize", "optimizer")
    Path("b/config.toml").write_text(tomli_w.dumps({k: config[k] for k in config if k not in new}))
    Path("b/checkpoints/round-000003.safetensors").unlink()
    assert Checkpoints(Path("b/checkpoints")).load(2).memory["momentum"].any()
    fedflower.resume("b", quiet=True)
    assert model_bytes("a") == model_bytes("b")


def test_a_teacher_that_the_method_averages_travels():
    settings = {"model": "nets.py:Teacher"}
    moved = changed(tiny_run(**settings, method="nets.py:averaging"), **settings)
    assert moved.keys() == {"student.weight", "student.bias", "teacher.weight"}


def test_a_method_may_not_change_what_trainable_froze():
    with pytest.raises(RunError, match="changed the frozen tensor"):
        tiny_run(trainable="head", method="nets.py:meddling")


@pytest.mark.parametrize("trainable", ["all", "lora"])
def test_predict_does_without_the_file_that_a_plugin_loaded(trainable):
    body = tiny_experiment(model="nets.py:frozen").new_model()[0]
    torch.save(body.state_dict(), "body.pt")
    run = tiny_run(model="nets.py:loaded", trainable=trainable, rounds=1, out="a")
    assert not (tiny_run(model="nets.py:frozen", rounds=1).path / "model.pt2").exists()
    nn.init.ones_(body[0].weight)
    torch.save(body.state_dict(), "body.pt")
    with pytest.raises(InputError, match="not the one that the run was trained with"):
        fedflower.resume("a", rounds=2, quiet=True)
    Path("body.pt").unlink()
    trained = SavedModel("a", None, "cpu")
    assert evaluate(trained, {})["loss"] == pytest.approx(run.summary["loss"], abs=1e-5)
    assert trained.logits(np.zeros((1, 1, 16, 16), np.uint8)).shape == (1, 10)


def test_the_backbone_sees_each_image_once_even_across_runs(monkeypatch):
    seen, compute = [], FrozenFeatures._computed
    monkeypatch.setattr(
        FrozenFeatures, "_computed", lambda own, x: (seen.append(len(x)), compute(own, x))[1]
    )
    settings = {"model": "nets.py:frozen", "augment": "none", "fraction_train": 1}
    kept, probes = tiny_run(**settings), 2 * 16
    assert sum(seen) == 1797 + probes
    assert model_bytes(tiny_run(**settings).path) == model_bytes(kept.path)
    assert sum(seen) == 1797 + 2 * probes
    whole = tiny_run(**settings, send_frozen="yes")
    assert kept.summary["loss"] == pytest.approx(whole.summary["loss"], rel=1e-3)


@pytest.mark.parametrize("model", ["resnet9", "timm,name=test_vit,weights=none"])
def test_an_images_features_do_not_depend_on_its_batch_or_on_the_cache(model, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", "file")  # so nothing can be kept
    size = {"image_size": 32} if "timm" in model else {}
    setup = tiny_experiment(model=model, trainable="head", **size)
    pipeline, images = Learner(setup, is_client=False).evaluation, setup.dataset.train.images[:40]
    assert torch.equal(
        pipeline.samples(images, threads=3)[[39, 5, 18]],
        pipeline.samples(images[[39, 5, 18]], threads=1),
    )


def test_random_views_and_dropout_go_through_the_whole_model():
    for settings in ({"model": "mlp"}, {"model": "lenet", "augment": "none"}):
        learner = Learner(tiny_experiment(trainable="head", **settings), is_client=False)
        assert learner.training.model is learner.model is not learner.evaluation.model

"""Models as they really are: each trains, evaluates and predicts, or is refused with a remedy."""

from pathlib import Path

import pytest
import torch
from PIL import Image

import fedflower
from fedflower import InputError
from fedflower.experiment.evaluation import evaluate
from fedflower.learning.models.plugins import model_plugin
from fedflower.runs.model import SavedModel
from fedflower.runs.onnx_export import to_onnx
from tests.helpers import model_bytes, tiny_run

NET = """
import types, torch
from torch import nn

class Net(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(256), nn.Linear(256, classes)
        {setup}

    def forward(self, x):
        features = self.norm(x.flatten(1))
        logits = self.head(features)
        return {output}
"""


def run(output="logits", setup="pass", **changes):
    name = f"net{abs(hash((output, setup)))}.py"
    Path(name).write_text(NET.format(output=output, setup=setup))
    return tiny_run(model=f"{name}:Net", **{"rounds": 1, "pretrain_steps": 2} | changes)


@pytest.mark.parametrize(
    ("output", "method"),
    [
        ("{'features': features, 'logits': logits}", "alternate,threshold=0,mix=1"),
        ("types.SimpleNamespace(logits=logits)", "consistency,threshold=0"),
        ("(logits, features) if self.training else logits", "self-training,threshold=0"),
        ("[logits]", "supervised"),
    ],
)
def test_logits_inside_an_output_give_the_same_model_and_predict(output, method):
    wrapped = run(output, method=method)
    assert model_bytes(wrapped.path) == model_bytes(run(method=method).path)
    trained = SavedModel(wrapped.path, None, "cpu")
    assert evaluate(trained, {})["accuracy"] == wrapped.accuracy
    Image.new("L", (16, 16)).save("black.png")
    [(_, name, *_)] = trained.predict([Path("black.png")])
    assert name in wrapped.summary["classes"]


def test_a_method_of_ones_own_gets_the_whole_output():
    Path("own.py").write_text(
        "def loss(model, weak, strong, labels):\n"
        "    features, logits = model(weak)\n"
        "    return features.square().mean() + logits.square().mean()\n"
        "loss.supervised = True\n"
    )
    done = run("(features, logits) if self.training else logits", method="own.py:loss")
    assert done.metrics[0]["dropped"] == []


@pytest.mark.parametrize(
    ("output", "setup", "words"),
    [
        ("{'scores': logits}", "pass", "returned a dict.*wrap it"),
        (
            "(features, logits) if self.training else logits",
            "pass",
            r"training mode it returned \(2, 256",
        ),
        ("logits.detach()", "pass", "no gradient"),
        ("logits.exp().add_(1)", "pass", "in a training step.*inplace"),
        ("logits", "self.half_ = nn.Linear(1, 1).bfloat16()", "'half_.weight'.*bfloat16.*float32"),
        ("logits", "self.bfloat16()", r"model.float\(\)"),
        ("logits", "self.register_buffer('z', torch.ones(1) * 1j)", "complex.*view_as_real"),
        ("logits", "self.register_buffer('z', torch.eye(2).to_sparse())", "sparse.*dense"),
        ("logits", "self.spare = nn.LazyLinear(2)", "lazy layer"),
        ("logits", "type(self).get_extra_state = lambda _: {'a': 1}", "a dict.*only tensors"),
        ("logits.softmax(1)", "pass", "Remove its final softmax"),
        ("logits.view(2, -1)", "pass", r"for 3 image.* returned \(2, 15\)"),
        ("logits + x.flatten(1)[:, :10].log()", "pass", "NaN or infinite"),
        ("self.head(nn.functional.dropout(features, 0.5))", "pass", "training=self.training"),
        ("logits + torch.randn_like(logits)", "pass", "differently each time"),
        ("logits * (1 + torch.rand(()))", "pass", "differently each time"),
        ("logits + torch.rand(10, generator=self.g)", "self.g = torch.Generator()", "each time"),
        ("logits - logits.mean(0)", "pass", "depends on the other images"),
        ("logits", "self.norm = nn.BatchNorm1d(256, track_running_stats=False)", "other images"),
        ("self.more[0](logits)", "self.more = [nn.Linear(10, 10)]", "built again.*ModuleList"),
        ("logits @ self.mix", "self.mix = torch.randn(10, 10)", "built again.*persistent buffer"),
        ("logits", "type(self).train = lambda self, mode=True: None", "must return self"),
        (
            "logits + self.seen.add_(1)",
            "self.register_buffer('seen', torch.zeros(1))",
            "evaluation changes 'seen'.*only if self.training",
        ),
        ("logits", "self.spare = nn.Linear(1, 1, device='meta')", "meta device"),
        ("logits", "self.low = nn.Parameter(torch.tensor(-torch.inf))", "'low' holds NaN or inf"),
        (
            "[logits, setattr(self, 'best', self.best.minimum(logits.min().detach()) "
            "if self.training else self.best)]",
            "self.register_buffer('best', torch.tensor(torch.inf))",
            "'best' holds NaN or infinity and changes",
        ),
        (
            "[logits, setattr(self, 'queue', torch.cat([self.queue, logits.detach()]))]",
            "self.register_buffer('queue', torch.zeros(0, 10))",
            "'queue' in its state_dict .* changes its shape",
        ),
        (
            "logits + (setattr(self, 'mean', self.mean / 2 + logits.mean()) or self.mean)",
            "self.register_buffer('mean', torch.tensor(0.0))",
            "in a training step.*a second time",
        ),
    ],
)
def test_what_cannot_train_is_refused_before_anything_is_written(output, setup, words):
    with pytest.raises(InputError, match=words):
        run(output, setup, out="a")
    assert not Path("a").exists()


UNUSUAL = """
import torch
from torch import nn

def plain():
    return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(256), nn.Dropout(0.1), nn.Linear(256, 10))

def with_buffer(value):
    model = plain()
    model.register_buffer("extra", value)
    return model

class Squeezing(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, 4, 16), nn.Linear(4, 10)
    def forward(self, x):
        return self.head(self.conv(x).squeeze()).log_softmax(dim=1)

class Drawing(Squeezing):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x) / 1e3 if self.training else x)

class Sparse(nn.EmbeddingBag):
    def __init__(self):
        super().__init__(4, 10, sparse=True)
    def forward(self, x):
        return super().forward(x.flatten(1).clamp(0, 3).long())

def tied():
    shared = nn.Linear(10, 10)
    return nn.Sequential(plain(), shared, shared)

BACKBONE = nn.Linear(256, 8)
sharing = lambda: nn.Sequential(nn.Flatten(), BACKBONE, nn.Linear(8, 10))
scripted = lambda: torch.jit.script(plain())
traced = lambda: torch.jit.trace(plain().eval(), torch.zeros(2, 1, 16, 16))
symbolic = lambda: torch.fx.symbolic_trace(plain())
parallel = lambda: nn.DataParallel(plain())
spectral = lambda: nn.Sequential(plain(), nn.utils.spectral_norm(nn.Linear(10, 10)))
normed = lambda: nn.Sequential(plain(), nn.utils.weight_norm(nn.Linear(10, 10)))
masked = lambda: with_buffer(nn.Transformer.generate_square_subsequent_mask(4))
unknown = lambda: with_buffer(torch.tensor(torch.nan))
boolean = lambda: with_buffer(torch.eye(3, dtype=torch.bool))
empty = lambda: with_buffer(torch.zeros(0))
expanded = lambda: with_buffer(torch.arange(4).expand(2, 4))
instance = plain()
needy = lambda depth, width, classes: plain()
"""


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "name",
    [
        *("Squeezing", "Drawing", "tied", "sharing", "scripted", "traced", "symbolic", "parallel"),
        *("spectral", "normed", "masked", "unknown", "boolean", "empty", "expanded", "Sparse"),
    ],
)
def test_an_unusual_model_trains_resumes_evaluates_and_predicts_one_image(name):
    Path("unusual.py").write_text(UNUSUAL)
    settings = {"method": "supervised", "clients": 2, "lr_schedule": "constant"}
    tiny_run(model=f"unusual.py:{name}", rounds=1, out="a", **settings)
    done = fedflower.resume("a", rounds=2, quiet=True)
    assert [line["dropped"] for line in done.metrics] == [[], []]
    assert evaluate(SavedModel("a", None, "cpu"), {})["loss"] == pytest.approx(
        done.summary["loss"], abs=0.01
    )
    images, model = torch.rand(3, 1, 16, 16), done.model()
    torch.testing.assert_close(model(images[:1]), model(images)[:1], atol=0.01, rtol=0)
    Image.new("L", (16, 16)).save("black.png")
    assert done.predict(["black.png"])[0].label in done.summary["classes"]


def test_a_mask_of_infinities_stays_out_of_messages_that_hold_frozen_tensors():
    Path("unusual.py").write_text(UNUSUAL)
    done = tiny_run(model="unusual.py:masked", send_frozen="yes", rounds=1)
    assert done.model().model.extra.isinf().sum() == 6


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("instance", {}, "a model already.*Name its class"),
        ("needy", {}, "Add ,depth=VALUE"),
        ("Squeezing", {"batch_size": 1}, "on 1 image.*batch-size of 2 or more"),
        ("plain", {"batch_size": 1}, "build it with GroupNorm"),
    ],
)
def test_a_model_that_does_not_fit_its_settings_is_refused(name, changes, words):
    Path("unusual.py").write_text(UNUSUAL)
    with pytest.raises(InputError, match=words):
        tiny_run(model=f"unusual.py:{name}", **changes)


def test_a_run_that_has_begun_goes_on_whatever_the_rehearsal_finds(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("fedflower.server.trainer.rehearse", lambda _: set())
        begun = run("logits.softmax(1)")
    assert len(fedflower.resume(begun.path, rounds=2, quiet=True).metrics) == 2


def test_a_model_that_squeezes_is_exported_for_one_image_too():
    onnxruntime = pytest.importorskip("onnxruntime", reason="it needs the onnx extra")
    Path("unusual.py").write_text(UNUSUAL)
    done, image = tiny_run(model="unusual.py:Squeezing", rounds=1), torch.rand(1, 1, 16, 16)
    content = to_onnx(SavedModel(done.path, None, "cpu"))
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    [exported] = session.run(None, {"images": image.numpy()})
    torch.testing.assert_close(torch.from_numpy(exported), done.model()(image))


@pytest.mark.parametrize(("layer", "is_channels_last"), [("nn.Flatten", True), ("Mine", False)])
def test_only_torchs_own_layers_get_channels_last_images(layer, is_channels_last):
    Path(f"layout_{is_channels_last}.py").write_text(
        "from torch import nn\n"
        "class Mine(nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x.view(len(x), -1)\n"
        "def net():\n"
        f"    return nn.Sequential(nn.Conv2d(3, 2, 3), {layer}(), nn.Linear(8, 5))\n"
    )
    model, seen = model_plugin(f"layout_{is_channels_last}.py:net", (3, 4, 4), 5), []
    model[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].is_contiguous()))
    model(torch.zeros(2, 3, 4, 4).contiguous(memory_format=torch.channels_last))
    assert seen == [not is_channels_last]

"""Models as they really are: each trains, evaluates and predicts, or is refused with a remedy."""

from pathlib import Path

import pytest
from PIL import Image

from fedflower import InputError
from fedflower.experiment.evaluation import evaluate
from fedflower.runs.model import SavedModel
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
    return tiny_run(model=f"{name}:Net", rounds=1, pretrain_steps=2, **changes)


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
    ],
)
def test_what_cannot_train_is_refused_before_anything_is_written(output, setup, words):
    with pytest.raises(InputError, match=words):
        run(output, setup, out="a")
    assert not Path("a").exists()

import numpy as np
import pytest
import torch
from torch import nn

from fedflower import InputError
from fedflower.learning.augment.views import RandomViews
from fedflower.learning.models import MODELS, build_model
from fedflower.learning.models.norms import FilterResponseNorm, calibrate, layer_kinds, norm_layer
from tests.helpers import tiny_run

CPU = torch.device("cpu")
NORMS = ["batch", "static-batch", "group", "filter-response"]


@pytest.mark.parametrize(
    ("spec", "shape", "classes", "size"),
    [
        ("logistic", (1, 28, 28), 10, 7_850),
        ("mlp", (1, 28, 28), 47, 785 * 500 + 501 * 500 + 501 * 47),
        ("lenet", (1, 28, 28), 10, 21_840),
        ("emnist-cnn", (1, 28, 28), 47, 320 + 18_496 + 9217 * 128 + 129 * 47),
        ("cifar-cnn", (3, 32, 32), 10, 5_852_170),
        ("resnet9", (3, 32, 32), 10, 6_573_130),
        ("resnet18", (3, 32, 32), 10, 11_173_962),
        ("wrn28,width=2", (3, 32, 32), 10, 1_467_610),
    ],
)
def test_models_have_their_known_sizes(spec, shape, classes, size):
    assert sum(p.numel() for p in build_model(spec, shape, classes, CPU).parameters()) == size


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("shape", "classes"), [((1, 28, 28), 47), ((4, 17, 23), 2)])
def test_every_model_takes_every_view_of_any_shape(name, shape, classes):
    images, rng = torch.full((2, *shape), 99, dtype=torch.uint8), np.random.default_rng(0)
    views = RandomViews((0.1,) * shape[0], (0.3,) * shape[0], mirror=False)
    batch = torch.cat([views.weak(images, rng), views.strong(images, rng)])
    logits = build_model(name, shape, classes, CPU)(batch)
    assert logits.shape == (4, classes)
    assert logits.isfinite().all()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("name", ["cnn", "cifar-cnn", "resnet9", "resnet18", "wrn28,width=1"])
def test_every_norm_fits_and_is_recognised_by_type(name, norm):
    model = build_model(f"{name},norm={norm}", (3, 8, 8), 5, CPU)
    model(torch.rand(2, 3, 8, 8)).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    layers = [layer for layer in model.modules() if type(layer) is type(norm_layer(norm, 1))]
    expected = sum(len(list(layer.parameters())) for layer in layers)
    assert list(layer_kinds(model).values()).count("norm") == expected > 0


def test_filter_response_by_hand():
    # The mean square of (1, -7) is 25, so they become 0.2 and -1.4, which the threshold lifts.
    layer = FilterResponseNorm(1)
    layer.threshold.data.fill_(-1)
    assert layer(torch.tensor([[[[1.0, -7.0]]]])).flatten().tolist() == pytest.approx([0.2, -1])


def test_static_batch_norm_tracks_nothing_until_it_is_calibrated():
    model = nn.Sequential(nn.Dropout(0.5), norm_layer("static-batch", 1))
    batches = [torch.tensor(values).view(-1, 1, 1, 1) for values in ([0.0, 2.0], [3.0, 7.0])]
    assert model[1](batches[1]).flatten().tolist() == pytest.approx([-1, 1], abs=1e-4)
    assert (model[1].running_mean, model[1].running_var) == (0, 1)
    for _ in range(2):  # the batches' means are 1 and 5, and their variances 2 and 8
        calibrate(model, batches)
        assert (model[1].running_mean, model[1].running_var) == (3, 5)


@pytest.mark.parametrize(
    ("key", "spec", "words"),
    [
        ("model", "cnn,depth=1000000000", "depth from 1 to 10"),
        ("model", f"cnn,width={10**30}", "width must be from 1 to 65,536"),
        ("model", "cnn,width=60000", "the limit is 500,000,000"),
        ("model", "mlp,hidden=60000/60000", "3,616,080,010 parameters"),
        ("model", "mlp,hidden=" + "1/" * 100 + "1", "at most 100 widths"),
        ("model", "wrn28,width=1000", "from 1 to 32"),
        ("trainable", "lora,rank=1000000", "from 1 to 1024"),
        ("augment", "standard,operations=1000000000", "from 0 to 100"),
        ("method", "alternate,mix=1e308", "to 1000"),
        ("method", "fl2,rho=1e308", "to 1000"),
        ("method", "gaussian-mixture,temperature=1e-300", "from 1e-12"),
        ("optimizer", "adamw,eps=1e-300", "from 1e-30"),
        ("lr_schedule", "ssfl-cosine,c=1e308", "at most 1000"),
    ],
)
def test_an_option_past_its_limit_is_refused(key, spec, words):
    with pytest.raises(InputError, match=words):
        tiny_run(**{key: spec})


def test_too_many_features_for_a_covariance_are_refused():
    with pytest.raises(InputError, match="9,000 inputs, and the limit is 8,192"):
        tiny_run(model="mlp,hidden=9000", trainable="head", method="gaussian-mixture")

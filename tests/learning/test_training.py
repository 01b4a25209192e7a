import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fedflower.learning.augment.views import RandomViews, Views
from fedflower.learning.devices import load_weights, weights_of
from fedflower.learning.evaluation import evaluate
from fedflower.learning.models.small import cnn
from fedflower.learning.objectives import CrossEntropy
from fedflower.learning.training import Recipe, batches, train
from fedflower.methods.base import LocalData
from fedflower.methods.semifl import SemiFL
from strategies import HierarchicalStrategy, Mean, Median, TrimmedMean, WeightedMean
from tests.learning.clients import model_on, objective_for, recipe
from tests.strategies.nodes import grid_of, record

PLAIN = Views((0.0,), (1.0,), mirror=False)


def pixels(*values):
    return torch.tensor(values, dtype=torch.uint8).view(-1, 1, 1, 1)


def linear(*weights):
    model = nn.Sequential(nn.Flatten(), nn.Linear(1, len(weights), bias=False))
    load_weights(model, {"1.weight": np.array(weights, np.float32)[:, None]})
    return model


def rng():
    return np.random.default_rng(0)


def test_one_step_by_hand():
    # Equal logits give p = (0.5, 0.5), so the gradient for class 0 on x = 1 is (-0.5, 0.5).
    model, objective = linear(0, 0), CrossEntropy(pixels(255), torch.tensor([0]), PLAIN.weak)
    metrics = train(model, objective, Recipe(steps=1, batch_size=4, lr=0.2), rng(), lambda _: 0.5)
    np.testing.assert_allclose(weights_of(model)["1.weight"], [[0.05], [-0.05]])
    assert metrics == {"steps": 1, "loss": pytest.approx(np.log(2))}


def test_the_proximal_term_by_hand():
    # The first step, at w0, feels no pull and ends at (0.1, -0.1). The second adds
    # mu/2 * 0.02 to its loss, and -lr * mu * (0.1, -0.1) to the weights.
    def trained(mu):
        model, objective = linear(1, 1), CrossEntropy(pixels(255), torch.tensor([0]), PLAIN.weak)
        how = Recipe(steps=2, batch_size=1, lr=0.2, proximal_mu=mu)
        return train(model, objective, how, rng())["loss"], weights_of(model)["1.weight"]

    (free_loss, free), (held_loss, held) = trained(0), trained(3)
    np.testing.assert_allclose(held - free, [[-0.06], [0.06]], atol=1e-6)
    assert held_loss - free_loss == pytest.approx(0.03 / 2, abs=1e-6)


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_steps_equal_torchs_optimiser_bit_for_bit(momentum):
    ours = model_on("cpu")
    ours.conv1.bias.requires_grad_(False)
    ours.unused = nn.Parameter(torch.ones(1))
    theirs, objective, draws = copy.deepcopy(ours), objective_for(ours, "supervised", rng()), rng()
    train(ours, objective, recipe(momentum=momentum, clip_norm=1), rng())
    optimiser = torch.optim.SGD(theirs.parameters(), 0.02, momentum, 0, 1e-3, momentum > 0)
    draws.integers(2**63)  # the seed for dropout
    for batch in batches(objective, 4, 16, draws):
        optimiser.zero_grad()
        objective.loss(theirs, batch).backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 1)
        optimiser.step()
    np.testing.assert_equal(weights_of(ours), weights_of(theirs))


def test_training_does_not_import_torchs_compiler():
    code = """
import sys, numpy
from tests.learning.clients import *
from fedflower.learning.training import train
model, rng = model_on("cpu"), numpy.random.default_rng(0)
train(model, objective_for(model, "alternate,threshold=0", rng), recipe(), rng)
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("auto", torch.float32), ("float32", torch.float32), ("bfloat16", torch.bfloat16)],
)
def test_precision_on_a_cpu(precision, dtype):
    model, seen = model_on("cpu"), set()
    before = weights_of(model)["conv1.weight"]
    model.register_forward_hook(lambda _, __, logits: seen.add(logits.dtype))
    objective = objective_for(model, "self-training,threshold=0", rng())
    train(model, objective, recipe(steps=1, weight_decay=0, precision=precision), rng())
    after = weights_of(model)["conv1.weight"]
    assert (seen, after.dtype) == ({dtype}, np.float32)
    assert (after != before).any()


def test_batches_are_full_and_finish_a_pass_before_the_next():
    objective = CrossEntropy(pixels(*range(5)), torch.arange(5), PLAIN.weak)
    seen = [labels.tolist() for _, labels in batches(objective, 5, 3, rng())]
    assert list(map(len, seen)) == [3] * 5
    assert np.sort(np.reshape(seen, (3, 5))).tolist() == [[0, 1, 2, 3, 4]] * 3


def test_epochs_become_steps():
    recipe = Recipe(steps=None, epochs=2, batch_size=10, lr=1)
    assert [recipe.steps_for(size) for size in (0, 1, 25)] == [0, 1, 5]


def test_alternate_keeps_the_received_models_confident_pseudo_labels():
    # Class 1 has the logit 4x, so its confidence is 0.5, 0.69 and 0.98 on these images.
    data = LocalData(pixels(0, 51, 255), pixels(), torch.zeros(0))
    objective = SemiFL(threshold=0.95).objective(linear(0, 4), data, PLAIN, rng())
    assert (objective.images.flatten().tolist(), objective.labels.tolist()) == ([255], [1])
    assert objective.metrics() == {"accepted": 1 / 3}


def test_an_evaluation_by_hand():
    result = evaluate(torch.eye(3)[[0, 1, 1, 1]], torch.tensor([0, 0, 1, 1]))
    assert (result.accuracy, result.per_class) == (0.75, [0.5, 1.0, None])


def test_cnn_has_group_norm():
    assert any(isinstance(layer, nn.GroupNorm) for layer in cnn((1, 28, 28), 10).modules())


@pytest.mark.parametrize("rule", [WeightedMean(), Mean(), Median(), TrimmedMean(count=1)], ids=repr)
def test_batch_norm_counters_come_back_loadable(rule):
    def reply(k, arrays, config):
        return arrays | {"num_batches_tracked": np.array((3, 4, 8)[k])}, k + 1

    norm = nn.BatchNorm2d(2)
    strategy = HierarchicalStrategy(1, edge_rule=rule)
    state = strategy.start(grid_of(3, reply), record(**weights_of(norm)), 1).arrays
    counter = state["num_batches_tracked"].numpy()
    assert (counter.shape, counter.dtype) == ((), np.int64)
    norm.load_state_dict(state.to_torch_state_dict(), strict=True)
    assert norm.num_batches_tracked == 4


def test_strong_views_stay_on_the_images_device():
    images = torch.zeros(200, 3, 16, 16, dtype=torch.uint8, device="meta")
    assert RandomViews((0.5,) * 3, (0.2,) * 3, True).strong(images, rng()).is_meta

"""Steps without autograd equal those with it, and are taken only where they can."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

from fedflower.learning.augment.views import Views
from fedflower.learning.dense import DenseStack, dense_parameters, stacks_exactly
from fedflower.learning.devices import weights_of
from fedflower.learning.kept_classes import KEPT_CLASSES
from fedflower.learning.objectives import CrossEntropy
from fedflower.learning.optimizers import AdamW, StepOptions
from fedflower.learning.training import Recipe, train


def mlp(bias=True):
    torch.manual_seed(0)
    hidden = nn.Sequential(nn.Linear(12, 7, bias), nn.ReLU(), nn.Linear(7, 7, bias))
    return nn.Sequential(nn.Flatten(), hidden, nn.ReLU(inplace=True), nn.Linear(7, 4, bias))


def trains_as_autograd_does(model, monkeypatch, **options):
    """Compare six steps, and return whether the quicker ones were taken."""
    images = torch.from_numpy(np.random.default_rng(0).integers(256, size=(9, 3, 2, 2)))
    objective = CrossEntropy(images, torch.arange(9) % 3, Views((0.5,), (0.2,), False).weak)
    recipe, twin = Recipe(steps=6, batch_size=5, lr=0.1, classes=4, **options), copy.deepcopy(model)
    usual = dataclasses.replace(recipe, needs_autograd=True)
    expected = train(twin, objective, usual, np.random.default_rng(0), lambda done: 1 - done)
    calls, backward = [], torch.autograd.backward
    monkeypatch.setattr(torch.autograd, "backward", lambda x: calls.append(backward(x)))
    metrics = train(model, objective, recipe, np.random.default_rng(0), lambda done: 1 - done)
    assert metrics == pytest.approx(expected)
    for name, array in weights_of(twin).items():
        np.testing.assert_allclose(weights_of(model)[name], array, atol=1e-5)
    return not calls


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.3},
        {"clip_norm": 0.2},
        {"momentum": 0.9, "weight_decay": 0.3, "clip_norm": 0.2},
        {"optimizer": AdamW(backbone=0.1), "weight_decay": 0.3},
    ],
)
def test_a_dense_network_needs_no_autograd(bias, options, monkeypatch):
    assert trains_as_autograd_does(mlp(bias), monkeypatch, **options)


@pytest.mark.parametrize("options", [{"proximal_mu": 1.0}, {"precision": "bfloat16"}])
def test_another_loss_or_precision_takes_autograd(options, monkeypatch):
    assert not trains_as_autograd_does(mlp(), monkeypatch, **options)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, KEPT_CLASSES, 1),
        lambda model: model[1][0].bias.requires_grad_(False),
        lambda model: model[1].register_forward_hook(lambda _layer, _x, y: 2 * y),
        lambda model: model[3].register_forward_pre_hook(lambda _layer, x: 2 * x[0]),
        lambda model: model[1].extend([nn.ReLU(), model[1][2]]),
        lambda model: model[1].__setitem__(1, nn.Tanh()),
        lambda model: model[1].__delitem__(1),
        lambda model: model.__setitem__(3, Doubled(7, 4)),
        lambda model: model.append(nn.ReLU()),
    ],
)
def test_any_other_model_takes_autograd(change, monkeypatch):
    change(model := mlp())
    assert not trains_as_autograd_does(model, monkeypatch)


def test_a_hook_on_a_gradient_takes_autograd():
    model = mlp()
    assert dense_parameters(model, input_dims=4)
    model[3].weight.register_hook(torch.zeros_like)
    assert not dense_parameters(model, input_dims=4)


def test_a_linear_layer_counts_only_on_flat_inputs():
    head = nn.Sequential(nn.Sequential(nn.Linear(4, 2)))
    assert dense_parameters(head, input_dims=2)
    assert not dense_parameters(head, input_dims=4)
    assert not dense_parameters(nn.Sequential(nn.Flatten(2), head), input_dims=4)


SHAPES = tuple(each.shape for each in mlp().parameters())
OPTIONS = [StepOptions(0, 0.1, 0, 0), StepOptions(0.9, 0.1, 0.3, 0)]


@pytest.mark.parametrize("options", OPTIONS)
def test_each_network_of_a_stack_learns_from_its_own_batches_alone(options):
    start = [each.detach() for each in mlp().parameters()]
    images, labels = torch.randn(3, 4, 5, 12), torch.randint(4, (3, 4, 5))
    images[:, 1] *= 0.01  # so that the networks' gradients are clipped by different factors
    images[1, 3] = torch.nan
    stack = DenseStack.of_copies(start, 4)
    step = stack.sgd(options)
    losses = [step(batch, 0.1) for batch in zip(images, labels, strict=True)]
    for k in range(3):
        model = mlp()
        given = {"momentum": options.momentum, "nesterov": bool(options.momentum)}
        optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1, **given)
        for x, y, found in zip(images[:, k], labels[:, k], losses, strict=True):
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(x), y)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), options.clip_norm or torch.inf)
            optimizer.step()
            assert found[k].item() == pytest.approx(loss.item(), rel=1e-5)
        torch.testing.assert_close([each[k] for each in stack.parameters], [*model.parameters()])
    assert stack.parameters[0][3].isnan().any()
    torch.testing.assert_close(start, [*mlp().parameters()])


@pytest.mark.parametrize("options", OPTIONS)
def test_a_kernel_whose_last_bit_depends_on_the_stack_is_found(options, monkeypatch):
    def product(a, b):
        return torch.stack([x.clone() @ y.clone() for x, y in zip(a, b, strict=True)])

    def reversed_in_a_stack(a, b):
        return product(a, b) if len(a) == 1 else product(a.flip(2), b.flip(1))

    monkeypatch.setattr(torch, "bmm", product)
    assert stacks_exactly.__wrapped__(SHAPES, 2, 4, options)
    monkeypatch.setattr(torch, "bmm", reversed_in_a_stack)
    assert not stacks_exactly.__wrapped__(SHAPES, 2, 4, options)


@pytest.mark.parametrize("inputs", [3, 12, 17, 64])
def test_the_trial_of_a_stack_reaches_the_first_layer_of_a_narrow_network(inputs, monkeypatch):
    def differs_in_the_first_layer(a, b):
        exact = torch.stack([x.clone() @ y.clone() for x, y in zip(a, b, strict=True)])
        return exact * 1.001 if len(a) > 1 and a.shape[1:] == (4, inputs) else exact

    monkeypatch.setattr(torch, "bmm", differs_in_the_first_layer)
    shapes = tuple(map(torch.Size, [(1, inputs), (1,), (1, 1), (1,), (6, 1), (6,)]))
    assert not stacks_exactly.__wrapped__(shapes, 2, 4, OPTIONS[0])

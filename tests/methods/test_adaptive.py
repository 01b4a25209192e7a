"""(FL)²'s three parts, worked by hand."""

import numpy as np
import pytest
import torch
from torch import nn

from fedflower.learning.augment.views import Views
from fedflower.methods import METHODS
from fedflower.methods.adaptive import thresholds
from fedflower.methods.base import LocalData
from fedflower.methods.fl2 import perturbed

RNG = np.random.default_rng(0)
# The confidences 0.9, 0.75, 0.55 and 0.6 give tau = 0.7, and the classes' means are 0.65 and 0.35.
Q = torch.tensor([[0.9, 0.1], [0.75, 0.25], [0.55, 0.45], [0.4, 0.6]])


class Unchanged(Views):
    def plain(self, images):
        return images


def objective(name, model=None, **options):
    data = LocalData(Q.log(), Q[:0], torch.zeros(0, dtype=torch.int64))
    method = METHODS[name](**options)
    return method, method.objective(model or nn.Identity(), data, Unchanged((), (), False), RNG)


def identity_layer():
    layer = nn.Linear(2, 2)
    layer.load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    return layer


def test_the_thresholds():
    assert thresholds(Q).tolist() == pytest.approx([0.7, 0.7 * 0.35 / 0.65])


def test_a_rare_class_passes_with_less_confidence():
    method, made = objective("adaptive")
    assert [each.tolist() for each in made.pseudo_labels()] == [[0, 1, 3], [0, 0, 1]]
    assert made.metrics() == pytest.approx({"accepted": 0.75, "threshold": 0.7})
    assert method.aggregation_weight(made) == 3


@pytest.mark.parametrize("count", range(1, 40))
def test_equal_images_all_pass(count):
    q = torch.tensor([[0.7, 0.3]] * count)
    assert thresholds(q)[0] <= q[0, 0]


def test_a_less_certain_client_counts_more():
    method, made = objective("fl2")
    assert method.aggregation_weight(made) == pytest.approx(0.3)


def test_the_perturbation():
    layer = nn.Linear(1, 1)
    layer.load_state_dict({"weight": torch.tensor([[-1.99]]), "bias": torch.tensor([5.0])})
    # g = (2, 3) and M = (2, 1), so |M g| = 5 and e = 0.5 * (8, 3) / 5.
    moved = perturbed(layer, 2 * layer.weight.sum() + 3 * layer.bias.sum(), 0.5)
    assert [moved[name].item() for name in moved] == pytest.approx([-1.99 + 0.8, 5.3])


def test_the_gradient_is_that_of_three_backward_passes():
    model, nearby = identity_layer(), identity_layer()
    _, made = objective("fl2", model, threshold=0.8, rho=0.3)
    x, labels, _ = batch = made.inputs(torch.arange(3), RNG)
    made.loss(model, batch).backward()

    at_w, entropy = identity_layer(), nn.functional.cross_entropy
    nearby.load_state_dict(perturbed(at_w, entropy(at_w(x[:1]), labels[:1]), 0.3))
    entropy(at_w(x), labels).backward()
    ((Q[0] * (Q[0].log() - nearby(x[0]).log_softmax(0))).sum() / 3).backward()
    assert nearby.weight.grad.abs().min() > 1e-4
    assert torch.allclose(model.weight.grad, at_w.weight.grad + nearby.weight.grad, atol=1e-6)


def test_a_batch_without_a_sure_image_has_the_plain_loss():
    _, made = objective("fl2", model := identity_layer())
    loss = made.loss(model, made.inputs(torch.arange(3), RNG))
    assert loss.item() == pytest.approx(-np.log([0.9, 0.75, 0.6]).mean())

import numpy as np
import pytest
import torch

from fedflower.core import registry
from fedflower.learning.augment.views import Views
from fedflower.learning.kept_classes import KEPT_CLASSES
from fedflower.learning.objectives import class_loss
from fedflower.learning.training import gradient
from fedflower.methods import METHODS
from fedflower.methods.base import LocalData
from fedflower.methods.fixmatch import FixMatch
from fedflower.methods.self_training import SelfTraining
from fedflower.methods.semifl import SemiFL
from fedflower.methods.supervised import LabelsOnly
from tests.learning.clients import EVERY_METHOD, model_on, objective_for
from tests.learning.test_training import PLAIN, linear, pixels, rng


class Halving(Views):
    """The strong view is half as bright, so that it can be told from the weak one."""

    def strong(self, images, rng):
        return self.plain(images) / 2


VIEWS = Halving((0.0,), (1.0,), mirror=False)
NO_LABELS = (pixels(), torch.zeros(0, dtype=torch.long))


def entropy(margin):
    """Cross-entropy between two classes, when the right one leads by this margin."""
    return np.log1p(np.exp(-margin))


def loss_of(method, data, draws=None):
    # Class 1 leads by 4x: confident at x = 1 (0.98), not at x = 0.2 (0.69).
    model, draws = linear(0, 4), draws or rng()
    objective = method.objective(model, data, VIEWS, draws)
    inputs = objective.inputs(torch.arange(len(objective.images)), draws)
    calls = []
    model.register_forward_hook(lambda m, x, _: calls.append((m.training, len(x[0]))))
    return objective.loss(model.train(), inputs).item(), objective, calls


def test_consistency_divides_by_the_batch_and_makes_one_forward_pass():
    loss, objective, calls = loss_of(FixMatch(), LocalData(pixels(255, 51), *NO_LABELS))
    assert loss == pytest.approx(entropy(2) / 2)
    assert calls == [(True, 4)]
    assert (objective.size, objective.metrics()) == (2, {"accepted": 0.5})


def test_self_training_pseudo_labels_in_evaluation_mode_on_the_same_weak_view():
    loss, _, calls = loss_of(SelfTraining(), LocalData(pixels(255, 51), *NO_LABELS))
    assert loss == pytest.approx(entropy(4) / 2, rel=1e-4)
    assert calls == [(False, 2), (True, 2)]


def test_the_mix_loss_by_hand():
    class Draws:
        """The partner is the black image, which is not confident, and the share is 0.75."""

        def integers(self, _, size):
            return np.ones(size, int)

        def beta(self, *parameters, size):
            assert parameters == (0.75, 0.75)
            return np.full(size, 0.75)

    # The blend is x = 0.75, where class 1 leads by 3; the partner's pseudo-label is class 0.
    loss, _, calls = loss_of(SemiFL(mix=0.75), LocalData(pixels(255, 0), *NO_LABELS), Draws())
    assert loss == pytest.approx(entropy(2) + 0.75 * entropy(3) + 0.25 * entropy(-3))
    assert calls == [(True, 1), (True, 1)]


@pytest.mark.parametrize(
    ("method", "image", "unlabelled_loss", "size"),
    [
        (FixMatch(), 255, entropy(2), 2),
        (SemiFL(), 255, entropy(2), 2),
        (SemiFL(), 51, 0, 1),
        (LabelsOnly(), 255, 0, 1),
    ],
)
def test_a_clients_labels_add_their_loss_with_weight_one(method, image, unlabelled_loss, size):
    loss, objective, _ = loss_of(method, LocalData(pixels(image), pixels(255), torch.tensor([0])))
    assert loss == pytest.approx(entropy(-4) + unlabelled_loss)
    assert objective.size == size


@pytest.mark.parametrize(
    ("method", "margins"),
    [
        (LabelsOnly(), []),
        (FixMatch(), [-2]),
        (SelfTraining(), [-4]),
        (SemiFL(), [-2]),
        (SemiFL(mix=1), [-2, -4]),
    ],
)
def test_relabelling_turns_labels_and_pseudo_labels_alike(method, margins):
    # The label 0 becomes 1, which leads by 4. The pseudo-label 1 becomes 0, which trails.
    data = LocalData(pixels(255), pixels(255), torch.tensor([0]), relabel=torch.tensor([1, 0]))
    wanted = entropy(4) + sum(map(entropy, margins))
    assert loss_of(method, data)[0] == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize(("balance", "share"), [(0, 0.1), (0.5, 0.25), (1, 0.5)])
def test_balance_evens_out_the_pseudo_classes(balance, share):
    data = LocalData(pixels(*[0] * 9, 255), *NO_LABELS)
    objective = SemiFL(threshold=0, balance=balance).objective(linear(0, 4), data, PLAIN, rng())
    assert (objective.order(5000, rng()) == 9).mean() == pytest.approx(share, abs=0.02)
    assert objective.size == 10


def test_the_gradient_sums_the_batches_of_one_pass():
    data = LocalData(pixels(), pixels(*[255] * 6), torch.zeros(6, dtype=torch.long))
    model = linear(0, 0)
    result = gradient(model, LabelsOnly().objective(model, data, PLAIN, rng()), 2, rng())
    assert result["1.weight"].tolist() == [[-1.5], [1.5]]


@pytest.mark.parametrize("labelled", [0, 20])
@pytest.mark.parametrize("method", EVERY_METHOD)
def test_a_loss_function_is_the_loss_and_serves_another_client_too(method, labelled):
    model = model_on("cpu")
    one, other = (objective_for(model, method, rng(), labelled, count) for count in (30, 40))
    batch = other.inputs(torch.arange(8), rng())
    assert len({one.loss_function(), other.loss_function()}) == 1
    loss, _ = one.loss_function()(model, batch)
    torch.testing.assert_close(loss, other.loss(model, batch))


def test_a_loss_that_reads_the_device_is_never_replayed():
    model = model_on("cpu")
    assert not objective_for(model, "fl2", rng(), 0, 30).is_replayable
    assert not objective_for(model, "fl2", rng(), 20, 30).is_replayable


@pytest.mark.parametrize(
    ("alias", "spec"),
    [
        ("semifl", "alternate,mix=0.75,balance=0"),
        ("semifl,threshold=0.5,mix=1", "alternate,threshold=0.5,mix=1,balance=0"),
        ("fixmatch,threshold=0.5", "consistency,threshold=0.5"),
    ],
)
def test_the_papers_names_are_aliases(alias, spec):
    assert registry.build("method", alias, METHODS) == registry.build("method", spec, METHODS)


@pytest.mark.parametrize(("labels", "classes_in_softmax"), [([0, 1], 2), ([0, 2], 3)])
def test_a_kept_class_is_in_the_softmax_only_if_the_batch_has_it(labels, classes_in_softmax):
    model, logits = linear(0, 0), torch.zeros(2, 4, requires_grad=True)
    setattr(model, KEPT_CLASSES, 2)
    loss = class_loss(model, logits, torch.tensor(labels))
    loss.backward()
    assert loss.exp().item() == pytest.approx(classes_in_softmax)
    assert logits.grad[:, classes_in_softmax:].count_nonzero() == 0

"""The three parts of label-shift, worked by hand."""

import numpy as np
import pytest
import torch
from torch import nn

from fedflower import InputError
from fedflower.methods.base import LocalData, MethodContext
from fedflower.methods.label_shift import LabelShift
from tests.helpers import tiny_run
from tests.methods.test_adaptive import RNG, Unchanged
from tests.methods.test_state import memory

# Twenty images are clearly of class 0, and the last one leans a little to class 1.
LOGITS = torch.tensor([[9.0, 0]] * 20 + [[0, 0.5]])


def objective(broadcast=None, relabel=None, method=None):
    method = method or LabelShift()
    method.on_train_start(nn.Identity(), broadcast or {})
    data = LocalData(LOGITS, LOGITS[:0], torch.zeros(0, dtype=torch.int64), relabel)
    return method.objective(nn.Identity(), data, Unchanged((), (), False), RNG)


def shares_sent(relabel):
    objective(relabel=relabel, method=(method := LabelShift()))
    return method.on_train_end(nn.Identity())["shares"].numpy()


def test_a_doubtful_image_follows_the_clients_shares_and_the_servers_offsets():
    assert objective().labels.tolist() == [0] * 21
    assert objective(broadcast={"offsets": torch.Tensor([-2, 2])}).labels.tolist() == [0] * 20 + [1]


def test_the_loss_credits_the_model_with_the_clients_shares():
    made = objective()
    loss = made.loss(nn.Identity(), made.inputs(torch.tensor([20]), RNG))
    assert loss.item() == pytest.approx(-np.log(22 / (22 + np.exp(0.5))))


def test_the_shares_that_are_sent_follow_flipped_labels():
    honest, flipped = (shares_sent(each) for each in (None, torch.tensor([1, 0])))
    assert honest[0] > 0.99
    assert honest.sum() == pytest.approx(1)
    assert flipped.tolist() == honest[::-1].tolist()


@pytest.mark.parametrize(("shares", "gap"), [([3, 1], 3), ([2, 2], 1), ([4, 0], 6), ([0, 0], 1)])
def test_offsets_move_against_a_common_class_by_a_bounded_step(shares, gap):
    method = LabelShift()
    method.context = MethodContext(None, 2, None)
    before = {"offsets": torch.Tensor([1, -1])}
    after = method.update_server_state(before, {"shares": torch.Tensor(shares)}, 2)["offsets"]
    assert after[0] - after[1] == pytest.approx(2 - np.log(gap), abs=1e-6)


@pytest.mark.parametrize(
    "settings", [{}, {"labels_at": "clients", "num_labels": 60}, {"strategy": "grouped"}], ids=str
)
def test_a_run_aligns_wherever_the_labels_and_tiers_are(settings):
    run = tiny_run(method="label-shift", rounds=2, cloud_momentum=0, **settings)
    assert np.abs(memory(run)["method/offsets"]).max() > 0


def test_it_can_be_private_only_without_alignment_which_sends_no_statistics():
    private = {"privacy": "gaussian,clip=1,noise=1,delta=1e-5", "rounds": 2}
    with pytest.raises(InputError, match="align=0"):
        tiny_run(method="label-shift", **private)
    assert "method/offsets" not in memory(tiny_run(method="label-shift,align=0", **private))

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import fedflower
from fedflower.learning.optimizers import StepOptions, build_optimizer
from tests.helpers import model_bytes, tiny_run

OPTIONS = StepOptions(momentum=0.5, weight_decay=0.1, clip_norm=0.3, proximal_mu=0)


@pytest.mark.parametrize(
    ("spec", "theirs"),
    [
        ("adamw,beta2=0.9", lambda p: torch.optim.AdamW(p, betas=(0.9, 0.9), weight_decay=0.1)),
        (
            "torch.optim:RMSprop,alpha=0.5",
            lambda p: torch.optim.RMSprop(p, alpha=0.5, momentum=0.5, weight_decay=0.1),
        ),
        ("torch.optim:SGD,momentum=0", lambda p: torch.optim.SGD(p, weight_decay=0.1)),
    ],
)
def test_steps_agree_with_torchs_and_leave_frozen_tensors_alone(spec, theirs):
    torch.manual_seed(0)
    model, inputs = (
        nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.Linear(4, 2)),
        torch.randn(5, 3),
    )
    twin, frozen = copy.deepcopy(model), model[0].weight.clone()
    ours, theirs = build_optimizer(spec)(model, OPTIONS), theirs(twin[1].parameters())
    for lr in (0.1, 0.05, 0.01):
        ours.step(model(inputs).square().sum(), lr)
        theirs.zero_grad()
        twin(inputs).square().sum().backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.3)
        theirs.param_groups[0]["lr"] = lr
        theirs.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert torch.equal(model[0].weight, frozen)


def test_adamw_learns_and_resumes_bit_for_bit():
    given = {"optimizer": "adamw", "lr": 0.003, "lr_schedule": "constant", "method": "supervised"}
    given |= {"model": "cnn", "local_steps": 10, "batch_size": 32}
    whole = tiny_run(**given, rounds=3)
    resumed = fedflower.resume(tiny_run(**given, rounds=1).path, rounds=3, quiet=True)
    assert whole.accuracy > 0.5
    assert model_bytes(resumed.path) == model_bytes(whole.path)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("adam", "Did you mean 'adamw'"),
        ("adamw,beta1=1", "below 1"),
        ("torch.optim:Adam,lr=0.1", "by the setting lr"),
        ("torch.optim:LBFGS", "needs a closure"),
        ("own.py:nothing", "gave a NoneType"),
    ],
)
def test_a_wrong_optimizer_is_refused_before_anything_is_written(spec, words):
    Path("own.py").write_text("def nothing(parameters, lr): ...")
    with pytest.raises(fedflower.InputError, match=words):
        tiny_run(optimizer=spec, out="a")
    assert not Path("a").exists()

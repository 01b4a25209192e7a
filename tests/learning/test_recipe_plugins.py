"""Augmentation and schedules of the user's own."""

from pathlib import Path

import numpy as np
import pytest
import torch

from fedflower import InputError
from tests.deployment import threads
from tests.helpers import model_bytes, tiny_experiment, tiny_run

MINE = """
import torch

def noisy(image, strong, size=0.1):
    return image + strong * size * torch.rand(())

def cropped(image, strong):
    return image[:, 1:]

def linear(position, rounds):
    return 1 - position / rounds

def negative(position, rounds):
    return -1
"""
OWN = {"augment": "mine.py:noisy,size=0.2", "lr-schedule": "mine.py:linear"}


@pytest.fixture(autouse=True)
def _mine():
    Path("mine.py").write_text(MINE)


def test_each_image_gets_its_own_draw_and_the_schedule_its_position():
    setup, images = tiny_experiment(**OWN), torch.zeros(2, 1, 4, 4, dtype=torch.uint8)
    views, rng = setup.views, np.random.default_rng(0)
    assert torch.equal(views.weak(images, rng), views.plain(images))
    assert len(torch.cat([views.strong(images, rng) for _ in range(2)]).unique()) == 4
    assert setup.rate(2, 2, 2)(0.5) == 1 - 1.75 / 4


def test_deployed_clients_that_name_them_give_the_simulations_model(monkeypatch):
    real = threads.deployed([None] * 4, [OWN] * 4, **OWN)
    assert model_bytes(real.path) == model_bytes(tiny_run(**threads.LIGHT | OWN).path)


def test_one_that_does_not_fit_is_refused_before_anything_is_written():
    with pytest.raises(InputError, match="keep the shape"):
        tiny_run(augment="mine.py:cropped", out="a")
    with pytest.raises(InputError, match="not 0 or more"):
        tiny_run(lr_schedule="mine.py:negative", out="a")
    assert not Path("a").exists()

"""A simulation computes its clients' features at once, where that wastes nothing."""

from pathlib import Path

import pytest

from fedflower.config import settings as settings_module
from fedflower.experiment.features_first import FeaturesFirst
from fedflower.experiment.learner import Learner
from fedflower.learning.features import BATCH, FrozenFeatures
from tests.helpers import tiny_experiment, tiny_run

HEAD = {"model": "mlp", "trainable": "head", "augment": "none", "fraction_train": 1}
MIXTURE = HEAD | {"method": "gaussian-mixture"}


@pytest.fixture
def batches(monkeypatch):
    sizes, compute = [], FrozenFeatures._computed
    monkeypatch.setattr(
        FrozenFeatures, "_computed", lambda own, x: (sizes.append(len(x)), compute(own, x))[1]
    )
    return sizes


def test_batches_are_full_but_for_the_last_of_each_split(batches):
    tiny_run(**MIXTURE, rounds=1)
    assert sum(size < BATCH for size in batches) <= 2


def test_images_of_clients_that_are_never_drawn_are_left_alone(batches):
    tiny_run(**MIXTURE | {"fraction_train": 0.2}, rounds=1, clients=10)
    assert sum(batches) < 1200  # of 1,797


def test_nothing_is_computed_ahead_that_could_not_be_kept(batches, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", "file")
    tiny_run(**MIXTURE, rounds=1)
    assert sum(batches) < 1900


@pytest.mark.parametrize(
    ("settings", "workers"),
    [
        (MIXTURE, 1),
        (MIXTURE | {"clients": 250}, 3),
        (MIXTURE | {"workers": 2}, 2),
        (MIXTURE | {"ray_address": "localhost:6379"}, 8),
        (HEAD, 4),
    ],
)
def test_clients_that_only_add_up_features_need_few_workers(settings, workers, monkeypatch):
    monkeypatch.setattr(settings_module, "cores", lambda: 4)
    experiment = tiny_experiment(**{"engine": "simulation", "clients": 10} | settings)
    work = FeaturesFirst(experiment, Learner(experiment, is_client=False))
    assert work.engine_settings().num_workers == workers

"""These need neither Flower nor Ray: pytest --noconftest tests/learning/test_cuda.py."""

import numpy as np
import pytest
import torch

from fedflower.learning.augment.views import RandomViews
from fedflower.learning.devices import pick_device, weights_of
from fedflower.learning.methods import Alternate, LocalData
from fedflower.learning.models.small import cnn
from fedflower.learning.training import Recipe, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")

VIEWS = RandomViews((0.5,) * 3, (0.25,) * 3, mirror=True)
IMAGES = torch.from_numpy(np.random.default_rng(0).integers(256, size=(256, 3, 32, 32))).byte()


def test_auto_takes_the_gpu():
    assert pick_device("auto").type == "cuda"


def test_views_agree_with_the_cpu():
    cpu, gpu = (VIEWS.strong(IMAGES.to(d), np.random.default_rng(0)) for d in ("cpu", "cuda"))
    assert gpu.is_cuda
    # A value at the edge of an 8-bit level can round the other way.
    assert ((gpu.cpu() - cpu).abs() > 1e-3).float().mean() < 0.01


def test_a_client_step_agrees_with_the_cpu():
    def trained(device):
        torch.manual_seed(0)
        model, images = cnn((3, 32, 32), 10).to(device), IMAGES.to(device)
        data, rng = LocalData(images, images[:0], images[:0]), np.random.default_rng(0)
        objective = Alternate(threshold=0).objective(model, data, VIEWS, rng)
        train(model, objective, Recipe(steps=2, batch_size=64, lr=0.01), rng)
        return np.concatenate([array.ravel() for array in weights_of(model).values()])

    np.testing.assert_allclose(trained("cuda"), trained("cpu"), atol=2e-3)

"""The baseline of the speed benchmark must not drift away from the preset that it imitates."""

import importlib

import torch

from fedflower.config.resolution import resolve
from fedflower.learning.models import build_model
from fedflower.methods.semifl import SemiFL
from tests.helpers import ROOT


def test_the_stock_app_has_the_model_and_the_recipe_of_the_mnist_preset(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    task, preset = importlib.import_module("stock_app.task"), resolve({"preset": "mnist"})
    ours, stock = build_model(preset.model, (1, 28, 28), 10, torch.device("cpu")), task.new_model()
    stock.load_state_dict(dict(zip(stock.state_dict(), ours.state_dict().values(), strict=True)))
    images = torch.randn(4, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(stock(images), ours(images), atol=1e-4, rtol=1e-4)
    assert preset.batch_size == task.BATCH
    assert SemiFL().threshold == task.THRESHOLD
    assert preset.lr == task.cosine(1, preset.rounds, preset.local_steps)(0)

"""A small client on any device, for the tests that need neither Flower nor Ray."""

import numpy as np
import torch

from fedflower.core import registry
from fedflower.learning.augment.views import RandomViews
from fedflower.learning.devices import to_device, weights_of
from fedflower.learning.models import build_model
from fedflower.learning.training import Recipe, train
from fedflower.methods import METHODS
from fedflower.methods.base import LocalData

VIEWS = RandomViews((0.5,) * 3, (0.25,) * 3, mirror=True)
IMAGES = np.random.default_rng(0).integers(256, size=(96, 3, 16, 16), dtype=np.uint8)
EVERY_METHOD = [
    f"{name},threshold=0" if hasattr(build(), "threshold") else name
    for name, build in METHODS.items()
    # The first is consistency, the second has no CUDA graph, and the last takes no step.
    if name not in ("fixmatch", "fl2", "gaussian-mixture", "discriminant")
]


def model_on(device, spec="cnn"):
    torch.manual_seed(0)
    return build_model(spec, IMAGES.shape[1:], 10, torch.device(device))


def objective_for(model, spec, rng, labelled=0, count=96):
    method, device = registry.build("method", spec, METHODS), next(model.parameters()).device
    images = to_device(IMAGES[:count], device)
    labels = to_device(np.arange(labelled if method.uses_unlabelled else count) % 10, device)
    # A client with some labels also relabels, so that two cases cover every branch.
    relabel = to_device(np.roll(np.arange(10), count), device) if labelled else None
    data = LocalData(images[len(labels) :], images[: len(labels)], labels, relabel)
    method.on_train_start(model, {})
    return method.objective(model, data, VIEWS, rng)


def recipe(**changes):
    usual = {"steps": 4, "batch_size": 16, "lr": 0.02, "momentum": 0.9, "weight_decay": 1e-3}
    return Recipe(**usual | {"clip_norm": 5.0} | changes)


def serve(model, method="supervised", seed=0, labelled=0, count=96, **changes):
    """Return a message's update and metrics."""
    before, rng = _flat(model), np.random.default_rng(seed)
    objective = objective_for(model, method, rng, labelled, count)
    metrics = train(model, objective, recipe(**changes), rng, lambda done: 1 - done)
    return _flat(model) - before, metrics


def distance(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def _flat(model):
    return np.concatenate([array.ravel() for array in weights_of(model).values()])

"""Clients that train a dense network on their labels, where a step is the least of the work."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from numpy.random import Generator

from fedflower.experiment.components import Experiment
from fedflower.experiment.learner import Learner
from fedflower.learning import training
from fedflower.learning.devices import Weights, seed_of
from fedflower.learning.objectives import CrossEntropy
from fedflower.methods.base import LocalData
from fedflower.methods.hooks import LocalResult
from fedflower.methods.supervised import LabelsOnly, Supervised

Training = Callable[[], tuple[Weights, LocalResult]]


class DenseTrainer:
    """Does once what is the same for all such clients. Their methods have no hooks to call."""

    def __init__(
        self, learner: Learner, recipe: training.Recipe, new_step: Callable[[], training.Step]
    ) -> None:
        self._learner, self._recipe, self._new_step = learner, recipe, new_step
        self._arrays = learner.weights(copy=False)  # the model's own memory
        self._shapes = _shapes(self._arrays)
        self._threads = torch.get_num_threads()

    @classmethod
    def of(
        cls, experiment: Experiment, learner: Learner, recipe: training.Recipe
    ) -> "DenseTrainer | None":
        """Return the trainer, if the run's clients are of this kind. A GPU has its graphs."""
        if type(experiment.method) not in (Supervised, LabelsOnly):
            return None
        if experiment.device.type != "cpu" or recipe.needs_autograd:
            return None
        model = learner.training.model
        input_dims = 1 + len(experiment.dataset.shape) if model is learner.model else 2
        new_step = training.dense_steps(model, recipe, input_dims, experiment.device)
        return new_step and cls(learner, recipe, new_step)

    def prepare(
        self, weights: Weights, data: LocalData, rng: Generator, rate: Callable[[float], float]
    ) -> Training | None:
        """Make a client's first views, and return what trains it, unless it has nothing to do."""
        recipe, size = self._recipe, len(data.labelled)
        if not (steps := recipe.steps_for(size)) or _shapes(weights) != self._shapes:
            return None
        objective = CrossEntropy(data.labelled, data.targets, self._learner.training.views.weak)
        seed_of(rng)  # unused, but a method with hooks draws it and should get the same batches
        later = training.batches(objective, steps, recipe.batch_size, rng)
        batches = itertools.chain([next(later)], later)

        def train() -> tuple[Weights, LocalResult]:
            torch.set_num_threads(self._threads)
            for name, array in self._arrays.items():
                np.copyto(array, weights[name], casting="unsafe")
            with torch.inference_mode():
                metrics = training.take_steps(self._new_step(), batches, steps, recipe.lr, rate)
            return dict(self._arrays), LocalResult(metrics | {"num-examples": size}, {}, None, None)

        return train


def _shapes(weights: Weights) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in weights.items()}

"""What the server does with a model: train it on the few labels, and score it."""

from collections.abc import Callable

import numpy as np
import torch

from fedflower.errors import RunError
from fedflower.experiment import Experiment
from fedflower.learning.devices import Weights, load_weights, to_device, weights_of
from fedflower.learning.evaluation import Score, logits_of, score
from fedflower.learning.objectives import CrossEntropy
from fedflower.learning.training import train
from fedflower.seeds import stream


class Server:
    """The cloud's own data and model."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        torch.set_num_threads(experiment.settings.threads)
        self._model = experiment.new_model()
        self._initial = weights_of(self._model)
        self.buffers = self._initial.keys() - dict(self._model.named_parameters()).keys()
        self.parameters = sum(parameter.numel() for parameter in self._model.parameters())
        labelled, device = (
            experiment.dataset.train.take(experiment.holdings.server),
            experiment.device,
        )
        self._objective = CrossEntropy(
            to_device(labelled.images, device),
            to_device(labelled.labels, device),
            getattr(experiment.views, experiment.settings.server_views),
        )
        self._scoring_images = to_device(experiment.scoring.images, device)
        self._scoring_labels = to_device(experiment.scoring.labels, device)

    def first_model(self) -> Weights:
        """Return the model for round 1, pretrained so that clients can label with it."""
        steps = self._experiment.settings.pretrain_steps
        return self._train(self._initial, 0, steps, lambda _: 1.0)[0]

    def train(self, weights: Weights, number: int) -> tuple[Weights, dict[str, float]]:
        """Take the server's steps of cloud round ``number``."""
        schedule, steps = self._experiment.schedule, self._experiment.settings.server_steps
        return self._train(weights, number, steps, lambda done: schedule(number - 1 + done))

    def score(self, weights: Weights) -> Score:
        """Score a model on the test split, or on the validation split where there is one."""
        load_weights(self._model, weights)
        logits = logits_of(self._model, self._scoring_images, self._experiment.views.plain)
        return score(logits, self._scoring_labels)

    def _train(
        self, weights: Weights, number: int, steps: int, rate: Callable[[float], float]
    ) -> tuple[Weights, dict[str, float]]:
        settings = self._experiment.settings
        load_weights(self._model, weights)
        rng = stream(settings.seed, "server", number)
        metrics = train(
            self._model, self._objective, self._experiment.recipe(steps=steps), rng, rate
        )
        trained = weights_of(self._model)
        if not all(np.isfinite(array).all() for array in trained.values()):
            raise RunError(
                f"the server's training diverged to NaN or infinity in round {number}. Lower "
                f"lr = {settings.lr}, set clip-norm, or use a robust rule if clients may be bad."
            )
        return trained, metrics

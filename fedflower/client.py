"""What a client does with a model. Nothing that it keeps between messages affects a result."""

import functools

import torch

from fedflower.data.dataset import Indices
from fedflower.experiment import Experiment
from fedflower.learning.devices import Weights, load_weights, to_device, weights_of
from fedflower.learning.evaluation import logits_of, score
from fedflower.learning.methods import LocalData
from fedflower.learning.training import train
from fedflower.seeds import stream


class Clients:
    """Plays any client of an experiment, with one copy of the data set and one model."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._model = experiment.new_model()

    def local_data(self, party: int) -> LocalData:
        """Return a client's samples, with only the labels that it is meant to have."""
        experiment = self._experiment
        held = experiment.holdings.clients[party]
        known = len(held) if experiment.method.clients_have_all_labels else 0
        samples = experiment.dataset.train
        return LocalData(
            unlabelled=to_device(samples.images[held[known:]], experiment.device),
            labelled=to_device(samples.images[held[:known]], experiment.device),
            labels=to_device(samples.labels[held[:known]], experiment.device),
        )

    def train(
        self, weights: Weights, party: int, number: int, edge_round: int
    ) -> tuple[Weights, dict[str, float]]:
        """Train from ``weights`` in one edge round of cloud round ``number``."""
        experiment, settings = self._experiment, self._experiment.settings
        self._take(weights)
        rng = stream(settings.seed, "client", number, edge_round, party)
        data = self.local_data(party)
        objective = experiment.method.objective(self._model, data, experiment.views, rng)

        def rate(done: float) -> float:
            return experiment.schedule(number - 1 + (edge_round - 1 + done) / settings.edge_rounds)

        recipe = experiment.recipe(steps=settings.local_steps, epochs=settings.local_epochs)
        metrics = train(self._model, objective, recipe, rng, rate)
        return weights_of(self._model), metrics | {"num-examples": len(objective.images)}

    def evaluate(self, weights: Weights, party: int) -> dict[str, float]:
        """Score ``weights`` on the client's share of the test split, which may be empty."""
        experiment = self._experiment
        share = experiment.scoring.take(self._scoring_shares[party])
        if not len(share):
            return {"num-examples": 0}
        self._take(weights)
        images = to_device(share.images, experiment.device)
        logits = logits_of(self._model, images, experiment.views.plain)
        result = score(logits, to_device(share.labels, experiment.device))
        return {"num-examples": len(share), "accuracy": result.accuracy, "loss": result.loss}

    @functools.cached_property
    def _scoring_shares(self) -> list[Indices]:
        experiment = self._experiment
        return experiment.holdings.scoring_shares(experiment.dataset, experiment.settings.seed)

    def _take(self, weights: Weights) -> None:
        torch.set_num_threads(self._experiment.settings.threads)
        load_weights(self._model, weights)

"""What a client does with a model. Nothing that it keeps between messages affects a result."""

import numpy as np
import torch

from fedflower.core.seeds import stream
from fedflower.data.dataset import UNLABELLED
from fedflower.experiment.components import Experiment
from fedflower.faults.attacks import flips_labels
from fedflower.learning import training
from fedflower.learning.devices import (
    Weights,
    load_weights,
    out_of_memory_advice,
    to_device,
    weights_of,
)
from fedflower.learning.evaluation import evaluate, logits_of
from fedflower.learning.objectives import Objective
from fedflower.methods.base import LocalData

RESIDENT_BYTES = 2**30


class ClientTrainer:
    """Trains and evaluates any client, with one copy of the data set and one model."""

    @out_of_memory_advice()
    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._model = experiment.new_model()
        self._resident: dict[int, LocalData] = {}
        self._room = RESIDENT_BYTES
        flips = flips_labels(experiment.settings.attack)
        self._label_flippers = frozenset(experiment.attackers if flips else ())
        self._flipped = to_device(
            np.arange(len(experiment.dataset.classes))[::-1], experiment.device
        )

    def weights(self) -> Weights:
        """Return the model as it stands."""
        return weights_of(self._model)

    def local_data(self, client_id: int) -> LocalData:
        """Return a client's samples, with only the labels that it is meant to have.

        A GPU keeps them for the next time. On a CPU, that would copy the whole data set.
        """
        data = self._resident.get(client_id) or self._gather(client_id)
        size = data.unlabelled.nbytes + data.labelled.nbytes
        if client_id not in self._resident and not data.labels.is_cpu and size <= self._room:
            self._resident[client_id], self._room = data, self._room - size
        return data

    def _gather(self, client_id: int) -> LocalData:
        experiment = self._experiment
        held, samples = experiment.partition.clients[client_id], experiment.dataset.train
        if experiment.method.clients_have_all_labels:
            known = samples.labels[held] != UNLABELLED
        else:
            known = np.isin(held, experiment.partition.labelled)
        return LocalData(
            unlabelled=to_device(samples.images[held[~known]], experiment.device),
            labelled=to_device(samples.images[held[known]], experiment.device),
            labels=to_device(samples.labels[held[known]], experiment.device),
            relabel=self._flipped if client_id in self._label_flippers else None,
        )

    @out_of_memory_advice()
    def train(
        self,
        weights: Weights,
        client_id: int,
        server_round: int,
        edge_round: int,
        proximal_mu: float = 0.0,
    ) -> tuple[Weights, dict[str, float]]:
        """Train from ``weights`` in one edge round of a cloud round."""
        experiment, settings = self._experiment, self._experiment.settings
        rng = stream(settings.seed, "client", server_round, edge_round, client_id)
        objective = self._objective(weights, client_id, rng)
        recipe = experiment.recipe(
            steps=settings.local_steps, epochs=settings.local_epochs, proximal_mu=proximal_mu
        )
        rate = experiment.rate(server_round, edge_round, settings.edge_rounds)
        metrics = training.train(self._model, objective, recipe, rng, rate)
        return weights_of(self._model), metrics | {"num-examples": objective.size}

    @out_of_memory_advice()
    def gradient(self, weights: Weights, client_id: int, server_round: int) -> Weights:
        """Return the gradient of the client's loss on all its data, for diagnostics."""
        settings = self._experiment.settings
        rng = stream(settings.seed, "client gradient", server_round, client_id)
        objective = self._objective(weights, client_id, rng)
        return training.gradient(self._model, objective, settings.batch_size, rng)

    @out_of_memory_advice()
    def evaluate(self, weights: Weights, client_id: int) -> dict[str, float]:
        """Evaluate ``weights`` on the client's share of the test split, which may be empty."""
        experiment = self._experiment
        share = experiment.evaluation_split.take(experiment.evaluation_shares[client_id])
        if not len(share):
            return {"num-examples": 0}
        self._take(weights)
        images = to_device(share.images, experiment.device)
        logits = logits_of(self._model, images, experiment.views.plain)
        result = evaluate(logits, to_device(share.labels, experiment.device))
        return {"num-examples": len(share), "accuracy": result.accuracy, "loss": result.loss}

    def _objective(self, weights: Weights, client_id: int, rng: np.random.Generator) -> Objective:
        self._take(weights)
        experiment = self._experiment
        return experiment.method.objective(
            self._model, self.local_data(client_id), experiment.views, rng
        )

    def _take(self, weights: Weights) -> None:
        torch.set_num_threads(self._experiment.settings.threads)
        load_weights(self._model, weights)

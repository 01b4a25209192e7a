"""What a client does with a model. Nothing that this keeps between messages affects a result."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fedflower.client.dense import DenseTrainer, Training
from fedflower.core.import_paths import is_plugin
from fedflower.core.seeds import stream
from fedflower.experiment.components import Experiment
from fedflower.experiment.learner import Learner
from fedflower.learning import training
from fedflower.learning.devices import Weights, out_of_memory_advice, to_device
from fedflower.learning.objectives import Objective
from fedflower.methods.base import LocalData
from fedflower.methods.hooks import ClientHooks, LocalResult

RESIDENT_BYTES, SMALL_SET_BYTES = 2**30, 2**20


class Task(NamedTuple):
    """What a client trains from: the model, its method's broadcast, and the client's state."""

    client_id: int
    server_round: int
    weights: Weights
    broadcast: Weights
    state: Weights


class ClientTrainer:
    """Trains and evaluates any client, with one copy of the data set and one model."""

    @out_of_memory_advice()
    def __init__(self, experiment: Experiment, processes: int = 1) -> None:
        self.experiment = experiment
        self.learner = Learner(experiment, is_client=True, processes=processes)
        self._pipeline = self.learner.training
        settings = experiment.settings
        self._recipe = experiment.recipe(steps=settings.local_steps, epochs=settings.local_epochs)
        self._dense = DenseTrainer.of(experiment, self.learner, self._recipe)
        self._resident: dict[int, LocalData] = {}
        self._room = RESIDENT_BYTES
        is_small = experiment.dataset.train.images.nbytes <= SMALL_SET_BYTES
        # A plug-in may write to the images that it is given.
        self._keeps_images = is_small and not is_plugin(settings.method)
        self._label_flippers = frozenset(experiment.attackers if experiment.relabel else ())
        self._flipped = to_device(np.array(experiment.relabel or [0]), experiment.device)

    def local_data(self, client_id: int) -> LocalData:
        """Return a client's samples, with only the labels that it is meant to have.

        Features, and images on a GPU, are kept for the next time. Images on a CPU are kept only
        if the data set is small, since that copies all of it.
        """
        if data := self._resident.get(client_id):
            return data
        data = self._gather(client_id)
        held = [each for each in (data.unlabelled, data.labelled) if isinstance(each, Tensor)]
        size = sum(each.nbytes for each in held)
        is_worth_it = not data.labels.is_cpu or any(each.is_floating_point() for each in held)
        if (is_worth_it or self._keeps_images) and size <= self._room:
            self._resident[client_id], self._room = data, self._room - size
        return data

    def _gather(self, client_id: int) -> LocalData:
        experiment, samples = self.experiment, self.experiment.dataset.train
        unlabelled, labelled = map(samples.take, experiment.samples_of(client_id))
        images, labels = labelled.images, labelled.labels
        if experiment.backdoor and client_id in experiment.attackers:
            rng = stream(experiment.settings.seed, "backdoor", client_id)
            images, labels = experiment.backdoor.poisoned(images, labels, unlabelled.images, rng)
        return LocalData(
            unlabelled=self._pipeline.samples(unlabelled.images),
            labelled=self._pipeline.samples(images),
            labels=to_device(labels, experiment.device),
            relabel=self._flipped if client_id in self._label_flippers else None,
        )

    def prepare(self, task: Task, edge_round: int, proximal_mu: float = 0.0) -> Training:
        """Return what trains the client. Those prepared before any is called may train together."""
        prepared = None
        if self._dense and not proximal_mu:
            rng, rate = self._rng_and_rate(task, edge_round)
            data, turn = self.local_data(task.client_id), (task.server_round, edge_round)
            prepared = self._dense.prepare(task.weights, data, rng, rate, turn)
        return prepared or functools.partial(self.train, task, edge_round, proximal_mu)

    @out_of_memory_advice()
    def train(
        self, task: Task, edge_round: int, proximal_mu: float = 0.0
    ) -> tuple[Weights, LocalResult]:
        """Train in one edge round. The weights are views, which last until the next call."""
        rng, rate = self._rng_and_rate(task, edge_round)
        hooks, objective = self._receive(task, rng)
        recipe = dataclasses.replace(self._recipe, proximal_mu=proximal_mu)
        result = hooks.train(objective, recipe, rng, rate)
        return self.learner.weights(copy=False), result

    @out_of_memory_advice()
    def gradient(self, task: Task) -> Weights:
        """Return the gradient of the client's loss on all its data, for diagnostics."""
        settings = self.experiment.settings
        rng = stream(settings.seed, "client gradient", task.server_round, task.client_id)
        _, objective = self._receive(task, rng)
        return training.gradient(self._pipeline.model, objective, settings.batch_size, rng)

    def evaluate(self, weights: Weights, client_id: int) -> dict[str, float]:
        """Evaluate ``weights`` on the client's share of the test split, which may be empty."""
        experiment = self.experiment
        share = experiment.evaluation_split.take(experiment.evaluation_shares[client_id])
        if not len(share):
            return {"num-examples": 0}
        result = self.learner.evaluate(weights, share)
        return {"num-examples": len(share), "accuracy": result.accuracy, "loss": result.loss}

    def _rng_and_rate(
        self, task: Task, edge_round: int
    ) -> tuple[np.random.Generator, Callable[[float], float]]:
        """Return the client's random stream in an edge round, and its learning rate's schedule."""
        settings = self.experiment.settings
        rng = stream(settings.seed, "client", task.server_round, edge_round, task.client_id)
        return rng, self.experiment.rate(task.server_round, edge_round, settings.edge_rounds)

    def _receive(self, task: Task, rng: np.random.Generator) -> tuple[ClientHooks, Objective]:
        broadcast = self.learner.take_teacher(task.broadcast)
        self.learner.load(task.weights)
        hooks = ClientHooks(self.experiment.method, self._pipeline.model, broadcast, task.state)
        return hooks, hooks.objective(self.local_data(task.client_id), self._pipeline.views, rng)

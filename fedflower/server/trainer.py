"""What the server does with a model: train it on the few labels, and evaluate it."""

import functools
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from fedflower.core.import_paths import is_plugin
from fedflower.core.seeds import stream
from fedflower.core.specs import name_of
from fedflower.core.version import READER
from fedflower.data.dataset import Indices
from fedflower.errors import InputError, RunError, setting_error
from fedflower.experiment.components import Experiment
from fedflower.experiment.learner import Learner
from fedflower.experiment.rehearsal import rehearse
from fedflower.learning import training
from fedflower.learning.devices import Weights, out_of_memory_advice, to_device
from fedflower.learning.evaluation import Evaluation, batch_size, evaluate, logits_of
from fedflower.learning.models import norms
from fedflower.learning.models.pretrained import TIMM
from fedflower.learning.objectives import CrossEntropy, PartialCrossEntropy
from fedflower.learning.samples import Samples, subset
from fedflower.methods.base import EarlierModel, MethodContext

CALIBRATION_BATCH = 250


class ServerTrainer:
    """The cloud's data and model. ``warnings`` are for the start of the run."""

    @out_of_memory_advice()
    def __init__(self, experiment: Experiment) -> None:
        self._experiment, settings = experiment, experiment.settings
        self.learner = learner = Learner(experiment, is_client=False)
        self._model, self._pipeline = learner.model, learner.training
        kinds, parameters = norms.layer_kinds(self._model), dict(self._model.named_parameters())
        self.model_spec = settings.model
        self.layer_kinds = {name: kinds[name] for name, p in parameters.items() if p.requires_grad}
        self.buffers = self._model.state_dict().keys() - kinds.keys() - learner.frozen
        self.parameters = sum(parameter.numel() for parameter in parameters.values())
        self.sent = sum(p.numel() for name, p in parameters.items() if name not in learner.frozen)
        self.has_labels = len(experiment.partition.server) > 0
        self._batch_size = settings.server_batch_size or settings.batch_size
        self._require_usable_norms()
        idle = self._idle_parameters()
        self.trained_layers = _layers(name for name in self.layer_kinds if name not in idle)
        self.warnings = [_idle_warning(idle)] if idle else []
        self._earlier = self._earlier_model()  # now, while the model is still that one
        on_local_cores = settings.engine == "simulation" and not settings.cluster_address
        shareable = experiment.device.type == "cpu" and not is_plugin(settings.model)
        self._threads = settings.num_workers if on_local_cores and shareable else 1
        self._evaluation_labels = to_device(experiment.evaluation_split.labels, experiment.device)

    def _require_usable_norms(self) -> None:
        settings = self._experiment.settings
        if norms.static_layers(self._model) and not self.has_labels:
            advice = "static-batch takes its statistics from the server's images, and it has none."
            raise setting_error(
                "model", settings.model, f"{advice} Give it labels, or use norm=group."
            )
        sizes = {"batch-size": settings.batch_size, "server-batch-size": self._batch_size}
        for key, size in sizes.items():
            if size == 1 and norms.uses_batch_statistics(self._model):
                remedy = norms.without_batch_norm(settings.model)
                raise setting_error(key, 1, f"BatchNorm needs 2 or more. Raise it; or {remedy}.")

    def _idle_parameters(self) -> list[str]:
        """Return the trainable parameters that get no gradient, or that the optimiser omits."""
        experiment, settings = self._experiment, self._experiment.settings
        recipe = experiment.recipe(steps=0)
        optimized = recipe.optimizer(self._model, recipe.options).optimized
        is_partly_trained = settings.trainable not in ("all", "head")
        unreached: set[str] = set()
        if is_plugin(settings.model) or (name_of(settings.model) == TIMM and is_partly_trained):
            try:
                unreached = rehearse(experiment)
            except InputError:
                if not experiment.saved_model:  # a run that has begun may always go on
                    raise
        return [
            name
            for name, parameter in self._model.named_parameters()
            if parameter.requires_grad and (name in unreached or parameter not in optimized)
        ]

    def weights(self) -> Weights:
        """Return the model as it stands: until the first training, the seed's initial one."""
        return self.learner.weights()

    def first_model(self) -> Weights:
        """Return the model for round 1, pretrained so that clients can label with it."""
        settings = self._experiment.settings
        is_fitted = self._experiment.method.works_on_features and not is_plugin(settings.method)
        steps = 0 if is_fitted else settings.pretrain_steps  # a fit would replace the steps' head
        recipe = self._experiment.recipe(steps=steps, batch_size=self._batch_size)
        return self._train(self.weights(), recipe, lambda _: 1.0, 0, 1)[0]

    def train(
        self, weights: Weights, server_round: int, sub_round: int, sub_rounds: int
    ) -> tuple[Weights, dict[str, float]]:
        """Train on the server's labels, in one of the ``sub_rounds`` of a cloud round."""
        experiment, settings = self._experiment, self._experiment.settings
        recipe = experiment.recipe(
            steps=settings.server_steps, epochs=settings.server_epochs, batch_size=self._batch_size
        )
        rate = experiment.rate(server_round, sub_round, sub_rounds)
        return self._train(weights, recipe, rate, server_round, sub_round)

    @property
    def method_context(self) -> MethodContext:
        """What a method's hooks work with. Its model is the learner's."""
        settings, has_backdoor = self._experiment.settings, bool(self._experiment.backdoor)
        return MethodContext(
            self._pipeline.model,
            len(self._experiment.dataset.classes),
            out_of_memory_advice()(lambda: (self._objective.images, self._objective.labels)),
            self._earlier,
            # An earlier release's deployment trains on clients' labels under labels-at = server.
            settings.labels_at != "server" or settings.data_reader != READER or has_backdoor,
        )

    def _earlier_model(self) -> EarlierModel | None:
        experiment = self._experiment
        if not (experiment.start and experiment.start.taken["by_name"]):
            return None
        taken, number = experiment.start.taken, experiment.dataset.classes.index
        kept = list(map(number, taken.get("kept_classes", ())))
        shared = [number(name) for name in taken["classes"] if number(name) not in kept]
        if not experiment.method.works_on_features:
            return EarlierModel(shared, kept, None)
        weight, bias = (p.detach().cpu().double() for p in self._pipeline.model.parameters())
        return EarlierModel(shared, kept, (weight, bias))

    def gradient(self, weights: Weights, server_round: int) -> Weights:
        """Return the gradient on all the server's labels."""
        self.learner.load(weights)
        rng = stream(self._experiment.settings.seed, "server gradient", server_round)
        return training.gradient(self._pipeline.model, self._objective, self._batch_size, rng)

    def calibrated(self, weights: Weights) -> Weights:
        """Return the model with any static BatchNorm statistics taken from the server's images."""
        self.learner.load(weights)
        return self._calibrated_weights()

    def evaluate(self, weights: Weights) -> Evaluation | None:
        """Evaluate a model on the validation split, or else the test split, if there is either."""
        if not len(self._evaluation_labels):
            return None
        return evaluate(self._logits(weights), self._evaluation_labels)

    def test(self, weights: Weights) -> Evaluation | None:
        """Evaluate a model on any test split, in a run whose rounds use a validation split."""
        split = self._experiment.dataset.test
        return self.learner.evaluate(weights, split) if len(split) else None

    def evaluate_edge(self, weights: Weights, edge: str) -> dict[str, float]:
        """Evaluate an edge's model on the whole split, and on its clients' shares of it."""
        logits, labels = self._logits(self.calibrated(weights)), self._evaluation_labels
        result = {"accuracy": evaluate(logits, labels).accuracy}
        if len(self._edge_shares.get(edge, ())):  # a group has no lasting clients
            rows = to_device(self._edge_shares[edge], labels.device)
            result["members_accuracy"] = evaluate(logits[rows], labels[rows]).accuracy
            result["members_examples"] = len(rows)
        return result

    @property
    def classes_only_at_clients(self) -> np.typing.NDArray[np.bool_]:
        """Whether the server lacks labels of each class. One kept from ``init`` needs none."""
        experiment = self._experiment
        numbers = np.arange(len(experiment.dataset.classes))
        labels = experiment.dataset.train.labels[experiment.partition.server]
        return ~np.isin(numbers, labels) & (numbers < len(numbers) - experiment.kept_classes)

    @functools.cached_property
    def _objective(self) -> CrossEntropy:
        experiment = self._experiment
        labelled = experiment.dataset.train.take(experiment.partition.server)
        images = self._pipeline.samples(labelled.images)
        labels = to_device(labelled.labels, experiment.device)
        view = getattr(self._pipeline.views, experiment.settings.server_views)
        only_at_clients = self.classes_only_at_clients
        if experiment.settings.labels_at == "both" and only_at_clients.any():
            spared = torch.tensor(only_at_clients, device=experiment.device)
            return PartialCrossEntropy(images, labels, view, spared)
        return CrossEntropy(images, labels, view)

    @functools.cached_property
    def _evaluation_samples(self) -> Samples:
        images = self._experiment.evaluation_split.images
        return self.learner.evaluation.samples(images)

    @functools.cached_property
    def _edge_shares(self) -> dict[str, Indices]:
        shares, edge = self._experiment.evaluation_shares, self._experiment.partition.edge
        clients = {f"edge-{each}": np.flatnonzero(edge == each) for each in np.unique(edge)}
        return {name: np.concatenate([shares[k] for k in ids]) for name, ids in clients.items()}

    @out_of_memory_advice()
    def _logits(self, weights: Weights) -> torch.Tensor:
        self.learner.load(weights)
        pipeline, images = self.learner.evaluation, self._evaluation_samples
        logits = functools.partial(logits_of, pipeline.model, view=pipeline.views.plain)
        size = batch_size(images)
        if self._threads == 1 or len(images) <= size:
            return logits(images)
        # The workers' cores are idle meanwhile. The batches are the same, and so are the bits.
        with ThreadPoolExecutor(self._threads) as pool:
            pieces = (subset(images, slice(k, k + size)) for k in range(0, len(images), size))
            return torch.cat(list(pool.map(logits, pieces)))

    def _calibrated_weights(self) -> Weights:
        images = self._objective.images
        count = max(1, math.ceil(len(images) / batch_size(images, CALIBRATION_BATCH)))
        rows = torch.arange(len(images)).tensor_split(count)
        norms.calibrate(self._model, (self._experiment.views.plain(images[k]) for k in rows))
        return self.learner.weights()

    @out_of_memory_advice()
    def _train(
        self,
        weights: Weights,
        recipe: training.Recipe,
        rate: Callable[[float], float],
        server_round: int,
        sub_round: int,
    ) -> tuple[Weights, dict[str, float]]:
        settings = self._experiment.settings
        self.learner.load(weights)
        rng = stream(settings.seed, "server", server_round, sub_round)
        metrics = training.train(self._pipeline.model, self._objective, recipe, rng, rate)
        trained = self._calibrated_weights()
        if not all(np.isfinite(array).all() for array in trained.values()):
            raise RunError(
                f"the server's training diverged to NaN or infinity in round {server_round}. Start "
                f"a new run with less than lr = {settings.lr}, with clip-norm, or with a robust "
                "edge-rule if clients may be bad; --init takes this run's last good model."
            )
        return trained, metrics


def _layers(parameters: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[0] or name for name in parameters))


def _idle_warning(idle: list[str]) -> str:
    layers = _layers(idle)
    more = f" and {len(layers) - 5} more" if len(layers) > 5 else ""
    return (
        f"a trial did not train {', '.join(layers[:5])}{more}: the loss has no gradient there, or "
        "the optimizer leaves it out"
    )

"""Clients that train a dense network on their labels by SGD, many of them in one step."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from numpy.random import Generator
from torch import Tensor

from fedflower.core.import_paths import is_plugin
from fedflower.experiment.components import Experiment
from fedflower.experiment.learner import Learner
from fedflower.learning import training
from fedflower.learning.dense import DenseStack, stacks_exactly
from fedflower.learning.devices import Weights, out_of_memory_advice, seed_of
from fedflower.learning.objectives import Batch, CrossEntropy
from fedflower.learning.optimizers import LocalSGD
from fedflower.methods.base import LocalData
from fedflower.methods.hooks import LocalResult
from fedflower.methods.supervised import LabelsOnly, Supervised

# Of one network's weights, and of a stack's. Larger ones leave the processor's caches.
NETWORK_BYTES, STACK_BYTES = 2**19, 2**23
Trained = tuple[Weights, LocalResult]
Training = Callable[[], Trained]


class _Member(NamedTuple):
    data: LocalData
    rng: Generator


@dataclasses.dataclass
class _Group:
    """Clients that take the same steps from the same weights, and then their results."""

    weights: Weights
    steps: int
    rate: Callable[[float], float]
    members: list[_Member] = dataclasses.field(default_factory=list)
    results: list[Trained] | Exception | None = None


class DenseTrainer:
    """Gathers the clients that ``prepare`` before any of them trains, and trains them as a stack.

    Each gets the bits that it would get alone, so an engine may group clients as it likes.
    """

    def __init__(
        self, learner: Learner, recipe: training.Recipe, parameters: dict[str, Tensor]
    ) -> None:
        self._views, self._recipe = learner.training.views, recipe
        self._shapes = {name: each.shape for name, each in parameters.items()}
        self._threads = torch.get_num_threads()
        size = sum(each.nbytes for each in parameters.values())
        # Several threads would split a product in one way for a stack, and in another for one.
        self._most = STACK_BYTES // size if size <= NETWORK_BYTES and self._threads == 1 else 1
        self._open: dict[tuple[int, ...], _Group] = {}

    @classmethod
    def of(
        cls, experiment: Experiment, learner: Learner, recipe: training.Recipe
    ) -> "DenseTrainer | None":
        """Return the trainer, if the run's clients are of this kind. A GPU has its graphs."""
        has_hooks = type(experiment.method) not in (Supervised, LabelsOnly) or recipe.needs_autograd
        if has_hooks or is_plugin(experiment.settings.augment):
            return None
        if experiment.device.type != "cpu" or recipe.optimizer is not LocalSGD:
            return None
        model = learner.training.model
        input_dims = 1 + len(experiment.dataset.shape) if model is learner.model else 2
        parameters = training.trains_densely(model, recipe, input_dims, experiment.device)
        return cls(learner, recipe, parameters) if parameters else None

    def prepare(
        self,
        weights: Weights,
        data: LocalData,
        rng: Generator,
        rate: Callable[[float], float],
        turn: tuple[int, int],
    ) -> Training | None:
        """Return what trains a client, unless it has nothing to do or another model's weights.

        Clients of one ``turn``, a cloud round and an edge round, have the same ``rate``. Those
        of one edge have views of the same read-only bytes as their ``weights``.
        """
        steps = self._recipe.steps_for(len(data.labelled))
        if not steps or {name: each.shape for name, each in weights.items()} != self._shapes:
            return None
        key = (steps, *turn, *(each.ctypes.data for each in weights.values()))
        group = self._open.get(key)
        if group is None or len(group.members) == self._most:
            group = self._open[key] = _Group(weights, steps, rate)
        group.members.append(_Member(data, rng))
        place = len(group.members) - 1
        return lambda: self._results(group)[place]

    def _results(self, group: _Group) -> list[Trained]:
        self._open.clear()
        if group.results is None:
            try:
                group.results = [x for part in self._parts(group) for x in self._train(group, part)]
            except Exception as error:  # its members have drawn from their streams, so none retries
                group.results = error
        if isinstance(group.results, Exception):
            raise group.results
        return group.results

    def _parts(self, group: _Group) -> list[list[_Member]]:
        torch.set_num_threads(self._threads)
        members, shapes, recipe = group.members, tuple(self._shapes.values()), self._recipe
        if len(members) > 1 and stacks_exactly(
            shapes, len(members), recipe.batch_size, recipe.options
        ):
            return [members]
        return [[each] for each in members]

    @out_of_memory_advice()
    @torch.inference_mode()
    def _train(self, group: _Group, members: Sequence[_Member]) -> list[Trained]:
        start = [torch.tensor(group.weights[name], dtype=torch.float32) for name in self._shapes]
        stack = DenseStack.of_copies(start, len(members))
        step, batches = stack.sgd(self._recipe.options), self._batches(members, group.steps)
        losses = training.summed_loss(step, batches, group.steps, self._recipe.lr, group.rate)
        arrays = {name: x.numpy() for name, x in zip(self._shapes, stack.parameters, strict=True)}
        for array in arrays.values():
            array.flags.writeable = False  # so that a reply need not copy it
        results = []
        for k, (member, loss) in enumerate(zip(members, losses.tolist(), strict=True)):
            metrics = {"steps": group.steps, "loss": loss / group.steps}
            metrics["num-examples"] = len(member.data.labelled)
            weights = {name: array[k] for name, array in arrays.items()}
            results.append((weights, LocalResult(metrics, {}, None, None)))
        return results

    def _batches(self, members: Sequence[_Member], steps: int) -> Iterator[Batch]:
        """Yield the batches that a method with hooks would get, stacked."""
        each_clients = []
        for data, rng in members:
            seed_of(rng)  # unused, but such a method draws it
            objective = CrossEntropy(data.labelled, data.targets, self._views.moved)
            each_clients.append(training.batches(objective, steps, self._recipe.batch_size, rng))
        for batches in zip(*each_clients, strict=True):
            images, labels = zip(*batches, strict=True)
            views = self._views.plain(torch.cat(images))
            yield views.reshape(len(members), self._recipe.batch_size, -1), torch.stack(labels)

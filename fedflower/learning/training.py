"""The one training loop, for clients and the server alike."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from fedflower.learning import cuda_graphs
from fedflower.learning.dense import DenseStack, dense_parameters
from fedflower.learning.devices import Precision, Weights, autocast, repeatable, to_device
from fedflower.learning.kept_classes import KEPT_CLASSES, TEACHER
from fedflower.learning.objectives import Batch, Objective, cross_entropy
from fedflower.learning.optimizers import LocalSGD, MakeOptimizer, StepOptions
from fedflower.learning.samples import values_in_one

# Views are made for many steps at once, since each operation has a fixed cost for a call.
# A CPU's chunk fits its cache. The chunk size sets the order of random draws, and so the result.
PIXELS_AT_ONCE = 2**19
PIXELS_AT_ONCE_ON_CUDA = 2**23

Step = Callable[[Batch, float], Tensor]  # trains on a batch at a learning rate, and gives the loss


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The hyperparameters of local training. ``epochs``, if set, replaces ``steps``.

    ``proximal_mu`` adds FedProx's mu/2 |w - w0|² to the loss, where w0 is the first model.
    ``precision`` is that of the layers' arithmetic; the weights always keep their dtype.
    """

    steps: int | None
    epochs: float | None = None
    batch_size: int
    lr: float
    momentum: float = 0.0
    weight_decay: float = 0.0
    clip_norm: float = 0.0
    proximal_mu: float = 0.0
    precision: Precision = "auto"
    optimizer: MakeOptimizer = LocalSGD
    classes: int = 0
    needs_autograd: bool = False  # the quicker kinds of step leave no gradient for a hook to read

    @property
    def options(self) -> StepOptions:
        """What the optimiser needs beside the learning rate."""
        return StepOptions(
            self.momentum, self.weight_decay, self.clip_norm, self.proximal_mu, self.classes
        )

    def steps_for(self, samples: int) -> int:
        """Return the number of steps on a set of this size."""
        if not samples:
            return 0
        if self.epochs is not None:
            return math.ceil(self.epochs * samples / self.batch_size)
        return self.steps or 0


def train(
    model: nn.Module,
    objective: Objective,
    recipe: Recipe,
    rng: Generator,
    rate: Callable[[float], float] = lambda _: 1.0,
    on_step_end: Callable[[nn.Module, float], None] = lambda _model, _lr: None,
) -> dict[str, float]:
    """Take steps from a fresh optimiser, and return the metrics to report.

    ``rate`` maps the share of these steps already taken to a factor on the learning rate.
    """
    steps = recipe.steps_for(len(objective.images))
    if not steps:
        return {"steps": 0} | objective.metrics()
    step = _stepper(model, objective, recipe)

    def observed(batch: Batch, lr: float) -> Tensor:
        loss = step(batch, lr)
        with torch.no_grad():
            on_step_end(model, lr)
        return loss

    with repeatable(objective.images.device, rng):
        inputs = batches(objective, steps, recipe.batch_size, rng)
        loss = float(summed_loss(observed, inputs, steps, recipe.lr, rate)) / steps
        return {"steps": steps, "loss": loss} | objective.metrics()


def summed_loss(
    step: Step, inputs: Iterator[Batch], steps: int, lr: float, rate: Callable[[float], float]
) -> Tensor:
    """Take a step on each of so many batches, one at least, and return the sum of their losses."""
    losses = (step(batch, lr * rate(number / steps)) for number, batch in enumerate(inputs))
    return sum(losses, next(losses) + 0)  # a CUDA graph's next replay overwrites its loss


def gradient(model: nn.Module, objective: Objective, size: int, rng: Generator) -> Weights:
    """Return the sum of the batch gradients over one pass, in float32, without taking a step."""
    model.train().zero_grad()
    steps = math.ceil(len(objective.images) / size)
    with repeatable(objective.images.device, rng):
        for batch in batches(objective, steps, size, rng):
            torch.autograd.backward(objective.loss(model, batch))
    return {
        name: np.array((torch.zeros_like(p) if p.grad is None else p.grad).cpu().numpy(), order="C")
        for name, p in model.named_parameters()
        if p.requires_grad
    }


def batches(objective: Objective, steps: int, size: int, rng: Generator) -> Iterator[Batch]:
    """Yield full batches of inputs, shuffling again and going on when the data runs out."""
    if not steps:
        return
    images = objective.images
    order = objective.order(steps * size, rng)
    pixels = PIXELS_AT_ONCE_ON_CUDA if images.device.type == "cuda" else PIXELS_AT_ONCE
    at_once = size * max(1, pixels // (size * values_in_one(images)))
    for start in range(0, len(order), at_once):
        index = to_device(order[start : start + at_once], images.device)
        inputs = objective.inputs(index, rng)
        if steps == 1:
            yield inputs
        else:
            yield from zip(*(torch.split(tensor, size) for tensor in inputs), strict=True)


def trains_densely(
    model: nn.Module, recipe: Recipe, input_dims: int, device: torch.device
) -> dict[str, Tensor] | None:
    """Return the model's parameters, if a ``DenseStack`` can take its steps on labels."""
    has_more_terms = recipe.proximal_mu or getattr(model, KEPT_CLASSES, 0)
    if has_more_terms or not isinstance(autocast(recipe.precision, device), nullcontext):
        return None
    return dense_parameters(model, input_dims)


def _stepper(model: nn.Module, objective: Objective, recipe: Recipe) -> Step:
    """Return the quickest kind of step that fits the model and the loss."""
    if recipe.needs_autograd or not objective.is_replayable or getattr(model, TEACHER, None):
        return _autograd_step(model, objective, recipe)
    return (
        _replayed_step(model, objective, recipe)
        or _dense_step(model, objective, recipe)
        or _autograd_step(model, objective, recipe)
    )


def _replayed_step(model: nn.Module, objective: Objective, recipe: Recipe) -> Step | None:
    device = objective.images.device
    if recipe.optimizer is not LocalSGD or not cuda_graphs.can_replay(model, device):
        return None
    replays = cuda_graphs.restart(model.train(), recipe.options, recipe.precision)
    loss_function = objective.loss_function()

    def step(batch: Batch, lr: float) -> Tensor:
        loss, labels = replays.step(model, loss_function, batch, lr)
        objective.record_pseudo_labels(labels)
        return loss

    return step


def _dense_step(model: nn.Module, objective: Objective, recipe: Recipe) -> Step | None:
    """Return the step of a stack of one network, which shares the model's memory."""
    images = objective.images
    if objective.loss_function() is not cross_entropy:
        return None
    if not (parameters := trains_densely(model, recipe, len(images.shape), images.device)):
        return None
    stack = DenseStack([each.detach()[None] for each in parameters.values()])
    if recipe.optimizer is LocalSGD:
        sgd_step = stack.sgd(recipe.options)
        return lambda batch, lr: sgd_step(tuple(each[None] for each in batch), lr)[0]
    optimizer = recipe.optimizer(model, recipe.options)

    def step(batch: Batch, lr: float) -> Tensor:
        losses, gradients = stack.gradients(tuple(each[None] for each in batch))
        for parameter, stacked in zip(parameters.values(), gradients, strict=True):
            parameter.grad = stacked[0]
        optimizer.descend(lr)
        return losses[0]

    return step


def _autograd_step(model: nn.Module, objective: Objective, recipe: Recipe) -> Step:
    precision = autocast(recipe.precision, objective.images.device)
    optimizer = recipe.optimizer(model.train(), recipe.options)
    teacher = getattr(model, TEACHER, None)

    def step(batch: Batch, lr: float) -> Tensor:
        with precision:
            loss = objective.loss(model, batch)
            if teacher:
                loss = loss + teacher.loss(model, batch[0])
        return optimizer.step(loss, lr)

    return step

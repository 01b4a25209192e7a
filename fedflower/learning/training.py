"""The one training loop, for clients and the server alike."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from fedflower.data.dataset import Indices
from fedflower.learning.devices import Weights, to_device

# Views are made for many steps at once, since each operation has a fixed cost for a call.
PIXELS_AT_ONCE = 2**19


class Objective(ABC):
    """A loss over ``images``, the set that a party trains on. It may be empty."""

    images: Tensor

    @property
    def size(self) -> int:
        """The number of samples that the party reports."""
        return len(self.images)

    def order(self, length: int, rng: Generator) -> Indices:
        """Return the next ``length`` samples: whole passes, each in a fresh random order."""
        samples = len(self.images)
        passes = [rng.permutation(samples) for _ in range(math.ceil(length / samples))]
        return np.concatenate(passes)[:length]

    @abstractmethod
    def inputs(self, index: Tensor, rng: Generator) -> tuple[Tensor, ...]:
        """Return what ``loss`` needs for these samples, each tensor with a row for each."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: tuple[Tensor, ...], rng: Generator) -> Tensor:
        """Return the loss on some rows of ``inputs``."""

    def metrics(self) -> dict[str, float]:
        """Return what the party reports beside its loss."""
        return {}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How long and how fast to train. ``epochs``, where set, takes the place of ``steps``.

    ``proximal_mu`` adds FedProx's mu/2 |w - w0|² to the loss, where w0 is the first model.
    """

    steps: int | None
    epochs: float | None = None
    batch_size: int
    lr: float
    momentum: float = 0.0
    weight_decay: float = 0.0
    clip_norm: float = 0.0
    proximal_mu: float = 0.0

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
) -> dict[str, float]:
    """Take SGD steps from a fresh optimiser, and return the metrics to report.

    ``rate`` maps the share of these steps already taken to a factor on the learning rate.
    """
    steps = recipe.steps_for(len(objective.images))
    if not steps:
        return {"steps": 0} | objective.metrics()
    torch.manual_seed(int(rng.integers(2**63)))  # dropout draws from the global generator
    parameters = list(model.parameters())
    optimiser = torch.optim.SGD(
        parameters,
        lr=recipe.lr,
        momentum=recipe.momentum,
        nesterov=recipe.momentum > 0,
        weight_decay=recipe.weight_decay,
    )
    anchors = [p.detach().clone() for p in parameters] if recipe.proximal_mu else []
    model.train()
    total = torch.zeros((), device=objective.images.device)
    for step, batch in enumerate(batches(objective, steps, recipe.batch_size, rng)):
        optimiser.param_groups[0]["lr"] = recipe.lr * rate(step / steps)
        optimiser.zero_grad()
        loss = objective.loss(model, batch, rng)
        if anchors:
            squares = [(p - w0).square().sum() for p, w0 in zip(parameters, anchors, strict=True)]
            loss = loss + recipe.proximal_mu / 2 * torch.stack(squares).sum()
        torch.autograd.backward(loss)
        if recipe.clip_norm:
            nn.utils.clip_grad_norm_(parameters, recipe.clip_norm)
        optimiser.step()
        total += loss.detach()
    return {"steps": steps, "loss": total.item() / steps} | objective.metrics()


def gradient(model: nn.Module, objective: Objective, size: int, rng: Generator) -> Weights:
    """Return the sum of the batch gradients over one pass, without taking a step."""
    torch.manual_seed(int(rng.integers(2**63)))
    model.train().zero_grad()
    steps = math.ceil(len(objective.images) / size)
    for batch in batches(objective, steps, size, rng) if steps else ():
        torch.autograd.backward(objective.loss(model, batch, rng))
    return {
        name: np.array((torch.zeros_like(p) if p.grad is None else p.grad).cpu().numpy(), order="C")
        for name, p in model.named_parameters()
    }


def batches(
    objective: Objective, steps: int, size: int, rng: Generator
) -> Iterator[tuple[Tensor, ...]]:
    """Yield full batches of inputs, shuffling again and going on when the data runs out."""
    images = objective.images
    order = objective.order(steps * size, rng)
    at_once = size * max(1, PIXELS_AT_ONCE // (size * images[0].numel()))
    for start in range(0, len(order), at_once):
        index = to_device(order[start : start + at_once], images.device)
        inputs = objective.inputs(index, rng)
        for first in range(0, len(index), size):
            yield tuple(tensor[first : first + size] for tensor in inputs)

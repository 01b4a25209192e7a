"""Objectives: a loss, with the samples and views that feed it.

A replayable loss function holds no data, draws nothing and reads nothing back from the device.
Equal loss functions therefore launch the same kernels, and a CUDA graph captured for one client
serves the next.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from fedflower.data.dataset import Indices
from fedflower.learning.devices import to_device
from fedflower.learning.heads import as_logits
from fedflower.learning.kept_classes import sparing_kept_classes
from fedflower.learning.samples import Samples

Batch = tuple[Tensor, ...]
Outcome = tuple[Tensor, Tensor | None]  # the loss, and any pseudo-labels that it made
PseudoLabels = tuple[Tensor, Tensor]  # positions among a client's unlabelled images, and classes
LossFunction = Callable[[nn.Module, Batch], Outcome]
RandomView = Callable[[Tensor, Generator], Tensor]
MASKED = -1  # in place of a pseudo-label that is not confident enough


class Objective(ABC):
    """A loss over ``images``, the set that a client or the server trains on. It may be empty.

    A subclass gives ``inputs``, and a ``loss_function`` unless that is the cross-entropy.
    """

    images: Samples
    is_replayable = True  # as a CUDA graph, which runs no Python

    @property
    def size(self) -> int:
        """The number of samples to report."""
        return len(self.images)

    def order(self, length: int, rng: Generator) -> Indices:
        """Return the next ``length`` samples: whole passes, each in a fresh random order."""
        samples = len(self.images)
        passes = [rng.permutation(samples) for _ in range(math.ceil(length / samples))]
        return np.concatenate(passes)[:length]

    @abstractmethod
    def inputs(self, index: Tensor, rng: Generator) -> Batch:
        """Return what the loss needs for these samples, each tensor with a row for each."""

    def loss_function(self) -> LossFunction:
        """Return the function from a model and some rows of ``inputs`` to the loss."""
        return cross_entropy

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Apply the loss function, and record any pseudo-labels that it makes."""
        loss, labels = self.loss_function()(model, batch)
        self.record_pseudo_labels(labels)
        return loss

    def record_pseudo_labels(self, labels: Tensor | None) -> None:  # noqa: B027
        """Record the pseudo-labels that the loss function made in one step."""

    def pseudo_labels(self) -> PseudoLabels | None:
        """Return the pseudo-labels that were trained on, if any were made."""
        return None

    def metrics(self) -> dict[str, float]:
        """Return what to report beside the loss."""
        return {}


def class_loss(model: nn.Module, logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    """Return the cross-entropy, in float32, of a model's logits with labels or pseudo-labels."""
    logits = sparing_kept_classes(model, logits.float(), labels)
    return functional.cross_entropy(logits, labels, reduction=reduction)


def cross_entropy(model: nn.Module, batch: Batch) -> Outcome:
    """Return the mean cross-entropy of views with their labels."""
    return class_loss(model, as_logits(model(batch[0])), batch[1]), None


@dataclass
class CrossEntropy(Objective):
    """Cross-entropy with given labels, on one random view of each image."""

    images: Samples
    labels: Tensor
    view: RandomView

    def inputs(self, index: Tensor, rng: Generator) -> Batch:
        """Return the views and their labels."""
        return self.view(self.images[index], rng), self.labels[index]


@dataclass
class PartialCrossEntropy(CrossEntropy):
    """Cross-entropy without the ``spared`` classes, which it would otherwise train away."""

    spared: Tensor

    def inputs(self, index: Tensor, rng: Generator) -> Batch:
        """Return the views, their labels, and for each which classes to leave out."""
        return *super().inputs(index, rng), self.spared.repeat(len(index), 1)

    def loss_function(self) -> LossFunction:
        """Return the cross-entropy over the other classes."""
        return _partial_cross_entropy


def _partial_cross_entropy(model: nn.Module, batch: Batch) -> Outcome:
    views, labels, spared = batch
    return class_loss(model, as_logits(model(views)).masked_fill(spared, -math.inf), labels), None


@dataclass(frozen=True)
class _PlusLabels:
    """Cross-entropy on the first two tensors, views and labels, plus another loss on the rest."""

    unlabelled: LossFunction

    def __call__(self, model: nn.Module, batch: Batch) -> Outcome:
        first, _ = cross_entropy(model, batch[:2])
        second, labels = self.unlabelled(model, batch[2:])
        return first + second, labels


class WithLabels(Objective):
    """The loss of a client with some labels: each step adds a labelled batch, with weight 1."""

    def __init__(self, unlabelled: Objective, labelled: CrossEntropy) -> None:
        self._unlabelled, self._labelled = unlabelled, labelled
        self._both = len(unlabelled.images) > 0
        self.images = unlabelled.images if self._both else labelled.images
        self.is_replayable = unlabelled.is_replayable or not self._both

    @property
    def size(self) -> int:
        """The samples of both kinds."""
        return self._unlabelled.size + self._labelled.size

    def order(self, length: int, rng: Generator) -> Indices:
        """Return the next unlabelled samples, or labelled ones if none was accepted."""
        return (self._unlabelled if self._both else self._labelled).order(length, rng)

    def inputs(self, index: Tensor, rng: Generator) -> Batch:
        """Return labelled inputs, followed by the unlabelled ones."""
        if not self._both:
            return self._labelled.inputs(index, rng)
        sampled = to_device(self._labelled.order(len(index), rng), index.device)
        return *self._labelled.inputs(sampled, rng), *self._unlabelled.inputs(index, rng)

    def metrics(self) -> dict[str, float]:
        """Report what the unlabelled loss does."""
        return self._unlabelled.metrics()

    def loss_function(self) -> LossFunction:
        """Return the sum of the two losses."""
        return _PlusLabels(self._unlabelled.loss_function()) if self._both else cross_entropy

    def record_pseudo_labels(self, labels: Tensor | None) -> None:
        """Pass the pseudo-labels on to the loss that made them."""
        self._unlabelled.record_pseudo_labels(labels)

    def pseudo_labels(self) -> PseudoLabels | None:
        """Return the unlabelled loss's pseudo-labels."""
        return self._unlabelled.pseudo_labels()

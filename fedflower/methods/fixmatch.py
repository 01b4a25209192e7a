"""FixMatch (Sohn et al. 2020, arXiv 2001.07685) at each client: the method ``consistency``.

SSFL (Zhang et al. 2021, arXiv 2008.11364) trains its clients so. In each step, the local model
makes the pseudo-labels anew. With p = softmax(model(weak(x))), and no gradient through p,

    loss = mean((max(p) >= threshold) * cross_entropy(model(strong(x)), argmax(p)))

The mean is over the whole batch, not over the images that the mask keeps.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from numpy.random import Generator
from torch import Tensor, nn

from fedflower.learning.augment.views import Views
from fedflower.learning.heads import as_logits
from fedflower.learning.objectives import (
    MASKED,
    Batch,
    LossFunction,
    Objective,
    Outcome,
    PseudoLabels,
    RandomView,
    class_loss,
)
from fedflower.methods.base import LocalData, PseudoLabelling


@dataclass(kw_only=True)
class FixMatch(PseudoLabelling):
    """The method."""

    def unlabelled_objective(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        """Return the loss on a weak view and an independent strong one."""
        loss = ConsistencyLoss(self.threshold)
        return OnlinePseudoLabels(loss, data, (views.weak, views.strong))


@dataclass(frozen=True)
class ConsistencyLoss:
    """The pure loss function."""

    threshold: float

    def __call__(self, model: nn.Module, batch: Batch) -> Outcome:
        """Return the loss and the pseudo-labels, from one forward pass over both views."""
        weak, strong = as_logits(model(torch.cat(batch[:2]))).chunk(2)
        return self._masked_loss(model, weak, strong, *batch[2:])

    def _masked_loss(
        self, model: nn.Module, teacher: Tensor, student: Tensor, relabel: Tensor | None = None
    ) -> Outcome:
        confidence, labels = teacher.detach().float().softmax(dim=1).max(dim=1)
        if relabel is not None:  # for each sample, the target that each pseudo-label stands for
            labels = relabel.gather(1, labels[:, None]).flatten()
        mask = confidence >= self.threshold
        losses = class_loss(model, student, labels, reduction="none")
        return (losses * mask).mean(), labels.where(mask, MASKED)


class OnlinePseudoLabels(Objective):
    """A loss that makes pseudo-labels in each step, from some ``views`` of each image."""

    def __init__(self, loss: LossFunction, data: LocalData, views: Sequence[RandomView]) -> None:
        self.images, self._loss, self._views = data.unlabelled, loss, views
        self._relabel = data.relabel
        self._positions: list[Tensor] = []
        self._labels: list[Tensor] = []  # they stay on the device, so that no step waits for it

    def inputs(self, index: Tensor, rng: Generator) -> Batch:
        """Return the views."""
        self._positions.append(index)
        images = self.images[index]
        views = tuple(view(images, rng) for view in self._views)
        # A loss function holds no tensor, so any relabelling is one more input.
        return views if self._relabel is None else (*views, self._relabel.expand(len(index), -1))

    def loss_function(self) -> LossFunction:
        """Return the loss."""
        return self._loss

    def record_pseudo_labels(self, labels: Tensor | None) -> None:
        """Keep the pseudo-labels of one step."""
        if labels is not None:
            self._labels.append(labels.clone())  # a CUDA graph's next step would overwrite them

    def pseudo_labels(self) -> PseudoLabels | None:
        """Return the confident pseudo-labels of all steps."""
        if not self._labels:
            return None
        positions, labels = torch.cat(self._positions), torch.cat(self._labels)
        return positions[labels != MASKED], labels[labels != MASKED]

    def metrics(self) -> dict[str, float]:
        """Report the share of pseudo-labels that were confident."""
        if not self._labels:
            return {}
        labels = torch.cat(self._labels)
        return {"accepted": (labels != MASKED).sum().item() / len(labels)}

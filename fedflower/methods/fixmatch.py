"""FixMatch (Sohn et al. 2020, arXiv 2001.07685) at each client: the method ``consistency``.

SSFL (Zhang et al. 2021, arXiv 2008.11364) trains its clients so. In each step, the local model
makes the pseudo-labels anew. With p = softmax(model(weak(x))), and no gradient through p,

    loss = mean((max(p) >= threshold) * cross_entropy(model(strong(x)), argmax(p)))

The mean is over the whole batch, not over the images that the mask keeps.
"""

from dataclasses import dataclass

import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from fedflower.learning.augment.views import Views
from fedflower.learning.logits import as_logits
from fedflower.learning.objectives import (
    MASKED,
    Batch,
    Draws,
    LossFunction,
    Objective,
    Outcome,
    PseudoLabels,
)
from fedflower.methods.base import LocalData, PseudoLabelling


@dataclass(frozen=True, kw_only=True)
class FixMatch(PseudoLabelling):
    """The method. It holds only its threshold, so it is also the pure loss function."""

    def __call__(self, model: nn.Module, batch: Batch, _draws: Draws) -> Outcome:
        """Return the loss and the pseudo-labels, from one forward pass over both views."""
        weak, strong = as_logits(model(torch.cat(batch[:2]))).chunk(2)
        return self._masked_loss(weak, strong, *batch[2:])

    def views_of(self, images: Tensor, views: Views, rng: Generator) -> Batch:
        """Return a weak view and an independent strong one."""
        return views.weak(images, rng), views.strong(images, rng)

    def _masked_loss(
        self, teacher: Tensor, student: Tensor, relabel: Tensor | None = None
    ) -> Outcome:
        confidence, labels = teacher.detach().float().softmax(dim=1).max(dim=1)
        if relabel is not None:  # for each sample, the target that each pseudo-label stands for
            labels = relabel.gather(1, labels[:, None]).flatten()
        mask = confidence >= self.threshold
        losses = functional.cross_entropy(student.float(), labels, reduction="none")
        return (losses * mask).mean(), labels.where(mask, MASKED)

    def _unlabelled(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        return _OnlinePseudoLabels(self, data, views)


class _OnlinePseudoLabels(Objective):
    def __init__(self, method: FixMatch, data: LocalData, views: Views) -> None:
        self.images, self._method, self._views = data.unlabelled, method, views
        self._relabel = data.relabel
        self._positions: list[Tensor] = []
        self._labels: list[Tensor] = []  # they stay on the device, so that no step waits for it

    def inputs(self, index: Tensor, rng: Generator) -> Batch:
        self._positions.append(index)
        views = self._method.views_of(self.images[index], self._views, rng)
        # A loss function holds no tensor, so any relabelling is one more input.
        return views if self._relabel is None else (*views, self._relabel.expand(len(index), -1))

    def loss_function(self) -> LossFunction:
        return self._method

    def record_pseudo_labels(self, labels: Tensor | None) -> None:
        if labels is not None:
            self._labels.append(labels.clone())  # a CUDA graph's next step would overwrite them

    def pseudo_labels(self) -> PseudoLabels | None:
        if not self._labels:
            return None
        positions, labels = torch.cat(self._positions), torch.cat(self._labels)
        return positions[labels != MASKED], labels[labels != MASKED]

    def metrics(self) -> dict[str, float]:
        if not self._labels:
            return {}
        labels = torch.cat(self._labels)
        return {"accepted": (labels != MASKED).sum().item() / len(labels)}

"""Self-training, the simpler baseline of SSFL (Zhang et al. 2021, arXiv 2008.11364).

It is FixMatch with one weak view v on both sides. With p = softmax(model(v)) in evaluation mode,

    loss = mean((max(p) >= threshold) * cross_entropy(model(v), argmax(p)))
"""

from dataclasses import dataclass

import torch
from numpy.random import Generator
from torch import nn

from fedflower.learning.augment.views import Views
from fedflower.learning.heads import as_logits
from fedflower.learning.objectives import Batch, Objective, Outcome
from fedflower.methods.base import LocalData, PseudoLabelling
from fedflower.methods.fixmatch import ConsistencyLoss, OnlinePseudoLabels


@dataclass(kw_only=True)
class SelfTraining(PseudoLabelling):
    """The method."""

    def unlabelled_objective(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        """Return the loss on one weak view."""
        return OnlinePseudoLabels(_SelfTrainingLoss(self.threshold), data, (views.weak,))


class _SelfTrainingLoss(ConsistencyLoss):
    def __call__(self, model: nn.Module, batch: Batch) -> Outcome:
        with torch.no_grad():
            teacher = as_logits(model.eval()(batch[0]))
        return self._masked_loss(model, teacher, as_logits(model.train()(batch[0])), *batch[1:])

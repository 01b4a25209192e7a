"""Self-training, the simpler baseline of SSFL (Zhang et al. 2021, arXiv 2008.11364).

It is FixMatch with one weak view v on both sides. With p = softmax(model(v)) in evaluation mode,

    loss = mean((max(p) >= threshold) * cross_entropy(model(v), argmax(p)))
"""

from dataclasses import dataclass

import torch
from numpy.random import Generator
from torch import Tensor, nn

from fedflower.learning.augment.views import Views
from fedflower.learning.logits import as_logits
from fedflower.learning.objectives import Batch, Draws, Outcome
from fedflower.methods.fixmatch import FixMatch


@dataclass(frozen=True, kw_only=True)
class SelfTraining(FixMatch):
    """The method, and its pure loss function."""

    def __call__(self, model: nn.Module, batch: Batch, _draws: Draws) -> Outcome:
        """Return the loss and the pseudo-labels, which a pass in evaluation mode makes."""
        with torch.no_grad():
            teacher = as_logits(model.eval()(batch[0]))
        return self._masked_loss(teacher, as_logits(model.train()(batch[0])), *batch[1:])

    def views_of(self, images: Tensor, views: Views, rng: Generator) -> Batch:
        """Return one weak view."""
        return (views.weak(images, rng),)

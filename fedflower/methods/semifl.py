"""SemiFL's alternate training (Diao et al. 2022, arXiv 2106.01432): the method ``alternate``.

The received model pseudo-labels a weak view of each image once, before training. Over the
images x whose pseudo-label y is confident,

    loss = cross_entropy(model(strong(x)), y)

``mix`` adds Mixup with a random image x' and its pseudo-label y', confident or not. With one
weight s from Beta(mix, mix) for the batch, and z = model(s * weak(x) + (1 - s) * weak(x')),

    loss += s * cross_entropy(z, y) + (1 - s) * cross_entropy(z, y')

``balance`` is not in the paper. It samples an image in proportion to the size of its pseudo-class
to the power of -balance. Otherwise a class that the model favours gets more of the steps, and so
is favoured more.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator
from torch import Tensor, nn

from fedflower.learning.augment.views import Views
from fedflower.learning.devices import to_device
from fedflower.learning.heads import as_logits
from fedflower.learning.objectives import (
    Batch,
    LossFunction,
    Objective,
    Outcome,
    class_loss,
    cross_entropy,
)
from fedflower.methods.base import LocalData, PseudoLabelling
from fedflower.methods.pseudo_labels import FixedPseudoLabels, weak_probabilities


@dataclass(kw_only=True)
class SemiFL(PseudoLabelling):
    """Clients learn the received model's confident pseudo-labels, made once for a message."""

    mix: float = 0.0  # the alpha of SemiFL's Mixup loss, 0.75 in the paper; 0 leaves it out
    balance: float = 1.0  # 1 samples each pseudo-class equally often; the paper has 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.mix <= 1000:
            raise ValueError("mix must be from 0 (off) to 1000; SemiFL uses 0.75.")
        if not 0 <= self.balance <= 1:
            raise ValueError("balance must be from 0 (off) to 1.")

    def unlabelled_objective(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        """Return the loss on the received model's confident pseudo-labels."""
        probabilities = weak_probabilities(model, data, views, rng)
        accepted = probabilities.amax(dim=1) >= self.threshold
        if self.mix:
            return _WithMixup(self.mix, probabilities, accepted, data, views, self.balance)
        return FixedPseudoLabels(probabilities, accepted, data, views, self.balance)


def _mixup_loss(model: nn.Module, batch: Batch) -> Outcome:
    loss, _ = cross_entropy(model, batch)
    _, labels, weak, partners, partner_labels, shares = batch
    share = shares[0]  # every input has a row for each image, and the first serves the batch
    logits = as_logits(model(share * weak + (1 - share) * partners)).float()
    first, second = (class_loss(model, logits, each) for each in (labels, partner_labels))
    return loss + share * first + (1 - share) * second, None


class _WithMixup(FixedPseudoLabels):
    def __init__(self, mix: float, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._mix = mix

    def inputs(self, index: Tensor, rng: Generator) -> Batch:
        fixed, offered, weak = super().inputs(index, rng), self._data.unlabelled, self._views.weak
        sampled = to_device(rng.integers(len(offered), size=len(index)), index.device)
        images, partners = weak(self.images[index], rng), weak(offered[sampled], rng)
        shares = rng.beta(self._mix, self._mix, size=len(index)).astype(np.float32)
        return *fixed, images, partners, self._all_labels[sampled], to_device(shares, index.device)

    def loss_function(self) -> LossFunction:
        return _mixup_loss

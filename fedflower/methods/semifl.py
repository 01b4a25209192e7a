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

import numpy as np
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from fedflower.data.dataset import Indices
from fedflower.learning.augment.views import Views
from fedflower.learning.devices import to_device
from fedflower.learning.evaluation import logits_of
from fedflower.learning.logits import as_logits
from fedflower.learning.objectives import (
    Batch,
    CrossEntropy,
    Draws,
    LossFunction,
    Objective,
    Outcome,
    cross_entropy,
)
from fedflower.methods.base import LocalData, PseudoLabelling


@dataclass(frozen=True, kw_only=True)
class SemiFL(PseudoLabelling):
    """Clients learn the received model's confident pseudo-labels, made once for a message."""

    mix: float = 0.0  # the alpha of SemiFL's Mixup loss, 0.75 in the paper; 0 leaves it out
    balance: float = 1.0  # 1 samples each pseudo-class equally often; the paper has 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mix < 0:
            raise ValueError("mix must be 0 (off) or more; SemiFL uses 0.75.")
        if not 0 <= self.balance <= 1:
            raise ValueError("balance must be from 0 (off) to 1.")

    def _unlabelled(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        return _FixedPseudoLabels(self, model, data, views, rng)


def _mixup_loss(model: nn.Module, batch: Batch, draws: Draws) -> Outcome:
    loss, _ = cross_entropy(model, batch, draws)
    (_, labels, weak, partners, partner_labels), (share,) = batch, draws
    logits = as_logits(model(share * weak + (1 - share) * partners)).float()
    own, other = (functional.cross_entropy(logits, each) for each in (labels, partner_labels))
    return loss + share * own + (1 - share) * other, None


class _FixedPseudoLabels(CrossEntropy):
    def __init__(
        self, method: SemiFL, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> None:
        logits = logits_of(model, data.unlabelled, lambda batch: views.weak(batch, rng))
        confidence, labels = logits.softmax(dim=1).max(dim=1)
        labels = labels if data.relabel is None else data.relabel[labels]
        accepted = (confidence >= method.threshold).nonzero().flatten()
        super().__init__(data.unlabelled[accepted], labels[accepted], views.strong)
        self._offered, self._pseudo_labels = data.unlabelled, labels
        self._weak, self._mix, self._balance = views.weak, method.mix, method.balance

    def order(self, length: int, rng: Generator) -> Indices:
        if not self._balance:
            return super().order(length, rng)
        labels = self.labels.cpu().numpy()
        weights = np.bincount(labels)[labels] ** -float(self._balance)
        return rng.choice(len(labels), length, p=weights / weights.sum())

    def inputs(self, index: Tensor, rng: Generator) -> Batch:
        fixed = super().inputs(index, rng)
        if not self._mix:
            return fixed
        sampled = to_device(rng.integers(len(self._offered), size=len(index)), index.device)
        weak, partners = (
            self._weak(self.images[index], rng),
            self._weak(self._offered[sampled], rng),
        )
        return *fixed, weak, partners, self._pseudo_labels[sampled]

    def draws(self, rng: Generator) -> tuple[float, ...]:
        return (float(rng.beta(self._mix, self._mix)),) if self._mix else ()

    def metrics(self) -> dict[str, float]:
        return {"accepted": len(self.images) / len(self._offered)}

    def loss_function(self) -> LossFunction:
        return _mixup_loss if self._mix else cross_entropy

"""Pseudo-labels that the received model makes once, for all the steps of a message."""

import numpy as np
from numpy.random import Generator
from torch import Tensor, nn

from fedflower.data.dataset import Indices
from fedflower.learning.augment.views import Views
from fedflower.learning.evaluation import logits_of
from fedflower.learning.objectives import CrossEntropy, PseudoLabels
from fedflower.learning.samples import subset
from fedflower.methods.base import LocalData

SHARE_STEPS = 6


def weak_logits(model: nn.Module, data: LocalData, views: Views, rng: Generator) -> Tensor:
    """Return the model's logits for one weak view of each unlabelled image."""
    return logits_of(model, data.unlabelled, lambda batch: views.weak(batch, rng))


def weak_probabilities(model: nn.Module, data: LocalData, views: Views, rng: Generator) -> Tensor:
    """Return the model's class probabilities for one weak view of each unlabelled image."""
    return weak_logits(model, data, views, rng).softmax(dim=1)


def responsibilities(logits: Tensor) -> Tensor:
    """Return the class probabilities under the client's class shares, which EM estimates.

    That is Saerens et al. 2002. Each class counts one image more than it has.
    """
    q = logits.softmax(dim=1)
    for _ in range(SHARE_STEPS):
        q = (logits + (q.sum(dim=0) + 1).log()).softmax(dim=1)
    return q


class FixedPseudoLabels(CrossEntropy):
    """Cross-entropy on strong views of the ``accepted`` images, with their likeliest classes.

    An image is sampled in proportion to the size of its pseudo-class to the power of -balance.
    """

    def __init__(
        self, probabilities: Tensor, accepted: Tensor, data: LocalData, views: Views, balance: float
    ) -> None:
        self._all_labels = data.relabelled(probabilities.max(dim=1).indices)
        self._accepted = kept = accepted.nonzero().flatten()
        super().__init__(subset(data.unlabelled, kept), self._all_labels[kept], views.strong)
        self._data, self._views, self._balance = data, views, balance

    def order(self, length: int, rng: Generator) -> Indices:
        """Return the next samples."""
        if not self._balance:
            return super().order(length, rng)
        labels = self.labels.cpu().numpy()
        weights = np.bincount(labels)[labels] ** -float(self._balance)
        return rng.choice(len(labels), length, p=weights / weights.sum())

    def pseudo_labels(self) -> PseudoLabels:
        """Return the accepted pseudo-labels."""
        return self._accepted, self.labels

    def metrics(self) -> dict[str, float]:
        """Report the share of images that were accepted."""
        return {"accepted": len(self.images) / len(self._data.unlabelled)}

"""The adaptive thresholds of (FL)² (Lee et al. 2024, arXiv 2410.23227): the method ``adaptive``.

It is SemiFL with a threshold for each client and class. With q the received model's
probabilities for a weak view, and means over the client's unlabelled images,

    tau = mean(max(q)),    tau(c) = tau * mean(q)(c) / max(mean(q))

    loss = cross_entropy(model(strong(x)), argmax(q))    where max(q) >= tau(argmax(q))
"""

from dataclasses import dataclass

from numpy.random import Generator
from torch import Tensor, nn

from fedflower.learning.augment.views import Views
from fedflower.learning.objectives import Objective
from fedflower.methods.base import LocalData, Method
from fedflower.methods.pseudo_labels import FixedPseudoLabels, weak_probabilities


@dataclass(kw_only=True)
class Adaptive(Method):
    """The method. ``balance`` is that of ``alternate``, and is not in the paper."""

    uses_unlabelled = True

    balance: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.balance <= 1:
            raise ValueError("balance must be from 0 (off) to 1.")

    def unlabelled_objective(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        """Return the loss on the pseudo-labels that reach their class's threshold."""
        probabilities = weak_probabilities(model, data, views, rng)
        return AdaptivePseudoLabels(probabilities, data, views, self.balance)


def thresholds(probabilities: Tensor) -> Tensor:
    """Return tau(c) for each class. The largest of them is tau."""
    confidence, shares = probabilities.amax(dim=1), probabilities.mean(dim=0)
    tau = confidence.mean().minimum(confidence.max())  # rounding must not lift it above them all
    return tau * (shares / shares.max())


class AdaptivePseudoLabels(FixedPseudoLabels):
    """The loss on the pseudo-labels that reach their class's threshold."""

    def __init__(
        self, probabilities: Tensor, data: LocalData, views: Views, balance: float
    ) -> None:
        self._thresholds = thresholds(probabilities)
        self._confidence, labels = probabilities.max(dim=1)
        accepted = self._confidence >= self._thresholds[labels]
        super().__init__(probabilities, accepted, data, views, balance)

    def metrics(self) -> dict[str, float]:
        """Report tau too."""
        return super().metrics() | {"threshold": self._thresholds.max().item()}

"""The losses that the training methods are made of."""

from collections.abc import Callable
from dataclasses import dataclass

from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from fedflower.learning.augment.views import Views
from fedflower.learning.evaluation import logits_of
from fedflower.learning.training import Objective


@dataclass
class CrossEntropy(Objective):
    """Cross-entropy with given labels, on one random view of each image."""

    images: Tensor
    labels: Tensor
    view: Callable[[Tensor, Generator], Tensor]

    def inputs(self, index: Tensor, rng: Generator) -> tuple[Tensor, ...]:
        """Return the views and their labels."""
        return self.view(self.images[index], rng), self.labels[index]

    def loss(self, model: nn.Module, batch: tuple[Tensor, ...], rng: Generator) -> Tensor:
        """Return the batch's mean cross-entropy."""
        return functional.cross_entropy(model(batch[0]), batch[1])


class FixedPseudoLabels(CrossEntropy):
    """SemiFL's client loss (Diao et al. 2022, arXiv 2106.01432).

    The model labels a weak view of every image once, before training. The images whose
    confidence reaches the threshold are then learnt from strong views.
    """

    def __init__(
        self, model: nn.Module, images: Tensor, views: Views, threshold: float, rng: Generator
    ) -> None:
        logits = logits_of(model, images, lambda batch: views.weak(batch, rng))
        confidence, guesses = logits.softmax(dim=1).max(dim=1)
        accepted = confidence >= threshold
        super().__init__(images[accepted], guesses[accepted], views.strong)
        self._offered = len(images)

    def metrics(self) -> dict[str, float]:
        """Report the share of pseudo-labels that were accepted."""
        return {"accepted": len(self.images) / self._offered}

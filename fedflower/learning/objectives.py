"""The losses that the training methods are made of."""

from collections.abc import Callable
from dataclasses import dataclass

from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from fedflower.learning.augment.views import Views
from fedflower.learning.devices import to_device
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
        self._offered, self._guesses = images, guesses

    def metrics(self) -> dict[str, float]:
        """Report the share of pseudo-labels that were accepted."""
        return {"accepted": len(self.images) / len(self._offered)}


class MixedPseudoLabels(FixedPseudoLabels):
    """SemiFL's whole client loss: the loss above, plus Mixup with any of the client's images.

    Each accepted image is paired with a random one, confident or not. With one weight
    λ ~ Beta(alpha, alpha) for the batch, the blend of their weak views must predict the same
    blend of their pseudo-labels.
    """

    def __init__(
        self,
        model: nn.Module,
        images: Tensor,
        views: Views,
        threshold: float,
        rng: Generator,
        alpha: float,
    ) -> None:
        super().__init__(model, images, views, threshold, rng)
        self._weak, self._alpha = views.weak, alpha

    def inputs(self, index: Tensor, rng: Generator) -> tuple[Tensor, ...]:
        """Return strong views and labels, then weak views, then the partners' and their labels."""
        partners = to_device(rng.integers(len(self._offered), size=len(index)), index.device)
        return (
            *super().inputs(index, rng),
            self._weak(self.images[index], rng),
            self._weak(self._offered[partners], rng),
            self._guesses[partners],
        )

    def loss(self, model: nn.Module, batch: tuple[Tensor, ...], rng: Generator) -> Tensor:
        """Return the sum of the two losses, from separate forward passes."""
        _, labels, weak, partners, partner_labels = batch
        share = float(rng.beta(self._alpha, self._alpha))
        logits = model(share * weak + (1 - share) * partners)
        return (
            super().loss(model, batch, rng)
            + share * functional.cross_entropy(logits, labels)
            + (1 - share) * functional.cross_entropy(logits, partner_labels)
        )

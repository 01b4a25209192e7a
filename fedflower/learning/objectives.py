"""What the training methods are made of: a loss, with the samples and views that feed it."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from fedflower.data.dataset import Indices
from fedflower.learning import formulas
from fedflower.learning.augment.views import Views
from fedflower.learning.devices import to_device
from fedflower.learning.evaluation import logits_of
from fedflower.learning.formulas import Formula
from fedflower.learning.training import Objective


class _ByFormula(Objective):
    @abstractmethod
    def _formula(self) -> Formula: ...

    def formula(self) -> Formula | None:
        """Return the loss as a pure function."""
        return self._formula()

    def loss(self, model: nn.Module, batch: tuple[Tensor, ...], rng: Generator) -> Tensor:
        """Return the formula's value on a batch."""
        loss, accepted = self._formula()(model, batch, self.draws(rng))
        if accepted is not None:
            self.tally(accepted)
        return loss


@dataclass
class CrossEntropy(_ByFormula):
    """Cross-entropy with given labels, on one random view of each image."""

    images: Tensor
    labels: Tensor
    view: Callable[[Tensor, Generator], Tensor]

    def inputs(self, index: Tensor, rng: Generator) -> tuple[Tensor, ...]:
        """Return the views and their labels."""
        return self.view(self.images[index], rng), self.labels[index]

    def _formula(self) -> Formula:
        return formulas.cross_entropy


class FixedPseudoLabels(CrossEntropy):
    """SemiFL's client loss (Diao et al. 2022, arXiv 2106.01432).

    The model labels a weak view of every image once, before training. The images whose
    confidence reaches the threshold are then learnt from strong views.

    With ``mix``, each is also paired with a random image, confident or not. For one weight
    drawn from Beta(mix, mix) for the batch, the blend of their weak views must predict the
    same blend of their pseudo-labels.

    With ``balance``, which is not in the paper, an image is drawn in proportion to the size of
    its pseudo-class to the power of -balance. Otherwise a class that the model favours gets
    more of the steps, and so is favoured more.
    """

    def __init__(
        self,
        model: nn.Module,
        images: Tensor,
        views: Views,
        rng: Generator,
        *,
        threshold: float,
        mix: float,
        balance: float,
        relabel: Tensor | None = None,
    ) -> None:
        logits = logits_of(model, images, lambda batch: views.weak(batch, rng))
        confidence, guesses = logits.softmax(dim=1).max(dim=1)
        guesses = guesses if relabel is None else relabel[guesses]
        accepted = (confidence >= threshold).nonzero().flatten()
        super().__init__(images[accepted], guesses[accepted], views.strong)
        self._offered, self._guesses = images, guesses
        self._weak, self._mix, self._balance = views.weak, mix, balance

    def order(self, length: int, rng: Generator) -> Indices:
        """Return the next samples, evening out the pseudo-classes if asked to."""
        if not self._balance:
            return super().order(length, rng)
        labels = self.labels.cpu().numpy()
        weights = np.bincount(labels)[labels] ** -float(self._balance)
        return rng.choice(len(labels), length, p=weights / weights.sum())

    def inputs(self, index: Tensor, rng: Generator) -> tuple[Tensor, ...]:
        """Return strong views and labels; to mix, also weak views, partners and their labels."""
        fixed = super().inputs(index, rng)
        if not self._mix:
            return fixed
        drawn = to_device(rng.integers(len(self._offered), size=len(index)), index.device)
        weak, partners = self._weak(self.images[index], rng), self._weak(self._offered[drawn], rng)
        return *fixed, weak, partners, self._guesses[drawn]

    def draws(self, rng: Generator) -> tuple[float, ...]:
        """Return the batch's own share of each blend, if there are blends."""
        return (float(rng.beta(self._mix, self._mix)),) if self._mix else ()

    def metrics(self) -> dict[str, float]:
        """Report the share of pseudo-labels that were accepted."""
        return {"accepted": len(self.images) / len(self._offered)}

    def _formula(self) -> Formula:
        return formulas.with_blends if self._mix else formulas.cross_entropy


class Consistency(_ByFormula):
    """SSFL's consistency loss (Zhang et al. 2021, arXiv 2008.11364).

    In each step the model guesses on a weak view, and where it is confident it must give the
    same answer on a strong one. The sum is divided by the batch size, not by the number kept.
    """

    def __init__(
        self, images: Tensor, views: Views, threshold: float, relabel: Tensor | None = None
    ) -> None:
        self.images, self._views, self._threshold = images, views, threshold
        self._relabel = relabel
        self._accepted, self._seen = torch.zeros((), device=images.device), 0

    def inputs(self, index: Tensor, rng: Generator) -> tuple[Tensor, ...]:
        """Return a weak view and an independent strong one."""
        images = self.images[index]
        return self._views.weak(images, rng), self._views.strong(images, rng), *self._tables(index)

    def tally(self, accepted: Tensor) -> None:
        """Count on the device, so that no step waits for it."""
        self._accepted += accepted.sum()
        self._seen += len(accepted)

    def metrics(self) -> dict[str, float]:
        """Report the share of pseudo-labels that were accepted."""
        return {"accepted": self._accepted.item() / self._seen} if self._seen else {}

    def _formula(self) -> Formula:
        return formulas.Consistency(self._threshold)

    def _tables(self, index: Tensor) -> tuple[Tensor, ...]:
        """Return any relabelling as one more input, since a formula holds no tensor."""
        return () if self._relabel is None else (self._relabel.expand(len(index), -1),)


class SelfTraining(Consistency):
    """The same loss with one weak view on both sides. The guess is made in evaluation mode."""

    def inputs(self, index: Tensor, rng: Generator) -> tuple[Tensor, ...]:
        """Return one weak view."""
        return self._views.weak(self.images[index], rng), *self._tables(index)

    def _formula(self) -> Formula:
        return formulas.SelfTraining(self._threshold)


class WithLabels(Objective):
    """The loss of a client with some labels: each step adds a labelled batch, with weight 1."""

    def __init__(self, unlabelled: Objective, labelled: CrossEntropy) -> None:
        self._unlabelled, self._labelled = unlabelled, labelled
        self._both = len(unlabelled.images) > 0
        self.images = unlabelled.images if self._both else labelled.images

    @property
    def size(self) -> int:
        """The samples of both kinds."""
        return self._unlabelled.size + self._labelled.size

    def order(self, length: int, rng: Generator) -> Indices:
        """Return the next unlabelled samples, or labelled ones if none was accepted."""
        return (self._unlabelled if self._both else self._labelled).order(length, rng)

    def inputs(self, index: Tensor, rng: Generator) -> tuple[Tensor, ...]:
        """Return labelled inputs, followed by the unlabelled ones."""
        if not self._both:
            return self._labelled.inputs(index, rng)
        drawn = to_device(self._labelled.order(len(index), rng), index.device)
        return *self._labelled.inputs(drawn, rng), *self._unlabelled.inputs(index, rng)

    def loss(self, model: nn.Module, batch: tuple[Tensor, ...], rng: Generator) -> Tensor:
        """Return the sum of the two losses."""
        loss = self._labelled.loss(model, batch[:2], rng)
        return loss + self._unlabelled.loss(model, batch[2:], rng) if self._both else loss

    def metrics(self) -> dict[str, float]:
        """Report what the unlabelled loss does."""
        return self._unlabelled.metrics()

    def formula(self) -> Formula | None:
        """Return the sum of the two formulas, if each loss has one."""
        labelled, unlabelled = self._labelled.formula(), self._unlabelled.formula()
        if not self._both:
            return labelled
        return formulas.Sum(labelled, unlabelled) if labelled and unlabelled else None

    def draws(self, rng: Generator) -> tuple[float, ...]:
        """Return the unlabelled loss's draws."""
        return self._unlabelled.draws(rng) if self._both else ()

    def tally(self, accepted: Tensor) -> None:
        """Pass the pseudo-labels on to the loss that made them."""
        self._unlabelled.tally(accepted)

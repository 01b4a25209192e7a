"""What the training methods share: a client's data, and the choice of its objective."""

from dataclasses import dataclass
from typing import ClassVar

from numpy.random import Generator
from torch import Tensor, nn

from fedflower.learning.augment.views import Views
from fedflower.learning.objectives import CrossEntropy, Objective, WithLabels


@dataclass(frozen=True)
class LocalData:
    """One client's samples, on its device. The unlabelled ones have no labels to look at.

    ``relabel`` has an entry for each class. A client with one learns ``relabel[target]`` in
    place of every label and pseudo-label, as a label-flipping attacker does.
    """

    unlabelled: Tensor
    labelled: Tensor
    labels: Tensor
    relabel: Tensor | None = None

    @property
    def targets(self) -> Tensor:
        """What the client learns for its labelled images."""
        return self.labels if self.relabel is None else self.relabel[self.labels]


@dataclass(frozen=True, kw_only=True)
class Method:
    """A way for clients to train. The base class learns from whatever labels they hold."""

    uses_unlabelled: ClassVar[bool] = False
    clients_have_all_labels: ClassVar[bool] = False

    def objective(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        """Return the loss of a client that has just received ``model``."""
        labelled = CrossEntropy(data.labelled, data.targets, views.weak)
        if not (self.uses_unlabelled and len(data.unlabelled)):
            return labelled
        unlabelled = self._unlabelled(model, data, views, rng)
        return WithLabels(unlabelled, labelled) if labelled.size else unlabelled

    def _unlabelled(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        raise NotImplementedError(f"{type(self).__name__} has no loss for unlabelled images")


@dataclass(frozen=True, kw_only=True)
class PseudoLabelling(Method):
    """A method that learns from the pseudo-labels whose confidence reaches ``threshold``."""

    uses_unlabelled = True

    threshold: float = 0.95

    def __post_init__(self) -> None:
        if not 0 <= self.threshold <= 1:
            raise ValueError("threshold must be from 0 to 1.")

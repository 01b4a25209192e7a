"""Training methods: which loss a client minimises on what it holds."""

from dataclasses import dataclass
from typing import ClassVar

from numpy.random import Generator
from torch import Tensor, nn

from fedflower.core import registry
from fedflower.learning import objectives
from fedflower.learning.augment.views import Views
from fedflower.learning.training import Objective


@dataclass(frozen=True)
class LocalData:
    """One party's samples, on its device. The unlabelled ones have no labels to look at.

    ``relabel`` has an entry for each class. A party with one learns ``relabel[target]`` in
    place of every label and pseudo-label, as a label-flipping attacker does.
    """

    unlabelled: Tensor
    labelled: Tensor
    labels: Tensor
    relabel: Tensor | None = None

    @property
    def targets(self) -> Tensor:
        """What the party learns for its labelled images."""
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
        labelled = objectives.CrossEntropy(data.labelled, data.targets, views.weak)
        if not (self.uses_unlabelled and len(data.unlabelled)):
            return labelled
        unlabelled = self._unlabelled(model, data, views, rng)
        return objectives.WithLabels(unlabelled, labelled) if labelled.size else unlabelled

    def _unlabelled(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        raise NotImplementedError(f"{type(self).__name__} has no loss for unlabelled images")


@dataclass(frozen=True, kw_only=True)
class Supervised(Method):
    """Ordinary federated learning: clients have a label for every image."""

    clients_have_all_labels = True


@dataclass(frozen=True, kw_only=True)
class LabelsOnly(Method):
    """The baseline: the same steps on the same views of the labels, and no unlabelled image."""


@dataclass(frozen=True, kw_only=True)
class _PseudoLabelling(Method):
    uses_unlabelled = True

    threshold: float = 0.95

    def __post_init__(self) -> None:
        if not 0 <= self.threshold <= 1:
            raise ValueError("threshold must be from 0 to 1.")


@dataclass(frozen=True, kw_only=True)
class Alternate(_PseudoLabelling):
    """SemiFL: clients learn the received model's confident guesses, made once for a message."""

    mix: float = 0.0  # the alpha of SemiFL's Mixup loss, 0.75 in the paper; 0 leaves it out
    balance: float = 1.0  # 1 draws each pseudo-class equally often; the paper has 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mix < 0:
            raise ValueError("mix must be 0 (off) or more; SemiFL uses 0.75.")
        if not 0 <= self.balance <= 1:
            raise ValueError("balance must be from 0 (off) to 1.")

    def _unlabelled(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        return objectives.FixedPseudoLabels(
            model,
            data.unlabelled,
            views,
            rng,
            threshold=self.threshold,
            mix=self.mix,
            balance=self.balance,
            relabel=data.relabel,
        )


@dataclass(frozen=True, kw_only=True)
class Consistency(_PseudoLabelling):
    """SSFL: in each step, the local model's guess on a weak view teaches a strong view."""

    def _unlabelled(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        return objectives.Consistency(data.unlabelled, views, self.threshold, data.relabel)


@dataclass(frozen=True, kw_only=True)
class SelfTraining(_PseudoLabelling):
    """SSFL's simpler baseline: the guess teaches the weak view that it was made on."""

    def _unlabelled(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        return objectives.SelfTraining(data.unlabelled, views, self.threshold, data.relabel)


METHODS: registry.Registry[Method] = {
    "alternate": Alternate,
    "consistency": Consistency,
    "self-training": SelfTraining,
    "supervised": Supervised,
    "labels-only": LabelsOnly,
}

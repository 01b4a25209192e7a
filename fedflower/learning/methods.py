"""Training methods: what a client holds, and which loss it minimises."""

from dataclasses import dataclass
from typing import ClassVar

from numpy.random import Generator
from torch import Tensor, nn

from fedflower import parts
from fedflower.learning.augment.views import Views
from fedflower.learning.objectives import CrossEntropy, FixedPseudoLabels, MixedPseudoLabels
from fedflower.learning.training import Objective


@dataclass(frozen=True)
class LocalData:
    """One party's samples, on its device. The unlabelled ones have no labels to look at."""

    unlabelled: Tensor
    labelled: Tensor
    labels: Tensor


@dataclass(frozen=True, kw_only=True)
class Method:
    """A way for clients to train. The base class learns from whatever labels they hold."""

    clients_train: ClassVar[bool] = True
    clients_have_all_labels: ClassVar[bool] = False

    def objective(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        """Return the loss of a client that has just received ``model``."""
        return CrossEntropy(data.labelled, data.labels, views.weak)


@dataclass(frozen=True, kw_only=True)
class Supervised(Method):
    """Ordinary federated learning: clients have a label for every image."""

    clients_have_all_labels = True


@dataclass(frozen=True, kw_only=True)
class LabelsOnly(Method):
    """The baseline: the server takes the same steps on the same views, without clients."""

    clients_train = False


@dataclass(frozen=True, kw_only=True)
class Alternate(Method):
    """SemiFL: clients learn the received model's confident guesses, then the server fine-tunes."""

    threshold: float = 0.95
    mix: float = 0.0  # the alpha of SemiFL's Mixup loss, 0.75 in the paper; 0 leaves it out

    def __post_init__(self) -> None:
        if not 0 <= self.threshold <= 1:
            raise ValueError("threshold must be from 0 to 1.")
        if self.mix < 0:
            raise ValueError("mix must be 0 (off) or more; SemiFL uses 0.75.")

    def objective(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        """Label the client's images with the received model, and keep the confident ones."""
        if self.mix:
            return MixedPseudoLabels(model, data.unlabelled, views, self.threshold, rng, self.mix)
        return FixedPseudoLabels(model, data.unlabelled, views, self.threshold, rng)


METHODS: parts.Catalogue[Method] = {
    "alternate": Alternate,
    "supervised": Supervised,
    "labels-only": LabelsOnly,
}

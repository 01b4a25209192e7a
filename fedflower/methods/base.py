"""The method seam: what a client minimises, and what a method keeps and sends beside the model."""

from dataclasses import dataclass, field
from typing import ClassVar

from numpy.random import Generator
from torch import Tensor, nn

from fedflower.learning.augment.views import Views
from fedflower.learning.devices import Weights
from fedflower.learning.objectives import CrossEntropy, Objective, WithLabels
from fedflower.learning.samples import Samples

# For each statistic: its shape, and the least and the most that one client's values may be.
Ranges = dict[str, tuple[tuple[int, ...], float, float]]


@dataclass(frozen=True)
class LocalData:
    """One client's samples, on its device. The unlabelled ones have no labels to look at.

    ``relabel`` has an entry for each class. A client with one learns ``relabel[target]`` in
    place of every label and pseudo-label, as a label-flipping attacker does. ``broadcast`` came
    with the model, and ``state`` is what the client kept from its last message.
    """

    unlabelled: Samples
    labelled: Samples
    labels: Tensor
    relabel: Tensor | None = None
    broadcast: Weights = field(default_factory=dict)
    state: Weights = field(default_factory=dict)

    @property
    def targets(self) -> Tensor:
        """What the client learns for its labelled images."""
        return self.labels if self.relabel is None else self.relabel[self.labels]


@dataclass(frozen=True)
class ServerSide:
    """What a method has at the server: the model, which it may change, and the labelled samples."""

    model: nn.Module
    labelled: Samples
    labels: Tensor
    clients: int


@dataclass(frozen=True, kw_only=True)
class Method:
    """A way to train. The base class learns from whatever labels clients hold, and keeps nothing.

    A method holds only its options. Its state goes in and comes out as arrays, which checkpoints
    keep. With ``works_on_features``, its model is the linear head on a frozen backbone, and its
    samples are that backbone's features.
    """

    uses_unlabelled: ClassVar[bool] = False
    clients_have_all_labels: ClassVar[bool] = False
    works_on_features: ClassVar[bool] = False

    def objective(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        """Return the loss of a client that has just received ``model``."""
        labelled = CrossEntropy(data.labelled, data.targets, views.weak)
        if not (self.uses_unlabelled and len(data.unlabelled)):
            return labelled
        unlabelled = self._unlabelled(model, data, views, rng)
        return WithLabels(unlabelled, labelled) if labelled.size else unlabelled

    def weight(self, objective: Objective) -> float:
        """Return how much a client's update counts at its edge. With 0, the client abstains."""
        return objective.size

    def statistic_ranges(self, model: nn.Module, classes: int) -> Ranges:
        """Return the statistics that clients send up."""
        return {}

    def initial_server_state(self, server: ServerSide) -> Weights:
        """Return the server's state for round 1."""
        return {}

    def broadcast(self, state: Weights) -> Weights:
        """Return what clients get of the server's state."""
        return state

    def update_server(self, server: ServerSide, state: Weights, sums: Weights) -> Weights:
        """Return the server's next state, from the sums of a cloud round's statistics."""
        return state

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

"""The method seam: what a client minimises, and what a method keeps and sends beside the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from numpy.random import Generator
from torch import Tensor, nn

from fedflower.learning.augment.views import Views
from fedflower.learning.objectives import CrossEntropy, Objective, WithLabels
from fedflower.learning.samples import Samples

Tensors = dict[str, Tensor]
Values = Mapping[str, Any]  # tensors, arrays or numbers, by name
# For each statistic: its shape, and the least and the most that one client's values may be.
Ranges = Mapping[str, tuple[Sequence[int], float, float]]


class Release(NamedTuple):
    """The most that one image moves a sum, in the L2 norm, and the deviation of its noise."""

    bound: float
    noise: float


def cost_of(releases: Mapping[str, Release]) -> float:
    """Return what these releases take of a budget of image privacy. Costs add up."""
    return sum((each.bound / each.noise) ** 2 for each in releases.values())


@dataclass(frozen=True)
class LocalData:
    """One client's samples, on its device. The unlabelled ones have no labels to look at.

    ``relabel`` has an entry for each class. A client with one learns ``relabel[target]`` in
    place of every label and pseudo-label, as a label-flipping attacker does.
    """

    unlabelled: Samples
    labelled: Samples
    labels: Tensor
    relabel: Tensor | None = None

    @property
    def targets(self) -> Tensor:
        """What the client learns for its labelled images."""
        return self.relabelled(self.labels)

    def relabelled(self, classes: Tensor) -> Tensor:
        """Return what the client learns in place of these labels or pseudo-labels."""
        return classes if self.relabel is None else self.relabel.to(classes.device)[classes]


@dataclass(frozen=True)
class EarlierModel:
    """The model that ``init`` named: its classes by number, and any linear head on features.

    The data has the ``shared`` classes too, and no label of the ``kept`` ones.
    """

    shared: list[int]
    kept: list[int]
    head: tuple[Tensor, Tensor] | None


@dataclass(frozen=True)
class MethodContext:
    """What a method has at the server: the global model, which it may change, and the labels.

    ``labelled`` returns the server's samples and their labels. The first call may compute features.
    ``state`` is the server's, for ``statistic_ranges``.
    """

    model: nn.Module
    classes: int
    labelled: Callable[[], tuple[Samples, Tensor]]
    earlier: EarlierModel | None = None
    clients_have_labels: bool = True
    state: Tensors = field(default_factory=dict)


class Method:
    """A way to train. The base class learns from whatever labels clients hold, and keeps nothing.

    Each message, and each hook at the server, gets a fresh copy of the method. An attribute
    therefore lasts for one message, unless ``state_dict`` returns it.
    """

    supervised = False  # clients have a label for every image
    uses_unlabelled = False
    works_on_features = False  # its model is a linear head, and its samples a backbone's features

    statistics_norm: float | None = None  # a bound on the L2 norm of one client's statistics
    statistics_reducer: Literal["trimmed", "sum", "shares", "checked"] = "trimmed"  # at each tier
    compresses_statistics = False  # whether an uplink's compression applies to them

    spec = ""  # the setting that named the method
    context: MethodContext  # set for the hooks at the server

    @property
    def baseline(self) -> str:
        """The spec of the same learner without unlabelled images."""
        return "labels-only"

    def releases(self, broadcast: Tensors) -> dict[str, Release]:
        """Under image privacy, return the statistics that may leave a client in a round."""
        return {}

    # At a client, in the order of the calls.

    def load_state_dict(self, state: Tensors) -> None:
        """Take back what ``state_dict`` returned after this client's last message."""

    def on_train_start(self, model: nn.Module, broadcast: Tensors) -> None:
        """Receive the model, and what the server broadcast with it."""

    def objective(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        """Return the loss to minimise: cross-entropy on any labels, plus the unlabelled loss."""
        labelled = CrossEntropy(data.labelled, data.targets, views.weak)
        if not (self.uses_unlabelled and len(data.unlabelled)):
            return labelled
        unlabelled = self.unlabelled_objective(model, data, views, rng)
        return WithLabels(unlabelled, labelled) if labelled.size else unlabelled

    def unlabelled_objective(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        """Return the loss on the unlabelled images, of which the client has some."""
        raise NotImplementedError("a method that uses unlabelled images must give their loss")

    def on_step_end(self, model: nn.Module, lr: float) -> None:
        """Act after the optimiser's step, with the gradients still there and autograd off."""

    def aggregation_weight(self, objective: Objective) -> float:
        """Return how much the client's update counts at its edge. With 0, the client abstains."""
        return objective.size

    def on_train_end(self, model: nn.Module) -> Values:
        """Return the statistics to send up with the trained model."""
        return {}

    def state_dict(self) -> Values:
        """Return what the client keeps for its next message."""
        return {}

    # At the server.

    def statistic_ranges(self, model: nn.Module) -> Ranges:
        """Declare the statistics that clients send up in the next round."""
        return {}

    def initial_server_state(self, model: nn.Module) -> Values:
        """Return the server's state for round 1."""
        return {}

    def broadcast(self, state: Tensors) -> Values:
        """Return what clients get of the server's state."""
        return state

    def update_server_state(self, state: Tensors, sums: Tensors, clients: int) -> Values:
        """Return the server's next state, from the sums of a cloud round's statistics."""
        return state


@dataclass(kw_only=True)
class PseudoLabelling(Method):
    """A method that learns from the pseudo-labels whose confidence reaches ``threshold``."""

    uses_unlabelled = True

    threshold: float = 0.95

    def __post_init__(self) -> None:
        if not 0 <= self.threshold <= 1:
            raise ValueError("threshold must be from 0 to 1.")

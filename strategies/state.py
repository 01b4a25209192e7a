"""What one cloud round hands to the next, so a checkpoint is this value."""

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import internals
from .errors import RoundError
from .messaging import Arrays
from .report import RoundReport
from .rules import Vector, name_of
from .topology import Topology

MAX_LOST_ROUNDS = 3


@dataclass
class RoundState:
    """The state after cloud round ``round``. A round works on a copy, and replaces arrays in it.

    Attributes
    ----------
    arrays
        The cloud's model.
    topology
        Who takes part. Without one, the strategy finds it on the Grid.
    lost
        The rounds in a row, up to this one, that were lost to faults.
    momentum
        The cloud's velocity.
    sample_counts
        Each client's last reported count, by id, for edges whose clients state no size.
    group_models
        Each group's model, under ``GroupedStrategy``.
    components, moments
        By owner: what ``state_dict()`` of a rule, a strategy or an attack gave, and the moments
        of one of Flower's server optimisers.
    method, clients
        The method's state at the server and, in a simulation, at each client.
    """

    round: int
    arrays: Arrays
    topology: Topology | None = None
    lost: int = 0
    momentum: Vector | None = None
    sample_counts: dict[int, float] = field(default_factory=dict)
    group_models: dict[str, Arrays] = field(default_factory=dict)
    components: dict[str, dict[str, NDArray[Any] | None]] = field(default_factory=dict)
    moments: dict[str, Arrays] = field(default_factory=dict)
    method: Arrays = field(default_factory=dict)
    clients: dict[int, Arrays] = field(default_factory=dict)

    def copy(self, **changes: Any) -> "RoundState":
        """Return a state with these changes, whose entries can be replaced apart from these."""
        fields: dict[str, Any] = {
            name: copy.copy(value) if isinstance(value, dict) else value
            for name, value in vars(self).items()
        }
        return RoundState(**fields | changes)

    def save(self, owner: str, component: Any) -> None:
        """Keep a copy of a component's state, which it offers as torch's modules do."""
        if offers_state(component):
            self.components[owner] = _state_of(component)
        if moments := internals.moments(component):
            self.moments[owner] = {name: np.array(a, order="C") for name, a in moments.items()}

    def restore(self, owner: str, component: Any) -> None:
        """Give a component the state that was saved for ``owner``, if any was."""
        internals.restore_moments(component, copy.deepcopy(self.moments.get(owner, {})))
        if offers_state(component) and (saved := self.components.get(owner)):
            try:
                component.load_state_dict(copy.deepcopy(saved))
            except Exception as error:
                name = name_of(component)
                raise RoundError(f"load_state_dict of {name} raised {error!r}") from error


def offers_state(component: object) -> bool:
    """Tell whether an object has ``state_dict`` and ``load_state_dict``."""
    return hasattr(component, "state_dict") and hasattr(component, "load_state_dict")


def stop_if_lost(state: RoundState, report: RoundReport, limit: int = MAX_LOST_ROUNDS) -> None:
    """End a run whose last ``limit`` cloud rounds were all lost to faults."""
    if state.lost >= limit:
        rounds = f"{state.lost} cloud rounds in a row were" if state.lost > 1 else "the round was"
        raise RoundError(f"{rounds} lost to faults, such as: {report.warnings()[0]}")


def _state_of(component: Any) -> dict[str, NDArray[Any] | None]:
    what = f"state_dict of {name_of(component)}"
    try:
        state = {
            str(name): None if value is None else np.asarray(value).copy(order="C")
            for name, value in component.state_dict().items()
        }
    except Exception as error:
        raise RoundError(f"{what} failed with {error!r}") from error
    for name, array in state.items():
        if array is not None and array.dtype.kind not in "fiub":
            raise RoundError(f"{what} has {name!r}, which is no array or number")
    return state

"""The state of a rule or a strategy, kept among the arrays that a round hands to the next.

An object offers its state as torch's modules do: ``state_dict()`` returns arrays, numbers
or ``None`` by name, and ``load_state_dict(state)`` takes them back, numbers as arrays.
"""

import numpy as np

from .. import internals
from ..errors import RoundError
from ..messaging import Arrays
from ..rules import name_of


def offers_state(holder: object) -> bool:
    """Tell whether an object has both methods."""
    return hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")


def save_state(holder: object, memory: Arrays, owner: str) -> None:
    """Replace the entries of ``owner`` in ``memory`` by a copy of the object's state."""
    if offers_state(holder):
        state, unset = _offered(holder)
        _replace(memory, f"state/{owner}/", state)
        _replace(memory, f"unset/{owner}/", dict.fromkeys(unset, np.empty(0)))
    if internals.is_optimiser(holder):
        _replace(memory, f"moments/{owner}/", internals.moments(holder))


def load_state(holder: object, memory: Arrays, owner: str) -> None:
    """Give an object the state that was saved for ``owner``, if any was."""
    if internals.is_optimiser(holder):
        internals.restore_moments(holder, _entries(memory, f"moments/{owner}/"))
    unset = dict.fromkeys(_entries(memory, f"unset/{owner}/"))
    if offers_state(holder) and (state := _entries(memory, f"state/{owner}/") | unset):
        try:
            holder.load_state_dict(state)  # type: ignore[attr-defined]
        except Exception as error:
            raise RoundError(f"load_state_dict of {name_of(holder)} raised {error!r}") from error


def _offered(holder: object) -> tuple[Arrays, list[str]]:
    try:
        offered = holder.state_dict().items()  # type: ignore[attr-defined]
        state = {str(name): np.asarray(value) for name, value in offered if value is not None}
    except Exception as error:
        raise RoundError(f"state_dict of {name_of(holder)} failed with {error!r}") from error
    for name, array in state.items():
        if array.dtype.kind not in "fiub":
            raise RoundError(
                f"state_dict of {name_of(holder)} has {name!r}, which is no array or number"
            )
    return state, [str(name) for name, value in offered if value is None]


def _replace(memory: Arrays, prefix: str, state: Arrays) -> None:
    for name in [name for name in memory if name.startswith(prefix)]:
        del memory[name]
    memory.update({prefix + name: np.array(array, order="C") for name, array in state.items()})


def _entries(memory: Arrays, prefix: str) -> Arrays:
    return {k.removeprefix(prefix): a.copy() for k, a in memory.items() if k.startswith(prefix)}

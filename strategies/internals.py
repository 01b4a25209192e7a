"""All that this package knows of Flower's insides: what its strategies do not declare."""

import functools
from collections.abc import Iterable
from typing import Any

from flwr.app import Array, ArrayRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Bulyan, FedAvgM, FedMedian, FedTrimmedAvg, MultiKrum, Strategy
from flwr.serverapp.strategy.fedopt import FedOpt
from numpy.typing import NDArray

SUPERLINK_NODE_ID = 1
UNKNOWN_ERROR = 0  # Flower's code for an error that no ClientApp raised
# Optimiser state. ``current_arrays`` is not: it is set before each step.
MOMENTS = ("m_t", "v_t", "momentum_vector")
SAMPLING = ("fraction_train", "min_train_nodes", "min_available_nodes")


def array_of(dtype: str, shape: tuple[int, ...], stype: str, data: bytes) -> Array:
    """Return ``Array(dtype, shape, stype, data)``, whose own checks cost more than a small copy."""
    array = object.__new__(Array)
    vars(array).update(dtype=dtype, shape=shape, stype=stype, data=data)
    return array


def record_of(arrays: dict[str, Array]) -> ArrayRecord:
    """Return a record of these very arrays. ``ArrayRecord`` would check and rebuild each one."""
    record = ArrayRecord()
    vars(record)["_data"] = arrays
    return record


class HeldArray(Array):
    """An ``Array`` for use within one process, which makes its ``data`` only if that is read."""

    values: NDArray[Any]

    @classmethod
    def of(cls, values: NDArray[Any], dtype: str) -> "HeldArray":
        """Hold values that nobody will change."""
        array = object.__new__(cls)
        vars(array).update(dtype=dtype, shape=values.shape, stype="numpy.ndarray", values=values)
        return array

    @functools.cached_property
    def data(self) -> bytes:  # type: ignore[override]
        """The values in NumPy's format."""
        return Array(self.values).data

    @property
    def is_held(self) -> bool:
        """Whether nobody has read or replaced ``data``."""
        return "data" not in vars(self)

    def __eq__(self, other: object) -> bool:
        return array_of(self.dtype, self.shape, self.stype, self.data) == other


def in_order(grid: Grid, node_ids: Iterable[int]) -> list[int]:
    """Sort nodes by id; in Flower's simulation, whose ids are random, by their partition."""
    from flwr.superlink.grid import InMemoryGrid  # slow to import, and only Flower's Grids need it

    if not isinstance(grid, InMemoryGrid):
        return sorted(node_ids)
    made = {node.node_id: node.registered_at for node in grid.get_nodes()}  # a partition at a time
    return sorted(node_ids, key=lambda node: (made.get(node, ""), node))


def cause_in(line: str) -> str:
    """Return a ClientApp's error without the words that Flower's simulation puts around it."""
    return line.rpartition("Message: ")[2].removesuffix("'>")


def min_updates(strategy: object) -> int:
    """Return the fewest replies from which the strategy makes a model."""
    return 4 * strategy.num_malicious_nodes + 3 if isinstance(strategy, Bulyan) else 1


def trimmed(strategy: object, updates: int) -> int | None:
    """Return how many values the strategy cuts from each end, if it is of that kind."""
    if type(strategy) is FedTrimmedAvg:
        return int(strategy.beta * updates)
    return (updates - 1) // 2 if type(strategy) is FedMedian else None


def byzantine_allowance(strategy: object) -> int | None:
    """Return the number of bad replies that a strategy of Krum's family is set to withstand."""
    return strategy.num_malicious_nodes if isinstance(strategy, MultiKrum | Bulyan) else None


def unwrapped(strategy: object) -> object:
    """Return the strategy inside one of Flower's wrappers for differential privacy."""
    inner = getattr(strategy, "strategy", None)
    return inner if isinstance(inner, Strategy) else strategy


def is_optimiser(strategy: object) -> bool:
    """Tell whether the strategy has moments."""
    return isinstance(unwrapped(strategy), FedOpt | FedAvgM)


def only_averages(strategy: object) -> bool:
    """Tell whether, as far as is known, the strategy adds neither a step nor noise."""
    return not is_optimiser(strategy) and unwrapped(strategy) is strategy


def forget_model(strategy: object) -> None:
    """Have FedAvgM start from the next model that it is given, not from its own last result."""
    if isinstance(strategy := unwrapped(strategy), FedAvgM):
        strategy.current_arrays = None


def moments(strategy: object) -> dict[str, Any]:
    """Return a server optimiser's state. Anything else has none."""
    state: dict[str, Any] = {}
    for name in MOMENTS if is_optimiser(strategy) else ():
        held: Any = getattr(unwrapped(strategy), name, None) or {}
        pairs = held.items() if isinstance(held, dict) else enumerate(held)
        state |= {f"{name}/{key}": array for key, array in pairs}
    return state


def restore_moments(strategy: object, state: dict[str, Any]) -> None:
    """Give a server optimiser the state that ``moments`` returned."""
    for name in MOMENTS:
        held = {k.removeprefix(f"{name}/"): a for k, a in state.items() if k.startswith(f"{name}/")}
        if held:
            value = list(held.values()) if name == "momentum_vector" else held
            setattr(unwrapped(strategy), name, value)

"""What Flower's own strategies need and keep, which they do not declare."""

from typing import Any

from flwr.serverapp.strategy import Bulyan, FedAvgM, FedMedian, FedTrimmedAvg
from flwr.serverapp.strategy.fedopt import FedOpt

from .layout import Arrays

# Optimiser state. ``current_arrays`` is not: it is set before each step.
MOMENTS = ("m_t", "v_t", "momentum_vector")
HANDLED = (*MOMENTS, "current_arrays")
DRAW = ("fraction_train", "min_train_nodes", "min_available_nodes")


def min_updates(strategy: object) -> int:
    """Return the fewest replies from which the strategy makes a model."""
    return 4 * strategy.num_malicious_nodes + 3 if isinstance(strategy, Bulyan) else 1


def trimmed(strategy: object, updates: int) -> int | None:
    """Return how many values the strategy cuts from each end, if it is of that kind."""
    if isinstance(strategy, FedTrimmedAvg):
        return int(strategy.beta * updates)
    return (updates - 1) // 2 if isinstance(strategy, FedMedian) else None


def is_optimiser(strategy: object) -> bool:
    """Tell whether the strategy moves the model by more than an average of the replies."""
    return isinstance(strategy, FedOpt | FedAvgM)


def forget_model(strategy: object) -> None:
    """Have FedAvgM start from the next model that it is given, not from its own last result."""
    if isinstance(strategy, FedAvgM):
        strategy.current_arrays = None


def moments(strategy: object) -> Arrays:
    """Return a server optimiser's state."""
    state: Arrays = {}
    for name in MOMENTS:
        held: Any = getattr(strategy, name, None) or {}
        pairs = held.items() if isinstance(held, dict) else enumerate(held)
        state |= {f"{name}/{key}": array for key, array in pairs}
    return state


def restore_moments(strategy: object, state: Arrays) -> None:
    """Give a server optimiser the state that ``moments`` returned."""
    for name in MOMENTS:
        held = {k.removeprefix(f"{name}/"): a for k, a in state.items() if k.startswith(f"{name}/")}
        if held:
            setattr(strategy, name, list(held.values()) if name == "momentum_vector" else held)

"""Aggregation rules, from FedAvg's mean to Byzantine-robust ones.

A rule is any callable ``(updates, counts) -> array``, given equal 1-D float arrays and their
sample counts. It knows nothing of messages or tiers. One that cannot work on fewer than some
number of updates says so in an attribute ``min_updates``.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from .. import internals

Vector = NDArray[np.floating[Any]]
Rule = Callable[[Sequence[Vector], Sequence[float]], Vector]
Shares = NDArray[np.float64]  # for each update, how much of it was left out: from 0 to 1
Verdict = tuple[Vector, Shares | None]
T = TypeVar("T")


class WithStats(ABC, Generic[T]):
    """A rule or a filter that can also tell how much of each update it left out.

    Each class declares so anew, by ``stats=True``: a user's subclass may change the result, and
    the inherited shares would then not describe it.
    """

    has_stats: ClassVar[bool] = False

    def __init_subclass__(cls, *, stats: bool = False) -> None:
        super().__init_subclass__()
        cls.has_stats = stats

    @abstractmethod
    def aggregate_with_stats(
        self, updates: Sequence[Vector], counts: Sequence[float], /
    ) -> tuple[T, Shares | None]:
        """Return the result, and the share of each update that was left out."""

    def __call__(self, updates: Sequence[Vector], counts: Sequence[float], /) -> T:
        """Return the result alone."""
        return self.aggregate_with_stats(updates, counts)[0]


class Stateful(ABC):
    """A built-in rule or filter with state, which it offers by ``state_dict()``."""

    @abstractmethod
    def for_tier(self, tier: str, seed: int) -> Self:
        """Return a new one with the same options, for one tier of a run."""


def min_updates(rule: object) -> int:
    """Return the fewest updates that a rule, a filter or a Flower strategy works on."""
    return max(int(getattr(rule, "min_updates", 1)), internals.min_updates(rule))


def as_vectors(updates: Sequence[Vector]) -> tuple[list[Vector], np.dtype[Any]]:
    """Check that the updates are 1-D and equally long; return them and the result's dtype."""
    vectors = [np.asarray(update) for update in updates]
    shapes = {vector.shape for vector in vectors}
    if not vectors:
        raise ValueError("a rule needs at least one update")
    if len(shapes) > 1 or vectors[0].ndim != 1:
        raise ValueError(f"updates must be 1-D and equally long, not of shapes {sorted(shapes)}")
    dtype = np.result_type(*{vector.dtype for vector in vectors})
    return vectors, dtype if dtype.kind == "f" else np.dtype(np.float64)


def require_finite(values: Vector) -> None:
    """Refuse NaN and infinity, which have no place in an order or a sum."""
    if not np.isfinite(values).all():
        raise ValueError("updates must be finite, and one holds NaN or infinity")


def aggregate_with_stats(rule: Rule, updates: Sequence[Vector], counts: Sequence[float]) -> Verdict:
    """Call a rule, and learn how much of each update it left out, if it can tell."""
    if isinstance(rule, WithStats) and rule.has_stats:
        return rule.aggregate_with_stats(updates, counts)
    return rule(updates, counts), None


def name_of(rule: object) -> str:
    """Return what to call a rule, a filter or a strategy in a message."""
    plain = type(rule).__repr__ is object.__repr__
    return getattr(rule, "__name__", None) or (type(rule).__name__ if plain else repr(rule))


def require_whole(name: str, value: object, least: int = 1) -> int:
    """Return an argument that must be a whole number of at least ``least``."""
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of {least} or more, not {value!r}.")
    return int(value)

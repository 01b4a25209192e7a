"""Rules: functions that combine updates into one.

A rule is any callable ``(updates, counts) -> array``, given equal 1-D float arrays and their
sample counts. It knows nothing of messages or tiers. One that cannot work on fewer than some
number of updates says so in an attribute ``min_updates``.
"""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.floating[Any]]
Rule = Callable[[Sequence[Vector], Sequence[float]], Vector]
Shares = NDArray[np.float64]  # for each update, how much of it was left out: from 0 to 1
Verdict = tuple[Vector, Shares | None]


def min_updates(rule: object) -> int:
    """Return the fewest updates that the rule works on."""
    return int(getattr(rule, "min_updates", 1))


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


def judged(rule: Rule, updates: Sequence[Vector], counts: Sequence[float]) -> Verdict:
    """Call a rule, and learn how much of each update it left out, if it can tell."""
    # Only our own classes: a subclass may have another __call__, or another use for the name.
    if type(rule).__module__.startswith(__name__) and hasattr(rule, "judge"):
        verdict: Verdict = rule.judge(updates, counts)
        return verdict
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

"""How a tier feeds its rule: as a running sum where that is possible, else all at once."""

from typing import Protocol

import numpy as np

from .errors import BadReplyError, RoundError
from .rules import Rule, Vector
from .rules.means import Mean, WeightedMean


class Aggregator(Protocol):
    """Combines models, given one at a time, into an update to a base model."""

    def begin(self, base: Vector) -> None:
        """Start afresh from this model."""

    def add(self, model: Vector, count: float) -> None:
        """Take one checked model, whose vector the aggregator may keep."""

    def finish(self) -> Vector:
        """Return the combined update, and let go of the models."""


class RunningMean:
    """A mean in float64, whose memory does not grow with the number of clients."""

    def __init__(self, weighted: bool) -> None:
        self._weighted = weighted

    def begin(self, base: Vector) -> None:
        """Start afresh from this model."""
        self._base = base
        self._sum = np.zeros(len(base))
        self._weight = 0.0

    def add(self, model: Vector, count: float) -> None:
        """Add one update to the sum."""
        weight = count if self._weighted else 1
        update = np.subtract(model, self._base, dtype=np.float64)
        update *= weight
        update += self._sum
        if model.itemsize > 4 and not np.isfinite(update).all():  # narrower floats never get here
            raise BadReplyError("its values are so large that they overflow a float64 sum")
        self._sum = update
        self._weight += weight

    def finish(self) -> Vector:
        """Return the mean update."""
        return self._sum / self._weight


class VectorRule:
    """Holds a tier's updates, and calls the rule once on all of them."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule

    def begin(self, base: Vector) -> None:
        """Start afresh from this model."""
        self._base = base
        self._updates: list[Vector] = []
        self._counts: list[float] = []

    def add(self, model: Vector, count: float) -> None:
        """Keep one update."""
        update = model - self._base
        if not np.isfinite(update).all():  # two finite float32 values can differ by more
            update = np.subtract(model, self._base, dtype=np.float64)
        if not np.isfinite(update).all():
            raise BadReplyError("its distance from the model overflows a float64")
        self._updates.append(update)
        self._counts.append(count)

    def finish(self) -> Vector:
        """Return the rule's output, which must have the shape of an update."""
        updates, self._updates = self._updates, []
        name = getattr(self._rule, "__name__", None) or repr(self._rule)
        try:
            result = np.asarray(self._rule(updates, self._counts))
        except Exception as error:
            raise RoundError(f"the rule {name} raised {error!r}") from error
        if result.shape != self._base.shape or result.dtype.kind not in "fiu":
            raise RoundError(
                f"the rule {name} returned {result.dtype} of shape {result.shape}, "
                f"not floats of shape {self._base.shape}"
            )
        return result


def aggregator_for(rule: Rule) -> Aggregator:
    """Return the aggregator for a rule. A subclass of a mean is called like any other rule."""
    if type(rule) in (Mean, WeightedMean):
        return RunningMean(weighted=type(rule) is WeightedMean)
    return VectorRule(rule)

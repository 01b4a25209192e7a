"""A payload is one thing that an update carries. The model is the first; see ``statistics.py``.

Checks, compression, attacks, aggregation and privacy all work on whichever payloads are declared.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ..errors import BadReplyError
from ..messaging import Arrays, ModelSpec
from ..messaging.arrays import blocks
from ..rules import Shares, Vector
from .rule import TierRule
from .update import Update

Reduced = tuple[Vector | None, Shares | None]


class Reducer(Protocol):
    """Combines one payload of a step's updates, which it is given one at a time."""

    def add(self, arrays: Arrays, weight: float) -> None:
        """Take one child's arrays, or raise ``BadReplyError``."""

    def finish(self, rule: TierRule, senders: Sequence[Update]) -> Reduced:
        """Return the combined change, if any, and how much of each update it leaves out."""


class Payload(ABC):
    """The shapes, the bounds, the check and the reducer of one payload.

    Attributes
    ----------
    norm
        The most that a client's change may measure in the L2 norm, if that is bounded.
    compress
        Whether an uplink's compression applies.
    """

    spec: ModelSpec
    norm: float | None = None
    compress: bool = True

    @abstractmethod
    def origin(self, model: Arrays) -> Arrays:
        """Return what the change of a child that started from ``model`` is measured from."""

    @abstractmethod
    def reducer(self, rule: TierRule, model: Arrays) -> Reducer:
        """Return the reducer for a step that starts from ``model``."""

    @abstractmethod
    def from_sum(self, total: Vector, children: int) -> Vector:
        """Return the tier's change, given the sum of so many children's changes."""

    def check(self, arrays: Arrays) -> Arrays:
        """Return the arrays in the declared order and dtypes, or raise ``BadReplyError``."""
        return self.spec.check(arrays)

    def clamped(self, change: Vector) -> Vector:
        """Return the change, brought within the bounds that ``check`` holds it to."""
        return change


class ModelPayload(Payload):
    """The model. Its reducer is the tier's rule."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    def origin(self, model: Arrays) -> Arrays:
        return model

    def reducer(self, rule: TierRule, model: Arrays) -> Reducer:
        if rule.is_running_mean:
            return RunningMean(self.spec, model, weighted=rule.is_weighted)
        return HeldModels(self.spec, model)

    def from_sum(self, total: Vector, children: int) -> Vector:
        return total / children


class RunningMean:
    """A mean in float64, whose memory does not grow with the number of clients.

    Narrower models are summed as they are, since float64 has digits to spare for their changes.
    While all weights are equal, the sum leaves out that common factor, which saves a pass.
    """

    def __init__(self, spec: ModelSpec, base: Arrays, *, weighted: bool) -> None:
        self._spec, self._base, self._weighted = spec, base, weighted
        self._sum, self._weight = np.zeros(0), 0.0
        self._sums_changes = spec.dtype.itemsize > 4
        self._common: float | None = None

    def add(self, arrays: Arrays, weight: float) -> None:
        weight = weight if self._weighted else 1
        total = self._sum if self._weight else np.zeros(self._spec.size)
        if self._sums_changes:
            total = total + weight * self._spec.change(self._base, arrays)
            if not np.isfinite(total).all():
                raise BadReplyError("its values are so large that they overflow a float64 sum")
        elif not self._weight or weight == self._common:
            self._common = weight
            for name, span in self._spec.spans.items():
                total[span] += arrays[name].ravel()
        else:
            self._multiply_out(total)
            for name, span in self._spec.spans.items():
                values, sums = arrays[name].ravel(), total[span]
                for block in blocks(len(values)):
                    weighted = values[block].astype(np.float64)
                    weighted *= weight
                    sums[block] += weighted
        self._sum, self._weight = total, self._weight + weight

    def _multiply_out(self, total: Vector) -> None:
        if self._common is not None:
            total *= self._common
            self._common = None

    def finish(self, rule: TierRule, senders: Sequence[Update]) -> Reduced:
        mean, self._sum = self._sum, np.zeros(0)
        self._multiply_out(mean)
        mean /= self._weight
        for name, span in () if self._sums_changes else self._spec.spans.items():
            mean[span] -= self._base[name].ravel()
        return mean, None


class HeldModels:
    """Holds a step's models as vectors, for a rule that needs them all at once."""

    def __init__(self, spec: ModelSpec, base: Arrays) -> None:
        self._spec, self._base = spec, base
        self._models: list[Vector] = []

    def add(self, arrays: Arrays, weight: float) -> None:
        may_overflow = self._spec.dtype.itemsize > 4
        if may_overflow and not np.isfinite(self._spec.change(self._base, arrays)).all():
            raise BadReplyError("its distance from the model overflows a float64")
        self._models.append(self._spec.flatten(arrays))

    def finish(self, rule: TierRule, senders: Sequence[Update]) -> Reduced:
        models, self._models = self._models, []
        return rule.combine(self._spec, self._spec.flatten(self._base), models, senders)

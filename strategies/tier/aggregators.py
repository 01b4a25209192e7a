"""Aggregators feed a tier's rule: as a running sum where that is possible, else all at once."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ..adapters.flower import FlowerAdapter
from ..errors import BadReplyError, RoundError
from ..messaging.model_spec import ModelSpec, blocks
from ..messaging.replies import Update
from ..rules import Shares, Vector, aggregate_with_stats, name_of
from ..rules.filters import Filter, counts_after

Outcome = tuple[Vector | None, Shares | None]


class Aggregator(Protocol):
    """Combines one step's updates, given one at a time, into a change to the vector ``base``."""

    base: Vector

    def add(self, update: Update) -> None:
        """Take one update. The aggregator keeps none of its arrays."""

    def finish(self) -> Outcome:
        """Return the combined change, if any, and how much of each update it leaves out."""


class RunningMean:
    """A mean in float64, whose memory does not grow with the number of clients."""

    def __init__(self, spec: ModelSpec, base: Vector, *, weighted: bool) -> None:
        self.base, self._spec, self._weighted = base, spec, weighted
        self._sum, self._weight = np.zeros(len(base)), 0.0

    def add(self, update: Update) -> None:
        """Add one update to the sum, without joining its arrays into a vector."""
        weight = update.weight if self._weighted else 1
        may_overflow = self.base.itemsize > 4
        total = self._sum.copy() if may_overflow else self._sum
        for name, span in self._spec.spans.items():
            values, base, sums = update.arrays[name].reshape(-1), self.base[span], total[span]
            for block in blocks(slice(0, len(values))):
                change = np.subtract(values[block], base[block], dtype=np.float64)
                change *= weight
                sums[block] += change
        if may_overflow and not np.isfinite(total).all():
            raise BadReplyError("its values are so large that they overflow a float64 sum")
        self._sum = total
        self._weight += weight

    def finish(self) -> Outcome:
        """Return the mean change."""
        self._sum /= self._weight
        return self._sum, None


class Buffered:
    """Holds a tier's updates, passes them through any filters, and calls the rule once."""

    def __init__(
        self, spec: ModelSpec, base: Vector, steps: Sequence[Any], adapter: FlowerAdapter | None
    ) -> None:
        self.base, self._spec, self._adapter = base, spec, adapter
        *self._filters, self._rule = steps
        self._whole_models = adapter is not None and not self._filters
        self._held: list[Vector] = []
        self._senders: list[Update] = []

    def add(self, update: Update) -> None:
        """Keep one update as a vector."""
        model = self._spec.flatten(update.arrays)
        self._held.append(model if self._whole_models else self._update(model))
        self._senders.append(Update(update.sender, update.weight, update.metrics))

    def finish(self) -> Outcome:
        """Return the rule's output, which must have the shape of an update."""
        updates, self._held = self._held, []
        counts: Sequence[float] = [sender.weight for sender in self._senders]
        shares: list[Shares | None] = []
        update: Vector | None
        for step in self._filters:
            updates, counts, left_out = self._filter(step, updates, counts)
            shares.append(left_out)
        if self._adapter:
            if not self._whole_models:
                updates = [np.add(self.base, each) for each in updates]
            # A bucket goes by the name of one of the senders.
            senders = [s._replace(weight=n) for s, n in zip(self._senders, counts, strict=False)]
            model = self._adapter.combine(updates, senders, self._spec)
            update = None if model is None else model - self.base
        else:
            result, left_out = _call("rule", self._rule, updates, counts)
            update = self._checked("rule", self._rule, result)
            shares.append(left_out)
        return update, self._overall(shares)

    def _update(self, model: Vector) -> Vector:
        update = model - self.base
        if np.isfinite(update).all():
            return update
        update = np.subtract(model, self.base, dtype=np.float64)  # float32s can differ by more
        if not np.isfinite(update).all():
            raise BadReplyError("its distance from the model overflows a float64")
        return update

    def _filter(
        self, step: Any, updates: list[Vector], counts: Sequence[float]
    ) -> tuple[list[Vector], Sequence[float], Shares | None]:
        after = counts_after(step, counts)
        result, left_out = _call("filter", step, updates, counts)
        if not isinstance(result, Sequence | np.ndarray) or len(result) != len(after):
            raise RoundError(f"the filter {name_of(step)} must return {len(after)} updates")
        return [self._checked("filter", step, update) for update in result], after, left_out

    def _checked(self, kind: str, step: object, result: object) -> Vector:
        try:
            update = np.asarray(result)
        except ValueError:  # a ragged list
            update = np.asarray(result, object)
        if update.shape != self.base.shape or update.dtype.kind not in "fiu":
            raise RoundError(
                f"the {kind} {name_of(step)} returned {update.dtype} of shape {update.shape}, "
                f"not floats of shape {self.base.shape}"
            )
        return update

    def _overall(self, shares: list[Shares | None]) -> Shares | None:
        """Combine what each step left out, as far as an update is still one sender's."""
        kept = None
        for step, left_out in zip((*self._filters, self._rule), shares, strict=False):
            if left_out is not None:
                kept = (1 - left_out) * (1 if kept is None else kept)
            if not (isinstance(step, Filter) and step.keeps_senders):
                break
        return None if kept is None else 1 - kept


def _call(
    kind: str, step: Any, updates: list[Vector], counts: Sequence[float]
) -> tuple[object, Shares | None]:
    try:
        return aggregate_with_stats(step, updates, counts)
    except Exception as error:
        raise RoundError(f"the {kind} {name_of(step)} raised {error!r}") from error

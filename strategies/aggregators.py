"""How a tier feeds its rule: as a running sum where that is possible, else all at once."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from .errors import BadReplyError, RoundError
from .foreign import Foreign
from .layout import Arrays, Layout, blocks
from .rounds import Answer
from .rules import Shares, Vector, judged, name_of
from .rules.filters import Clip

Outcome = tuple[Vector | None, Shares | None]


class Aggregator(Protocol):
    """Combines models, given one at a time, into an update to a base model."""

    def begin(self, base: Vector) -> None:
        """Start afresh from this model."""

    def add(self, arrays: Arrays, sender: Answer) -> None:
        """Take one checked model. The aggregator keeps none of its arrays."""

    def finish(self) -> Outcome:
        """Return the combined update, if any, and how much of each model it leaves out."""


class RunningMean:
    """A mean in float64, whose memory does not grow with the number of clients."""

    def __init__(self, layout: Layout, *, weighted: bool) -> None:
        self._layout, self._weighted = layout, weighted

    def begin(self, base: Vector) -> None:
        """Start afresh from this model."""
        self._base = base
        self._sum = np.zeros(len(base))
        self._weight = 0.0

    def add(self, arrays: Arrays, sender: Answer) -> None:
        """Add one update to the sum, without joining its arrays into a vector."""
        weight = sender.examples if self._weighted else 1
        may_overflow = self._base.itemsize > 4
        total = self._sum.copy() if may_overflow else self._sum
        for name, span in self._layout.spans.items():
            values, base, sums = arrays[name].reshape(-1), self._base[span], total[span]
            for block in blocks(slice(0, len(values))):
                update = np.subtract(values[block], base[block], dtype=np.float64)
                update *= weight
                sums[block] += update
        if may_overflow and not np.isfinite(total).all():
            raise BadReplyError("its values are so large that they overflow a float64 sum")
        self._sum = total
        self._weight += weight

    def finish(self) -> Outcome:
        """Return the mean update."""
        self._sum /= self._weight
        return self._sum, None


class Collected:
    """Holds a tier's updates, passes them through any filters, and calls the rule once."""

    def __init__(self, steps: Sequence[Any], foreign: Foreign | None, layout: Layout) -> None:
        *self._filters, self._rule = steps
        self._foreign, self._layout = foreign, layout
        self._whole_models = foreign is not None and not self._filters

    def begin(self, base: Vector) -> None:
        """Start afresh from this model."""
        self._base = base
        self._held: list[Vector] = []
        self._senders: list[Answer] = []

    def add(self, arrays: Arrays, sender: Answer) -> None:
        """Keep one update."""
        model = self._layout.flatten(arrays)
        self._held.append(model if self._whole_models else self._update(model))
        self._senders.append(sender)

    def finish(self) -> Outcome:
        """Return the rule's output, which must have the shape of an update."""
        updates, self._held = self._held, []
        counts = [sender.examples for sender in self._senders]
        shares: list[Shares | None] = []
        update: Vector | None
        for step in self._filters:
            updates, left_out = self._filter(step, updates, counts)
            shares.append(left_out)
        if self._foreign:
            if not self._whole_models:
                updates = [np.add(self._base, each) for each in updates]
            model = self._foreign.combine(updates, self._senders, self._layout)
            update = None if model is None else model - self._base
        else:
            result, left_out = _call("rule", self._rule, updates, counts)
            update = self._checked("rule", self._rule, result)
            shares.append(left_out)
        return update, self._overall(shares)

    def _update(self, model: Vector) -> Vector:
        update = model - self._base
        if np.isfinite(update).all():
            return update
        update = np.subtract(model, self._base, dtype=np.float64)  # float32s can differ by more
        if not np.isfinite(update).all():
            raise BadReplyError("its distance from the model overflows a float64")
        return update

    def _filter(
        self, step: Any, updates: list[Vector], counts: list[float]
    ) -> tuple[list[Vector], Shares | None]:
        result, left_out = _call("filter", step, updates, counts)
        if not isinstance(result, Sequence | np.ndarray) or len(result) != len(counts):
            raise RoundError(f"the filter {name_of(step)} must return {len(counts)} updates")
        return [self._checked("filter", step, update) for update in result], left_out

    def _checked(self, kind: str, step: object, result: object) -> Vector:
        try:
            update = np.asarray(result)
        except ValueError:  # a ragged list
            update = np.asarray(result, object)
        if update.shape != self._base.shape or update.dtype.kind not in "fiu":
            raise RoundError(
                f"the {kind} {name_of(step)} returned {update.dtype} of shape {update.shape}, "
                f"not floats of shape {self._base.shape}"
            )
        return update

    def _overall(self, shares: list[Shares | None]) -> Shares | None:
        """Combine what each step left out, as far as an update is still one party's."""
        kept = None
        for step, left_out in zip((*self._filters, self._rule), shares, strict=False):
            if left_out is not None:
                kept = (1 - left_out) * (1 if kept is None else kept)
            if not isinstance(step, Clip):  # another filter may mix or reorder them
                break
        return None if kept is None else 1 - kept


def _call(
    kind: str, step: Any, updates: list[Vector], counts: list[float]
) -> tuple[object, Shares | None]:
    try:
        return judged(step, updates, counts)
    except Exception as error:
        raise RoundError(f"the {kind} {name_of(step)} raised {error!r}") from error

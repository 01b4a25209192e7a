"""An update as the arrays that a secure sum adds up, and such a sum as one update again."""

from collections.abc import Mapping

import numpy as np

from ..errors import BadReplyError
from ..messaging import MAX_COUNT, Arrays
from ..secure.fixed_point import Part, Values
from .payloads import Payload
from .update import MODEL, Update


class Summands:
    """The weight, the model's change times the weight if ``is_weighted``, and any other payload.

    A float32 model takes 32-bit words, and so no more bytes than without masks. All else takes 64.
    """

    def __init__(self, payloads: Mapping[str, Payload], base: Arrays, *, is_weighted: bool) -> None:
        self._payloads, self._base, self._is_weighted = payloads, base, is_weighted
        self.layout, self.keys = [Part(1, 64)], [("", "weight")]
        for name, payload in payloads.items():
            floats = payload.spec.spans
            for key, array in payload.origin(base).items():
                is_narrow = name == MODEL and key in floats and array.itemsize <= 4
                self.layout.append(Part(array.size, 32 if is_narrow else 64))
                self.keys.append((name, key))

    def of(self, update: Update) -> Values:
        """Return a client's input, or raise ``BadReplyError``."""
        values: list[np.ndarray | None] = [np.array([update.weight], np.float64)]
        for name, payload in self._payloads.items():
            factor = update.weight if name == MODEL and self._is_weighted else 1
            for key, origin in payload.origin(self._base).items():
                if name not in update.payloads:
                    values.append(None)
                    continue
                with np.errstate(over="ignore"):
                    change = np.subtract(update.payloads[name][key], origin, dtype=np.float64)
                    change *= factor
                if not np.isfinite(change).all():
                    raise BadReplyError("its values are so large that they overflow a float64 sum")
                values.append(np.ravel(change))
        return values

    def update_from(self, sender: str, total: Values, members: int) -> Update:
        """Return the members' mean model and summed statistics, or raise ``BadReplyError``.

        Integer arrays, such as BatchNorm's counters, become the rounded mean.
        """
        sums = dict(zip(self.keys, total, strict=True))
        weight = 0.0 if total[0] is None else float(total[0][0])
        if not 0 < weight <= members * MAX_COUNT:
            raise BadReplyError(f"its weight is {weight:g}, not a count above 0")
        payloads = {}
        for name, payload in self._payloads.items():
            divisor = (weight if self._is_weighted else members) if name == MODEL else 1
            arrays = {}
            for key, origin in payload.origin(self._base).items():
                if (change := sums[name, key]) is not None:
                    with np.errstate(over="ignore", invalid="ignore"):  # the check follows
                        moved = np.asarray(origin + change.reshape(origin.shape) / divisor)
                        is_float = origin.dtype.kind == "f"
                        arrays[key] = moved if is_float else np.rint(moved).astype(origin.dtype)
            if arrays or name == MODEL:
                payloads[name] = payload.check(arrays)
        weight = int(weight) if weight.is_integer() else weight
        return Update(sender, min(weight, MAX_COUNT), {}, payloads, self._base)

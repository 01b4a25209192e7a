"""Statistics that a tier checks before it sums them. ``strategies/checks`` has the checks."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from flwr.app import ArrayRecord

from ..checks import ClassModel, checked_class_sums, checked_products
from ..messaging import Arrays, from_record
from .payloads import Reduced, Reducer
from .rule import TierRule
from .statistics import STATISTICS, MethodRequest, Statistics
from .update import Update

MODEL_ARRAYS = "means", "counts", "label_weight"  # in the broadcast, once there is a mixture


@dataclass(frozen=True)
class CheckedStatistics(Statistics):
    """A Gaussian mixture's sums, which are judged against the ``broadcast`` under any rule."""

    broadcast: ArrayRecord = field(default_factory=ArrayRecord)

    def reducer(self, rule: TierRule, model: Arrays) -> Reducer:
        return CheckedSum(self)


class CheckedSum:
    """Holds a step's statistics. Once it has finished, ``suspects`` has a reason for each."""

    def __init__(self, payload: CheckedStatistics) -> None:
        self._payload = payload
        self._held: list[Arrays] = []
        self.suspects: dict[str, str] = {}

    def add(self, arrays: Arrays, weight: float) -> None:
        self._held.append({name: array.copy() for name, array in arrays.items()})

    def finish(self, rule: TierRule, senders: Sequence[Update]) -> Reduced:
        payload, held, self._held = self._payload, self._held, []
        if not held:
            return None, None
        sums = {name: np.stack([each.pop(name) for each in held]) for name in payload.ranges}
        with np.errstate(over="ignore", invalid="ignore"):
            if model := class_model(payload.broadcast, payload.classes):
                total, suspects = checked_class_sums(sums, model, payload.noise)
            else:
                total, suspects = checked_products(sums, payload.noise)
        names = [sender.sender for sender in senders if STATISTICS in sender.payloads]
        self.suspects = {names[row]: reason for row, reason in suspects.items()}
        flat = np.concatenate([total[name].ravel() for name in payload.spec.spans])
        return payload.from_sum(flat, len(held)), None


def class_model(broadcast: ArrayRecord, classes: Sequence[str]) -> ClassModel | None:
    """Return the mixture in a broadcast. There is none in the first round."""
    if not all(name in broadcast for name in MODEL_ARRAYS):
        return None
    arrays = from_record(broadcast)
    means, counts, weight = (arrays[name].astype(np.float64) for name in MODEL_ARRAYS)
    return ClassModel(means, counts, float(weight), classes)


def payload_of(request: MethodRequest, replies: int) -> Statistics | None:
    """Return the statistics of an update that stands for so many replies of clients."""
    declared = request.statistics and request.statistics.summed_over(replies)
    if not (declared and declared.reduce == "checked"):
        return declared
    values = {name: getattr(declared, name) for name in Statistics.__dataclass_fields__}
    return CheckedStatistics(**values, broadcast=request.broadcast)

"""What a method sends beside the model: a broadcast down, and statistics up.

Statistics are sums over clients, such as class counts or changes of a control variate. They
are a record of their own, so they enter no distance between models. Nobody trusts them.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from flwr.serverapp.strategy import Strategy

from ..errors import BadReplyError
from ..messaging import Arrays, ModelSpec, from_record, to_record
from ..rules import min_updates
from ..rules.allowance import Allowance
from ..rules.filters import steps_of
from ..rules.traits import AnyRule, is_mean, trimmed
from ..rules.trimmed import TrimmedMean

BROADCAST, RANGES, STATISTICS = "broadcast", "statistic-ranges", "statistics"
LARGEST = float(np.finfo(np.float32).max)
ROUNDING = 1 + 1e-5  # by which a float32 sum may pass its range


class Range(NamedTuple):
    """A statistic's shape, and the least and the most that one client's values may be."""

    shape: tuple[int, ...]
    low: float
    high: float


@dataclass(frozen=True)
class MethodRequest:
    """The arrays that go to every client with the model, and the statistics that it may send."""

    broadcast: ArrayRecord = field(default_factory=ArrayRecord)
    ranges: Mapping[str, Range] = field(default_factory=dict)

    @classmethod
    def read(cls, content: RecordDict) -> "MethodRequest":
        """Return the request that a message carries."""
        listed: Any = content.get(RANGES, {})
        ranges = {
            name: Range(tuple(map(int, each[2:])), *each[:2]) for name, each in listed.items()
        }
        broadcast = content.get(BROADCAST)
        return cls(broadcast if isinstance(broadcast, ArrayRecord) else ArrayRecord(), ranges)

    def write(self, content: RecordDict) -> None:
        """Add the request to a message. An empty one adds nothing."""
        if self.broadcast:
            content[BROADCAST] = self.broadcast
        if self.ranges:
            content[RANGES] = ConfigRecord(
                {n: list(map(float, (r.low, r.high, *r.shape))) for n, r in self.ranges.items()}
            )

    @property
    def reply_bytes(self) -> int:
        """The size of the statistics in one reply."""
        return 4 * sum(math.prod(each.shape) for each in self.ranges.values())

    def checked(self, record: ArrayRecord, replies: int) -> Arrays:
        """Return statistics that are the sum of at most so many clients' replies, or raise."""
        like = {name: np.broadcast_to(np.float32(0), r.shape) for name, r in self.ranges.items()}
        try:
            statistics = ModelSpec(like).check(from_record(record))
        except BadReplyError as fault:
            cause = str(fault).replace("in the model", "asked for")
            raise BadReplyError(f"in its statistics, {cause}") from None
        for name, (_, low, high) in self.ranges.items():
            if replies > 1:
                low, high = replies * min(low, 0), replies * max(high, 0)
            least = min(low * ROUNDING, low / ROUNDING)
            most = max(high * ROUNDING, high / ROUNDING)
            values = statistics[name]
            if values.size and not least <= float(values.min()) <= float(values.max()) <= most:
                raise BadReplyError(f"its statistic {name!r} is not from {low:g} to {high:g}")
        return statistics


class StatisticsSum:
    """One tier's sum. Under a robust rule, it is the trimmed mean times the number of senders."""

    def __init__(self, rule: AnyRule) -> None:
        *filters, self._last = steps_of(rule)
        unbounded = isinstance(self._last, Strategy) and min_updates(self._last) == 1
        averages = is_mean(self._last) or (unbounded and trimmed(self._last, 3) is None)
        self._is_robust = bool(filters) or not averages
        self._held: list[Arrays] = []

    def add(self, statistics: Arrays) -> None:
        """Take one child's statistics. A child without any adds nothing."""
        if statistics and self._held and not self._is_robust:
            self._held[0] = added(self._held[0], statistics)
        elif statistics:
            self._held.append({name: array.copy() for name, array in statistics.items()})

    def total(self) -> Arrays:
        """Return the sum, which is empty if no child sent any."""
        if (count := len(self._held)) < 2:
            return self._held[0] if count else {}
        cut = trimmed(self._last, count)
        if cut is None:  # at most, the median
            own = self._last.allowed(count) if isinstance(self._last, Allowance) else None
            cut = getattr(self._last, "f", count) if own is None else own
        mean, sums = TrimmedMean(count=min(cut, (count - 1) // 2)), {}
        for name, first in self._held[0].items():
            middle = mean([each[name].reshape(-1) for each in self._held], [1] * count)
            sums[name] = _in_float32(count * middle.astype(np.float64).reshape(first.shape))
        return sums


def added(first: Arrays, second: Arrays) -> Arrays:
    """Return the sum of two sets of statistics, of which either may be empty."""
    if not (first and second):
        return first or second
    return {name: _in_float32(np.add(a, second[name], dtype=float)) for name, a in first.items()}


def as_record(statistics: Arrays) -> dict[str, ArrayRecord]:
    """Return what a reply gains for these statistics."""
    return {STATISTICS: to_record(statistics)} if statistics else {}


def _in_float32(values: Any) -> Any:
    return np.asarray(np.clip(values, -LARGEST, LARGEST), np.float32)

"""What a method sends beside the model: a broadcast down, and a payload of statistics up.

Statistics are sums over clients, such as class counts or changes of a control variate. They
are a payload of their own, so they enter no distance between models. Nobody trusts them.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from pydantic import ConfigDict, TypeAdapter

from ..errors import BadReplyError
from ..messaging import Arrays, ModelSpec
from ..rules import Vector
from ..rules.geometry import norm
from ..rules.trimmed import TrimmedMean
from .payloads import Payload, Reduced, Reducer
from .rule import TierRule
from .update import Update

BROADCAST, DECLARATION, STATISTICS = "broadcast", "declared-statistics", "statistics"
ROUNDING = 1 + 1e-5  # by which a float32 sum may pass its bounds
LARGEST = float(np.finfo(np.float32).max)


class Range(NamedTuple):
    """A statistic's shape, and the least and the most that its values may be."""

    shape: tuple[int, ...]
    low: float
    high: float


@dataclass(frozen=True)
class Statistics(Payload):
    """A method's declaration of one client's statistics. It is data, so a real edge can apply it.

    With ``reduce="trimmed"``, a tier whose rule withstands bad updates takes the trimmed mean
    times the number of senders, in place of the ``"sum"``. With ``compress``, the bounds must
    leave room for the noise of compression. ``"shares"`` is for class shares, of which trimming
    would delete the rare ones. ``"checked"`` is for a Gaussian mixture's sums: their checks know
    the deviation of any ``noise`` that a client adds to each, and name the ``classes``.
    """

    __pydantic_config__ = ConfigDict(ser_json_inf_nan="constants")  # a range may be unbounded

    ranges: Mapping[str, Range]
    norm: float | None = None
    reduce: Literal["trimmed", "sum", "shares", "checked"] = "trimmed"
    compress: bool = False
    noise: Mapping[str, float] = field(default_factory=dict)
    classes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.norm is not None and not 0 < self.norm < math.inf:
            raise ValueError(f"the norm of statistics must be above 0, not {self.norm}.")
        if self.reduce not in ("trimmed", "sum", "shares", "checked"):
            raise ValueError(f"statistics are reduced by 'trimmed' or 'sum', not {self.reduce!r}.")

    @functools.cached_property
    def spec(self) -> ModelSpec:  # type: ignore[override]
        return ModelSpec(self.origin({}))

    def summed_over(self, replies: int) -> "Statistics":
        """Return the declaration for a sum of at most so many replies."""
        if replies == 1:
            return self
        ranges = {
            name: Range(shape, replies * min(low, 0), replies * max(high, 0))
            for name, (shape, low, high) in self.ranges.items()
        }
        return dataclasses.replace(self, ranges=ranges, norm=self.norm and replies * self.norm)

    def origin(self, model: Arrays) -> Arrays:
        return {name: np.broadcast_to(np.float32(0), r.shape) for name, r in self.ranges.items()}

    def reducer(self, rule: TierRule, model: Arrays) -> Reducer:
        is_trimmed = self.reduce in ("trimmed", "shares") and rule.is_robust
        return _TrimmedSum(self) if is_trimmed else _RunningSum(self)

    def from_sum(self, total: Vector, children: int) -> Vector:
        return self.summed_over(children).clamped(total)

    def check(self, arrays: Arrays) -> Arrays:
        try:
            arrays = self.spec.check(arrays)
        except BadReplyError as fault:
            cause = str(fault).replace("in the model", "asked for")
            raise BadReplyError(f"in its statistics, {cause}") from None
        for name, (_, low, high) in self.ranges.items():
            least = min(low * ROUNDING, low / ROUNDING)
            most = max(high * ROUNDING, high / ROUNDING)
            values = arrays[name]
            if values.size and not least <= float(values.min()) <= float(values.max()) <= most:
                raise BadReplyError(f"its statistic {name!r} is not from {low:g} to {high:g}")
        if self.norm and (length := norm(self.spec.flatten(arrays))) > self.norm * ROUNDING:
            raise BadReplyError(f"its statistics have a norm of {length:.3g}, over {self.norm:g}")
        return arrays

    def clamped(self, change: Vector) -> Vector:
        change = change.astype(np.float64)
        for name, span in self.spec.spans.items():
            _, low, high = self.ranges[name]
            change[span] = change[span].clip(max(low, -LARGEST), min(high, LARGEST))
        if self.norm and (length := math.sqrt(change @ change)) > self.norm:
            change *= self.norm / length
        return change


class _RunningSum:
    def __init__(self, payload: Statistics) -> None:
        self._payload, self._sum, self._count = payload, np.zeros(payload.spec.size), 0

    def add(self, arrays: Arrays, weight: float) -> None:
        self._sum += self._payload.spec.flatten(arrays)
        self._count += 1

    def finish(self, rule: TierRule, senders: Sequence[Update]) -> Reduced:
        return self._payload.from_sum(self._sum, self._count) if self._count else None, None


class _TrimmedSum:
    def __init__(self, payload: Statistics) -> None:
        self._payload = payload
        self._held: list[Vector] = []

    def add(self, arrays: Arrays, weight: float) -> None:
        self._held.append(self._payload.spec.flatten(arrays))

    def finish(self, rule: TierRule, senders: Sequence[Update]) -> Reduced:
        if not (count := len(self._held)):
            return None, None
        median, allowed = (count - 1) // 2, rule.allowed(len(senders))
        liars = median if allowed is None else min(allowed, median)
        total: Vector = count * TrimmedMean(count=liars)(self._held, [1] * count).astype(np.float64)
        if self._payload.reduce == "shares":
            total = _agreed_shares(np.array(self._held, np.float64), total)
        return self._payload.from_sum(total, count), None


def _agreed_shares(shares: Vector, trimmed: Vector) -> Vector:
    """Return class shares that are uneven only as far as their plain and trimmed totals agree."""
    sizes = shares.sum(axis=1, keepdims=True)
    plain = (shares * np.minimum(1, np.median(sizes) / sizes.clip(1e-12))).sum(axis=0)
    trimmed = trimmed * plain.sum() / max(trimmed.sum(), 1e-12)
    agreed: Vector = np.median([plain, trimmed, np.full_like(plain, plain.mean())], axis=0)
    return agreed


@dataclass(frozen=True)
class MethodRequest:
    """The arrays that go to every client with the model, and the statistics that it may send."""

    broadcast: ArrayRecord = field(default_factory=ArrayRecord)
    statistics: Statistics | None = None

    @classmethod
    def read(cls, content: RecordDict) -> "MethodRequest":
        """Return the request that a message carries."""
        broadcast, declared = content.get(BROADCAST), content.get(DECLARATION)
        return cls(
            broadcast if isinstance(broadcast, ArrayRecord) else ArrayRecord(),
            _parsed(str(declared["json"])) if declared else None,
        )

    def write(self, content: RecordDict) -> None:
        """Add the request to a message. An empty one adds nothing."""
        if self.broadcast:
            content[BROADCAST] = self.broadcast
        if self.statistics:
            content[DECLARATION] = ConfigRecord({"json": self._declaration})

    @property
    def reply_bytes(self) -> int:
        """The size of the statistics in one reply."""
        return 4 * self.statistics.spec.size if self.statistics else 0

    @functools.cached_property
    def _declaration(self) -> str:
        assert self.statistics is not None
        return _schema().dump_json(self.statistics).decode()


@functools.cache
def _schema() -> TypeAdapter[Statistics]:
    return TypeAdapter(Statistics)


@functools.lru_cache(maxsize=1)
def _parsed(text: str) -> Statistics:
    return _schema().validate_json(text)

"""Bounds on what a reply may hold, beyond its shape. Metrics are as untrusted as updates."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from .arrays import Arrays
from .replies import Metrics

LARGEST_METRIC, LONGEST_NAME = 1e30, 200


@dataclass(frozen=True)
class Limits:
    """One reply's metrics hold at most ``numbers`` numbers, and some have known ``ranges``.

    With ``growth``, a mean takes no model whose values are that many times the largest sent.
    """

    numbers: int = 2**16
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    growth: float | None = None

    def out_of_range(self, metrics: Metrics) -> str | None:
        """Return which metric is outside its known range, if any is."""
        for name, (low, high) in self.ranges.items():
            value = metrics.get(name, low)
            if isinstance(value, list) or not low <= value <= high:
                found = "a list" if isinstance(value, list) else f"{value:g}"
                return f"its metric {name!r} is {found}, not a number from {low:g} to {high:g}"
        return None

    def screened(self, metrics: Metrics) -> tuple[Metrics, str | None]:
        """Return the finite metrics that are within bounds, and why any other is left out."""
        kept: Metrics = {}
        room, why = self.numbers, None
        for name, value in metrics.items():
            values = value if isinstance(value, list) else [value]
            if len(name) > LONGEST_NAME or max(1, len(values)) > room:
                fault: str | None = f"its metric {name[:40]!r} is more than a reply may hold"
            elif max(map(abs, values), default=0) > LARGEST_METRIC:
                fault = f"its metric {name!r} is beyond {LARGEST_METRIC:g}"
            else:
                fault = self.out_of_range({name: value}) if name in self.ranges else None
            if fault is None:
                kept[name], room = value, room - max(1, len(values))
            why = why or fault
        return kept, why


def largest_value(arrays: Arrays) -> float:
    """Return the greatest magnitude in the float arrays."""
    floats = (each for each in arrays.values() if each.dtype.kind == "f" and each.size)
    return max((max(float(each.max()), -float(each.min())) for each in floats), default=0.0)

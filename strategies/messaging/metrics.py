"""The metrics in replies, which are as untrusted as updates: bounding and pooling them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..report import Metrics

COUNT_KEY = "num-examples"
MAX_COUNT = 2**53  # times the largest float32, this is still far from overflowing a float64
LARGEST_METRIC, LONGEST_NAME = 1e30, 200
MOST_POOLED, LONGEST_POOLED_NAME = 64, 100

Weighted = tuple[float, Metrics]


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
        """Return the metrics that are within bounds, and why any other is left out."""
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


def mean_metrics(reported: Iterable[Weighted]) -> Metrics:
    """Average each metric by sample count, over those who report it."""
    columns: dict[str, list[tuple[float, float | list[float]]]] = {}
    for count, metrics in reported:
        for key, value in metrics.items() if count else ():
            columns.setdefault(key, []).append((count, value))
    means: Metrics = {}
    for key, column in columns.items():
        counts, values = zip(*column, strict=True)
        if len({np.shape(value) for value in values}) == 1:
            shares = np.array(counts, float) / sum(counts)
            table = np.array(values, float)
            # Rounding must not take a mean of ones above 1, and so out of its metric's range.
            means[key] = np.clip(shares @ table, table.min(axis=0), table.max(axis=0)).tolist()
    return means


def pooled_metrics(reported: Sequence[Weighted], without: str) -> Metrics:
    """Return the means that an edge or a group sends up, ``without`` one that is its link's own.

    Only the commonest scalars go, so that no client can make its edge's reply too large.
    """
    counts = Counter(
        key
        for _, metrics in reported
        for key, value in metrics.items()
        if not isinstance(value, list) and len(key) <= LONGEST_POOLED_NAME and key != without
    )
    keys = [key for key, _ in counts.most_common(MOST_POOLED)]
    means = mean_metrics((n, {key: m[key] for key in keys if key in m}) for n, m in reported)
    return {key: means[key] for key in keys if isinstance(means.get(key), float)}

"""Figures that the console and the report derive from a run's metrics."""

import math
import statistics
from collections.abc import Iterable

from fedflower.core.files import Record

MARGIN = 0.2  # of an update, beyond the median trimmed share in the same tier


def trimmed_shares(lines: Iterable[Record]) -> dict[str, float]:
    """Return the mean share of each client's and each edge's update that was trimmed."""
    shares: dict[str, list[float]] = {}
    for line in lines:
        for step in line.get("aggregations", ()):
            for name, share in (step.get("trimmed_share") or {}).items():
                shares.setdefault(name, []).append(share or 0.0)
    return {name: statistics.fmean(each) for name, each in shares.items()}


def suspects(shares: dict[str, float]) -> dict[str, float]:
    """Return the clients and edges trimmed clearly more than their tier's median, worst first."""
    kinds: dict[str, list[float]] = {}
    for name, share in shares.items():
        kinds.setdefault(name.partition("-")[0], []).append(share)
    typical = {kind: statistics.median(each) for kind, each in kinds.items()}
    found = {p: s for p, s in shares.items() if s > typical[p.partition("-")[0]] + MARGIN}
    return dict(sorted(found.items(), key=lambda pair: -pair[1]))


def client_mean(line: Record, metric: str) -> float | None:
    """Return the mean of a metric over the clients that reported it in a round."""
    replies = (each for each in line["participants"] + line["abstained"] if each["edge_round"])
    values = (each["metrics"].get(metric) for each in replies)
    numbers = [value for value in values if isinstance(value, int | float)]
    return sum(each / len(numbers) for each in numbers) if numbers else None


def shown_epsilon(epsilon: float) -> str:
    """Return epsilon with two decimals, rounded up so that it claims no more than holds."""
    return f"{math.ceil(round(100 * epsilon, 6)) / 100:.2f}"

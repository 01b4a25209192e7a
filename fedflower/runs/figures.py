"""Figures that the console and the report derive from a run's metrics."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence

from fedflower.core.files import Record
from fedflower.errors import plain

MARGIN = 0.2  # of an update, beyond the median trimmed share in the same tier


def trimmed_shares(lines: Iterable[Record]) -> dict[str, float]:
    """Return the mean share of each client's and each edge's update that was trimmed."""
    shares: dict[str, list[float]] = {}
    for line in lines:
        for step in line.get("aggregations", ()):
            for name, share in (step.get("trimmed_share") or {}).items():
                shares.setdefault(name, []).append(share or 0.0)
    return {name: statistics.fmean(each) for name, each in shares.items()}


def suspects(lines: Sequence[Record]) -> dict[str, str]:
    """Return why each suspect is one: first those that failed a check, then the most trimmed."""
    failed: dict[str, dict[int, str]] = {}
    for line in lines:
        for each in line.get("suspects", ()):
            failed.setdefault(each["party"], {})[line["round"]] = each["reason"]
    reasons = {
        name: [f"{own[max(own)]} (in {len(own)} of {len(lines)} rounds)"]
        for name, own in sorted(failed.items(), key=lambda pair: -len(pair[1]))
    }
    shares = trimmed_shares(lines)
    kinds: dict[str, list[float]] = {}
    for name, share in shares.items():
        kinds.setdefault(name.partition("-")[0], []).append(share)
    medians = {kind: statistics.median(each) for kind, each in kinds.items()}
    for name, share in sorted(shares.items(), key=lambda pair: -pair[1]):
        if share > (typical := medians[name.partition("-")[0]]) + MARGIN:
            reason = f"the rule left out {share:.0%} of its updates, where {typical:.0%} is typical"
            reasons.setdefault(name, []).append(reason)
    return {name: "; ".join(each) for name, each in reasons.items()}


def shown_suspects(found: Mapping[str, str], most: int) -> list[str]:
    """Return a line for each of the first suspects."""
    more = [f"And {len(found) - most:,} more suspects, in the summary"] if len(found) > most else []
    return [plain(f"Suspect {name}: {why}") for name, why in found.items()][:most] + more


def client_mean(line: Record, metric: str) -> float | None:
    """Return the mean of a metric over the clients that reported it in a round."""
    replies = (each for each in line["participants"] + line["abstained"] if each["edge_round"])
    values = (each["metrics"].get(metric) for each in replies)
    numbers = [value for value in values if isinstance(value, int | float)]
    return sum(each / len(numbers) for each in numbers) if numbers else None


def shown_epsilon(epsilon: float) -> str:
    """Return epsilon with two decimals, rounded up so that it claims no more than holds."""
    return f"{math.ceil(round(100 * epsilon, 6)) / 100:.2f}"

"""Reading replies, none of which is trusted."""

import math
from collections.abc import Iterable

import numpy as np
from flwr.app import Message, MetricRecord

from .errors import BadReplyError

COUNT_KEY = "num-examples"
MAX_COUNT = 2**53  # times the largest float32, this is still far from overflowing a float64
MAX_REASON = 300

Metrics = dict[str, float | list[float]]


def read_metrics(reply: Message) -> tuple[float, Metrics]:
    """Return a reply's sample count and its other finite metrics, or raise ``BadReplyError``."""
    if reply.has_error():
        raise BadReplyError(reason_of(reply))
    found: Metrics = {}
    for record in reply.content.metric_records.values():
        for key, value in record.items():
            found[key] = [*value] if isinstance(value, list) else value
    count = found.pop(COUNT_KEY, None)
    if count is None:
        raise BadReplyError(f"the reply has no {COUNT_KEY!r}")
    if isinstance(count, list) or not 0 <= count <= MAX_COUNT:
        raise BadReplyError(f"{COUNT_KEY!r} is {str(count)[:40]}, not a count of 0 or more")
    return count, {key: value for key, value in found.items() if _finite(value)}


def reason_of(reply: Message) -> str:
    """Return the cause that an error reply gives, in one printable line."""
    return _last_line(reply.error.reason) or f"error {reply.error.code}"


def model_record_name(reply: Message) -> str:
    """Return the name of the record that holds the reply's model."""
    names = list(reply.content.array_records) if reply.has_content() else []
    if "arrays" in names:
        return "arrays"
    if len(names) != 1:
        raise BadReplyError(f"the reply has {len(names)} array records, not one")
    return names[0]


def mean_metrics(reported: Iterable[tuple[float, Metrics]]) -> MetricRecord | None:
    """Average each metric by sample count over those who report it, and total the counts."""
    columns: dict[str, list[tuple[float, float | list[float]]]] = {}
    total: float = 0
    for count, metrics in reported:
        total += count
        for key, value in metrics.items() if count else ():
            columns.setdefault(key, []).append((count, value))
    if not total:
        return None
    result = MetricRecord({COUNT_KEY: total})
    for key, column in columns.items():
        counts, values = zip(*column, strict=True)
        if len({np.shape(value) for value in values}) == 1:
            shares = np.array(counts, float) / sum(counts)
            result[key] = (shares @ np.array(values, float)).tolist()
    return result


def _finite(value: float | list[float]) -> bool:
    try:
        return all(map(math.isfinite, value if isinstance(value, list) else [value]))
    except OverflowError:
        return False


def _last_line(reason: str | None) -> str:
    """Reduce a traceback, as Flower's simulation engine sends, to the line with the cause."""
    lines = (reason or "").strip().splitlines()
    line = lines[-1].rpartition("Message: ")[2].removesuffix("'>") if lines else ""
    return "".join(filter(str.isprintable, line))[:MAX_REASON]

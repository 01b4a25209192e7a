"""Reading replies, none of which is trusted, and the typed updates that they become."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from ..errors import BadReplyError
from ..internals import cause_in
from .arrays import Arrays, records_of

COUNT_KEY = "num-examples"
MAX_COUNT = 2**53  # times the largest float32, this is still far from overflowing a float64
MAX_REASON = 300

Metrics = dict[str, float | list[float]]


class Update(NamedTuple):
    """The checked reply of a client or an edge. With a ``weight`` of 0 it abstains.

    ``arrays`` is the model that it made from ``base``, and ``nbytes`` what that took to send.
    ``statistics`` are its method's sums. ``records`` are its other arrays, which are not checked.
    """

    sender: str
    weight: float
    metrics: Metrics
    arrays: Arrays = {}  # noqa: RUF012  # never changed in place
    base: Arrays = {}  # noqa: RUF012
    nbytes: int = 0
    statistics: Arrays = {}  # noqa: RUF012
    records: Mapping[str, ArrayRecord] = {}


class NoUpdate(NamedTuple):
    """A client or an edge that failed, or whose reply cannot be used."""

    sender: str
    reason: str


def read_metrics(content: RecordDict, weight_key: str) -> tuple[float, Metrics]:
    """Return a reply's weight and its other finite metrics, or raise ``BadReplyError``."""
    found: Metrics = {}
    for record in records_of(content, MetricRecord).values():
        for key, value in record.items():
            found[key] = [*value] if isinstance(value, list) else value
    weight = found.pop(weight_key, None)
    if weight is None:
        raise BadReplyError(f"the reply has no {weight_key!r}")
    if isinstance(weight, list) or not 0 <= weight <= MAX_COUNT:
        raise BadReplyError(f"{weight_key!r} is {str(weight)[:40]}, not a count of 0 or more")
    return weight, {key: value for key, value in found.items() if is_finite(value)}


def reason_of(reply: Message) -> str:
    """Return the cause that an error reply gives, in one printable line."""
    return last_line(reply.error.reason) or f"error {reply.error.code}"


def model_record_name(content: RecordDict, usual: str) -> str:
    """Return the name of the record that holds the model: the usual one, or the only one."""
    names = list(records_of(content, ArrayRecord))
    if usual not in names and len(names) != 1:
        raise BadReplyError(f"the reply has {len(names)} array records, not one")
    return usual if usual in names else names[0]


def mean_metrics(reported: Iterable[tuple[float, Metrics]], weight_key: str) -> MetricRecord | None:
    """Average each metric by sample count over those who report it, and total the counts."""
    columns: dict[str, list[tuple[float, float | list[float]]]] = {}
    total: float = 0
    for count, metrics in reported:
        total += count
        for key, value in metrics.items() if count else ():
            columns.setdefault(key, []).append((count, value))
    if not total:
        return None
    result = MetricRecord({weight_key: total})
    for key, column in columns.items():
        counts, values = zip(*column, strict=True)
        if len({np.shape(value) for value in values}) == 1:
            shares = np.array(counts, float) / sum(counts)
            result[key] = (shares @ np.array(values, float)).tolist()
    return result


def is_finite(value: float | list[float]) -> bool:
    """Tell whether a metric holds finite numbers only."""
    try:
        return all(map(math.isfinite, value if isinstance(value, list) else [value]))
    except OverflowError:
        return False


def last_line(reason: str | None) -> str:
    """Reduce a traceback, as Flower's simulation engine sends, to the line with the cause."""
    lines = (reason or "").strip().splitlines()
    line = cause_in(lines[-1]) if lines else ""
    return "".join(filter(str.isprintable, line))[:MAX_REASON]

"""An edge's report of its round, as it travels to the cloud: compressed JSON, and not trusted."""

import json
import zlib
from collections.abc import Sequence
from typing import Any

from flwr.app import ConfigRecord

from ..errors import BadReplyError
from ..messaging.limits import Limits
from ..messaging.replies import MAX_COUNT, MAX_REASON, is_finite
from .state import Aggregation, ClientResult, Failure, Place, RoundReport
from .topology import Client

MAX_BYTES, MAX_PACKED_BYTES = 2**25, 2**19
METRICS_BYTES = (2**14, 2**8, 0)
USUAL_LIMITS, NOTES_FOR_EACH = Limits(), 8
LINKS = ("client_to_edge", "edge_to_client")


def pack(report: RoundReport) -> ConfigRecord:
    """Return who answered, who failed and what was trimmed. It holds no update."""
    traffic = [report.traffic[link] for link in LINKS]
    results, notes = report.results, report.notes
    # One client's bulky metrics must not cost the edge its place in the round.
    for longest in (*METRICS_BYTES, None):
        text = json.dumps([results, report.failures, report.aggregations, notes, traffic]).encode()
        packed = zlib.compress(text, 1)
        if longest is None or (len(packed) <= MAX_PACKED_BYTES and len(text) <= MAX_BYTES):
            break
        results = [
            each if len(json.dumps(each.metrics)) <= longest else each._replace(metrics={})
            for each in results
        ]
        notes = [*report.notes, f"left out the metrics that took over {longest} bytes"]
    return ConfigRecord({"json": packed})


def merge(
    record: ConfigRecord,
    report: RoundReport,
    tier: str,
    clients: Sequence[Client],
    limits: Limits = USUAL_LIMITS,
    edge_rounds: int = MAX_COUNT,
) -> None:
    """Add an edge's report to the cloud's, or raise ``BadReplyError`` and add nothing.

    An edge can speak only of its own tier and its own clients, and of each once in an edge round.
    """
    names = {client.name: client.name for client in clients}

    def place(given: Any) -> Place:
        return Place(
            tier, None if tier == "evaluation" else min(max(1, int(given[1])), edge_rounds)
        )

    try:
        unpacked = zlib.decompressobj().decompress(record["json"], MAX_BYTES)  # type: ignore[arg-type]
        results, failures, steps, notes, traffic = json.loads(unpacked)
        results = [
            ClientResult(
                place(at), names[name], _count(examples), limits.screened(_metrics(metrics))[0]
            )
            for at, name, examples, metrics in results
        ]
        failures = [Failure(place(at), names[name], _text(reason)) for at, name, reason in failures]
        steps = [
            Aggregation(
                place(at),
                int(_count(updates)),
                None if cut is None else int(_count(cut)),
                {names[name]: _count(share) for name, share in shares.items()} if shares else None,
            )
            for at, updates, cut, shares in steps
        ]
        notes = [text if (text := _text(n)).startswith(tier) else f"{tier}: {text}" for n in notes]
        traffic = {link: int(_count(size)) for link, size in zip(LINKS, traffic, strict=True)}
        events = [*results, *failures]
        if len({event[:2] for event in events}) < len(events) or len(steps) > edge_rounds:
            raise ValueError("somebody counts twice")
        notes = notes[: NOTES_FOR_EACH * (len(events) + 1)]
    except Exception:  # any shape of JSON may come
        raise BadReplyError("its report of the round cannot be read") from None
    report.results += results
    report.failures += failures
    report.aggregations += steps
    report.notes += notes
    report.traffic.update(traffic)


def _count(value: float) -> float:
    if not 0 <= value <= MAX_COUNT:
        raise ValueError(value)
    return value + 0  # a JSON true becomes 1


def _metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    if not all(map(is_finite, metrics.values())):
        raise ValueError(metrics)
    return metrics


def _text(value: object) -> str:
    return "".join(filter(str.isprintable, str(value)))[:MAX_REASON]

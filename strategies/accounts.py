"""An edge's account of its round, as it travels to the cloud: compressed JSON, and not trusted."""

import json
import math
import zlib
from collections.abc import Sequence
from typing import Any

from flwr.app import ConfigRecord

from .errors import BadReplyError
from .replies import MAX_COUNT, MAX_REASON
from .roster import Party
from .rounds import Aggregation, Answer, Drop, Place, RoundReport

MAX_BYTES, MAX_PACKED_BYTES = 2**25, 2**19
METRICS_BYTES = (2**14, 2**8, 0)
LINKS = ("client_to_edge", "edge_to_client")


def pack(report: RoundReport) -> ConfigRecord:
    """Return who answered, who was dropped and what was trimmed. It holds no update."""
    traffic = [report.traffic[link] for link in LINKS]
    answers, notes = report.answers, report.notes
    # One client's bulky metrics must not cost the edge its place in the round.
    for longest in (*METRICS_BYTES, None):
        text = json.dumps([answers, report.dropped, report.aggregations, notes, traffic]).encode()
        packed = zlib.compress(text, 1)
        if longest is None or (len(packed) <= MAX_PACKED_BYTES and len(text) <= MAX_BYTES):
            break
        answers = [
            each if len(json.dumps(each.metrics)) <= longest else each._replace(metrics={})
            for each in answers
        ]
        notes = [*report.notes, f"left out the metrics that took over {longest} bytes"]
    return ConfigRecord({"json": packed})


def merge(record: ConfigRecord, report: RoundReport, tier: str, members: Sequence[Party]) -> None:
    """Add an edge's account to the cloud's, or raise ``BadReplyError`` and add nothing.

    An edge can speak only of its own tier and its own clients.
    """
    names = {party.name: party.name for party in members}

    def place(given: Any) -> Place:
        return Place(tier, None if tier == "evaluation" else max(1, int(given[1])))

    try:
        unpacked = zlib.decompressobj().decompress(record["json"], MAX_BYTES)  # type: ignore[arg-type]
        answers, dropped, steps, notes, traffic = json.loads(unpacked)
        answers = [
            Answer(place(at), names[party], _count(examples), _metrics(metrics))
            for at, party, examples, metrics in answers
        ]
        dropped = [Drop(place(at), names[party], _text(reason)) for at, party, reason in dropped]
        steps = [
            Aggregation(
                place(at),
                int(_count(updates)),
                None if cut is None else int(_count(cut)),
                {names[party]: _count(share) for party, share in shares.items()}
                if shares
                else None,
            )
            for at, updates, cut, shares in steps
        ]
        notes = [text if (text := _text(n)).startswith(tier) else f"{tier}: {text}" for n in notes]
        traffic = {link: int(_count(size)) for link, size in zip(LINKS, traffic, strict=True)}
    except Exception:  # any shape of JSON may come
        raise BadReplyError("its account of the round cannot be read") from None
    report.answers += answers
    report.dropped += dropped
    report.aggregations += steps
    report.notes += notes
    report.traffic.update(traffic)


def _count(value: float) -> float:
    if not 0 <= value <= MAX_COUNT:
        raise ValueError(value)
    return value + 0  # a JSON true becomes 1


def _metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    for value in metrics.values():
        if not all(map(math.isfinite, value if isinstance(value, list) else [value])):
            raise ValueError(value)
    return metrics


def _text(value: object) -> str:
    return "".join(filter(str.isprintable, str(value)))[:MAX_REASON]

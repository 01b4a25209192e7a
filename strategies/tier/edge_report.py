"""An edge's report of its round, as it travels to the cloud: compressed JSON, and not trusted."""

import json
import zlib
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from flwr.app import ConfigRecord
from pydantic import AfterValidator, BaseModel, Field, FiniteFloat

from ..errors import BadReplyError
from ..messaging import MAX_COUNT, Limits
from ..messaging.exchange import printable
from ..report import EVALUATION, Aggregation, ClientResult, Failure, Place, RoundReport, Suspect
from ..topology import Client

MAX_BYTES, MAX_PACKED_BYTES = 2**25, 2**19
METRICS_BYTES = (2**14, 2**8, 0)
USUAL_LIMITS, NOTES_FOR_EACH = Limits(), 8

Whole = Annotated[int, Field(ge=0, le=MAX_COUNT)]
Count = Whole | Annotated[float, Field(ge=0, le=MAX_COUNT)]
Number = int | FiniteFloat
Text = Annotated[str, AfterValidator(printable)]


class _Event(BaseModel):
    edge_round: int | None


class _Result(_Event):
    party: str
    examples: Count
    metrics: dict[str, Number | list[Number]]


class _Failure(_Event):
    party: str
    reason: Text


class _Aggregation(_Event):
    updates: Whole
    trimmed: Whole | None
    trimmed_share: dict[str, Count] | None


class _Report(BaseModel):
    """All that an edge tells the cloud beside its update. ``fault`` is why it has no update."""

    results: list[_Result]
    failures: list[_Failure]
    suspects: list[_Failure] = []
    aggregations: list[_Aggregation]
    notes: list[Text]
    traffic: dict[Literal["client_to_edge", "edge_to_client"], Whole]
    fault: Text | None


def pack(report: RoundReport, fault: str | None = None) -> ConfigRecord:
    """Return who answered, who failed and what was trimmed. It holds no update."""
    sent = _Report.model_validate(
        {
            "results": list(map(_fields, report.results)),
            "failures": list(map(_fields, report.failures)),
            "suspects": list(map(_fields, report.suspects)),
            "aggregations": list(map(_fields, report.aggregations)),
            "notes": report.notes,
            "traffic": report.traffic,
            "fault": fault,
        }
    )
    # One client's bulky metrics must not cost the edge its place in the round.
    for longest in (*METRICS_BYTES, None):
        packed = zlib.compress(text := sent.model_dump_json().encode(), 1)
        if longest is None or (len(packed) <= MAX_PACKED_BYTES and len(text) <= MAX_BYTES):
            break
        for result in sent.results:
            if len(json.dumps(result.metrics)) > longest:
                result.metrics = {}
        sent.notes = [*report.notes, f"left out the metrics that took over {longest} bytes"]
    return ConfigRecord({"json": packed})


def merge(
    record: Any,
    report: RoundReport,
    tier: str,
    clients: Sequence[Client],
    limits: Limits = USUAL_LIMITS,
    edge_rounds: int = MAX_COUNT,
) -> str | None:
    """Add an edge's report to the cloud's and return its fault, or raise ``BadReplyError``.

    An edge can speak only of its own tier and its own clients, and of each once in an edge round.
    """
    unreadable = BadReplyError("its report of the round cannot be read")
    try:
        text = zlib.decompressobj().decompress(record["json"], MAX_BYTES)
        sent = _Report.model_validate_json(text)
    except (KeyError, TypeError, ValueError, zlib.error):
        raise unreadable from None

    def place(event: _Event) -> Place:
        if tier == EVALUATION.tier:
            return EVALUATION
        return Place(tier, min(max(1, event.edge_round or 1), edge_rounds))

    results = [
        ClientResult(place(each), each.party, each.examples, limits.screened(each.metrics)[0])
        for each in sent.results
    ]
    failures = [Failure(place(each), each.party, each.reason) for each in sent.failures]
    events = [(each.place, each.party) for each in results]
    events += [(each.place, each.party) for each in failures]
    named = {party for _, party in events}
    named.update(each.party for each in sent.suspects)
    named.update(party for each in sent.aggregations for party in each.trimmed_share or ())
    counts_twice = len(set(events)) < len(events) or len(sent.aggregations) > edge_rounds
    if counts_twice or named - {client.name for client in clients}:
        raise unreadable
    report.results += results
    report.failures += failures
    suspects = {(place(each), each.party): each.reason for each in sent.suspects}
    report.suspects += [Suspect(*who, reason) for who, reason in suspects.items()]
    report.aggregations += [
        Aggregation(place(each), each.updates, each.trimmed, each.trimmed_share)
        for each in sent.aggregations
    ]
    notes = sent.notes[: NOTES_FOR_EACH * (len(events) + 1)]
    report.notes += [note if note.startswith(tier) else f"{tier}: {note}" for note in notes]
    report.traffic.update(sent.traffic)
    return sent.fault


def _fields(event: Any) -> dict[str, Any]:
    return {**event._asdict(), "edge_round": event.place.edge_round}

"""Messages between the cloud of an app and single clients, passed on by their edges.

An edge answers one message at a time, so it never waits for a client here. It takes a message
and acknowledges it, and is asked for the reply later.
"""

import time
from typing import Any

from flwr.app import ConfigRecord, Error, Message, RecordDict
from flwr.serverapp import Grid

from fedflower.engines.grpc.protocol import words
from fedflower.engines.internals.flower_messages import NODE_UNAVAILABLE

RECORD = "fedflower-relay"
WAIT_SECONDS, POLL_SECONDS = 0.05, 0.002


def forward(message: Message, message_id: str, edge_node: int) -> Message:
    """Return the message that has an edge pass this one on."""
    about = message.metadata
    record = ConfigRecord({"id": message_id, "to": about.dst_node_id, "group": about.group_id})
    return Message(RecordDict({**message.content, RECORD: record}), edge_node, about.message_type)


def collect(wanted: list[str], abandoned: list[str], edge_node: int) -> Message:
    """Return the message that asks an edge for one of these replies."""
    record = ConfigRecord({"wanted": wanted, "abandoned": abandoned})
    return Message(RecordDict({RECORD: record}), edge_node, "query")


def collected(reply: Message) -> tuple[str, RecordDict | Error] | None:
    """Return the id and the outcome that an edge's answer to ``collect`` holds, if any."""
    record: Any = reply.content.pop(RECORD, None)
    if not isinstance(record, ConfigRecord) or "id" not in record:
        return None
    code = record.get("code")
    error = Error(code, words(record.get("reason"))) if isinstance(code, int) else None
    return str(record["id"]), error or reply.content


class Relay:
    """The edge's side."""

    def __init__(self) -> None:
        self._open: dict[str, str] = {}  # the edge's own id for each of the cloud's

    def answer(self, clients: Any, message: Message) -> Message:
        """Pass a message on to a client, or hand over a client's reply."""
        record: Any = message.content.pop(RECORD)
        if "to" in record:
            kind = message.metadata.message_type
            passed = Message(message.content, record["to"], kind, group_id=record["group"])
            self._open[record["id"]] = next(iter(clients.push_messages([passed])), "")
            return Message(RecordDict(), reply_to=message)
        self.abandon(clients, record["abandoned"])
        return Message(self._first_of(clients, record["wanted"]), reply_to=message)

    def abandon(self, clients: Any, ids: list[str] | None = None) -> None:
        """Give up on these messages, or on all."""
        for each in list(self._open) if ids is None else ids:
            clients.abandon(self._open.pop(each, ""))

    def _first_of(self, clients: Grid, wanted: list[str]) -> RecordDict:
        end = time.monotonic() + WAIT_SECONDS
        while wanted and time.monotonic() < end:
            for each in wanted:
                if not self._open.get(each):  # the client had gone, or this edge has restarted
                    return self._outcome(each, Error(NODE_UNAVAILABLE, "the node is not connected"))
                for reply in clients.pull_messages([self._open[each]]):
                    return self._outcome(each, reply.error if reply.has_error() else reply.content)
            time.sleep(POLL_SECONDS)
        return RecordDict()

    def _outcome(self, message_id: str, outcome: RecordDict | Error) -> RecordDict:
        self._open.pop(message_id, None)
        if isinstance(outcome, Error):
            about = {"id": message_id, "code": outcome.code, "reason": outcome.reason or ""}
            return RecordDict({RECORD: ConfigRecord(about)})  # type: ignore[arg-type]
        return RecordDict({**outcome, RECORD: ConfigRecord({"id": message_id})})

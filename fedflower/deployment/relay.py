"""Messages between the cloud of an app and single clients, passed on by their edges.

An edge answers one message at a time, so it never waits for a client here. It takes a message
and acknowledges it, and is asked for the reply later.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from flwr.app import ConfigRecord, Error, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedflower.engines.grpc.protocol import words
from fedflower.engines.internals.flower_messages import (
    NODE_UNAVAILABLE,
    UNKNOWN_ERROR,
    set_message_id,
    with_content,
)
from fedflower.strategies import messaging

RECORD = "fedflower-relay"
WAIT_SECONDS, POLL_SECONDS = 0.05, 0.002
NOT_CONNECTED = Error(NODE_UNAVAILABLE, "the node is not connected")


def is_training(message: Message) -> bool:
    """Tell whether the reply to a message would be a client's update."""
    return message.metadata.message_type.partition(".")[0] == MessageType.TRAIN


def why_refused(edge: str, min_group: int) -> str:
    """Return why an edge relays no message that has a client train."""
    return (
        f"{edge} has --min-group {min_group}, and this app's strategy would see single clients' "
        "updates. Start each edge with --min-group 1, or use HierarchicalStrategy with none of "
        "its hooks overridden."
    )


class Relay:
    """The edge's side."""

    def __init__(self, edge: str, min_group: int) -> None:
        self._edge, self._min_group = edge, min_group
        self._open: dict[str, str] = {}  # the edge's id for each of the cloud's
        self._errors: dict[str, Error] = {}

    def answer(self, clients: messaging.ManagedGrid, message: Message) -> Message:
        """Pass a message on to a client, or hand over a client's reply."""
        record: Any = message.content.pop(RECORD)
        if "to" in record and self._min_group > 1 and is_training(message):
            self._errors[record["id"]] = Error(
                UNKNOWN_ERROR, why_refused(self._edge, self._min_group)
            )
            return Message(RecordDict(), reply_to=message)
        if "to" in record:
            passed = _readdressed(message, message.content, record["to"])
            self._open[record["id"]] = local_id = next(iter(clients.push_messages([passed])), "")
            clients.wait_for_reply(local_id, 0)  # the cloud's deadline runs, so take it at once
            return Message(RecordDict(), reply_to=message)
        self.abandon(clients, record["abandoned"])
        return Message(self._first_of(clients, record["wanted"]), reply_to=message)

    def abandon(self, clients: messaging.ManagedGrid, ids: list[str] | None = None) -> None:
        """Give up on these messages, or on all."""
        for each in list(self._open) if ids is None else ids:
            clients.abandon(self._open.pop(each, ""))
            self._errors.pop(each, None)

    def _first_of(self, clients: Grid, wanted: list[str]) -> RecordDict:
        end = time.monotonic() + WAIT_SECONDS
        while wanted and time.monotonic() < end:
            for each in wanted:
                if not self._open.get(each):  # refused, or the client or this edge had gone
                    return self._outcome(each, self._errors.pop(each, NOT_CONNECTED))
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


class _Relayed(NamedTuple):
    edge: int
    envelope: Message
    receipt: str


class RelayedGrid(messaging.GridWrapper):
    """The cloud's side: a Grid whose nodes are clients, at the cloud or behind real edges.

    ``edge_of`` gives the node id of a client's edge. An edge has ``deadline`` seconds to take the
    messages that are queued for it, and to hand over one reply.
    """

    def __init__(self, grid: Grid, edge_of: Callable[[int], int | None], deadline: float) -> None:
        super().__init__(grid)
        self._edge_of, self._deadline = edge_of, deadline
        self._numbers, self._lock = itertools.count(1), threading.RLock()
        self._open: dict[str, _Relayed] = {}
        self._replies: dict[str, Message] = {}

    def started_at(self, message_id: str) -> float | None:
        """Return when a message's deadline began to count."""
        relayed = self._open.get(message_id)
        return self.grid.started_at(relayed.receipt if relayed else message_id)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Send the messages, and return the ids of those whose node or edge is connected."""
        ids = []
        for message in messages:
            if (edge := self._edge_of(message.metadata.dst_node_id)) is None:
                copy = with_content(message, RecordDict(dict(message.content)))  # it gains records
                for message_id in self.grid.push_messages([copy]):
                    set_message_id(message, message_id)
                    ids.append(message_id)
                continue
            set_message_id(message, message_id := f"relayed-{next(self._numbers)}")
            for receipt in self.grid.push_messages([_forward(message, message_id, edge)]):
                self._open[message_id] = _Relayed(
                    edge, with_content(message, RecordDict()), receipt
                )
                ids.append(message_id)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Hand over the replies that have come, once."""
        wanted = list(message_ids)
        with self._lock:
            for edge in {self._open[each].edge for each in wanted if each in self._open}:
                while self._fetch_one(edge, wanted):
                    pass
            relayed = [self._replies.pop(each) for each in wanted if each in self._replies]
        return [*relayed, *self.grid.pull_messages(wanted)]

    def unavailable(self, node_ids: Iterable[int]) -> set[int]:
        """Return the nodes that cannot take a message, or whose edge cannot."""
        return {node for node in node_ids if self.grid.unavailable([self._edge_of(node) or node])}

    def abandon(self, message_id: str) -> None:
        """Give up on a message."""
        with self._lock:
            self._replies.pop(message_id, None)
            if relayed := self._close(message_id):
                self._ask(_collect([], [message_id], relayed.edge))
        self.grid.abandon(message_id)

    def _fetch_one(self, edge: int, message_ids: list[str]) -> bool:
        """Fetch one reply from an edge, and tell whether there was one. The edge waits a moment."""
        wanted = [x for x in message_ids if x in self._open and self._open[x].edge == edge]
        if not wanted:
            return False
        answer = self._ask(_collect(wanted, [], edge))
        if answer.has_error():
            error = Error(NODE_UNAVAILABLE, f"its edge failed: {messaging.reason_of(answer)}")
            outcomes: dict[str, RecordDict | Error] = dict.fromkeys(wanted, error)
        else:
            found = _collected(answer)
            outcomes = dict([found]) if found and found[0] in wanted else {}
        for message_id, outcome in outcomes.items():
            if relayed := self._close(message_id):
                self._replies[message_id] = Message(outcome, reply_to=relayed.envelope)
        return bool(outcomes)

    def _close(self, message_id: str) -> _Relayed | None:
        if relayed := self._open.pop(message_id, None):
            self.grid.abandon(relayed.receipt)
        return relayed

    def _ask(self, message: Message) -> Message:
        return next(messaging.Exchange(self.grid, [message], window=1, timeout=self._deadline))


def _readdressed(message: Message, content: RecordDict, node_id: int) -> Message:
    """Return a message for another node that keeps this one's type, group and ``ttl``."""
    readdressed = with_content(message, content)
    readdressed.metadata.dst_node_id = node_id
    return readdressed


def _forward(message: Message, message_id: str, edge_node: int) -> Message:
    """Return the message that has an edge pass this one on."""
    record = ConfigRecord({"id": message_id, "to": message.metadata.dst_node_id})
    return _readdressed(message, RecordDict({**message.content, RECORD: record}), edge_node)


def _collect(wanted: list[str], abandoned: list[str], edge_node: int) -> Message:
    """Return the message that asks an edge for one of these replies."""
    record = ConfigRecord({"wanted": wanted, "abandoned": abandoned})
    return Message(RecordDict({RECORD: record}), edge_node, MessageType.QUERY)


def _collected(reply: Message) -> tuple[str, RecordDict | Error] | None:
    """Return the id and the outcome that an edge's answer to ``_collect`` holds, if any."""
    record: Any = reply.content.pop(RECORD, None)
    if not isinstance(record, ConfigRecord) or "id" not in record:
        return None
    code = record.get("code")
    error = Error(code, words(record.get("reason"))) if isinstance(code, int) else None
    return str(record["id"]), error or reply.content

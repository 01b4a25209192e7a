"""Discovery's messages: asking a node who it is, or an edge who is behind it."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from fedflower.runs.deployment import Registration
from fedflower.strategies import messaging

RECORD, UNSTATED = "members", -1
MARK, REVOKED = "fedflower-discovery", "revoked"
# The states of a client that is connected, or was just now, and takes no part.
SIDELINED = ("loading", "busy", "unfit", "revoked")
MOST_SIDELINED, LONGEST_REASON = 200, 300


class Sidelined(NamedTuple):
    """A client that cannot take part just now, and why."""

    state: str
    reason: str = ""


class Roll(NamedTuple):
    """The clients that one parent has ready, and its others by id."""

    ready: list[Registration]
    sidelined: Mapping[int, Sidelined] | None = None


def query(node_id: int, client_id: int | None = None, revoked: bytes = b"") -> Message:
    """Return the question. It tells a client its id, and an edge the revocation list."""
    config = ConfigRecord({MARK: True} | ({} if client_id is None else {"party-id": client_id}))
    config.update({REVOKED: revoked} if revoked else {})
    return Message(RecordDict({"config": config}), node_id, MessageType.QUERY)


def is_query(message: Message) -> bool:
    """Tell this question from one of an app's own queries."""
    is_of_the_kind = message.metadata.message_type == MessageType.QUERY and message.has_content()
    return is_of_the_kind and MARK in message.content.get("config", {})


def registration_reply(
    registrations: Iterable[Registration],
    question: Message,
    sidelined: Mapping[int, Sidelined] | None = None,
) -> Message:
    """Return the reply: the client itself, or an edge's clients."""
    rows = [[UNSTATED if each is None else each for each in client] for client in registrations]
    record = ConfigRecord({"rows": [number for row in rows for number in row]})
    if sidelined is not None:
        record["sidelined"] = json.dumps([[k, *x] for k, x in sidelined.items()][:MOST_SIDELINED])
    return Message(RecordDict({RECORD: record}), reply_to=question)


def roll_in(reply: Message) -> Roll | str:
    """Return what a reply says, or why it says nothing."""
    if reply.has_error():
        return messaging.reason_of(reply)
    record: Any = reply.content.config_records.get(RECORD, ConfigRecord())
    rows = record.get("rows")
    if not isinstance(rows, list) or len(rows) % 3 or not all(type(n) is int for n in rows):
        return "it does not say who it is"
    stated = [None if number < 0 else number for number in rows]
    sizes = [size and min(size, messaging.MAX_COUNT) for size in stated[2::3]]
    ready = list(map(Registration, stated[::3], stated[1::3], sizes))
    try:
        others = json.loads(record["sidelined"])[:MOST_SIDELINED]
        return Roll(
            ready,
            {
                int(k): Sidelined(x, str(why)[:LONGEST_REASON])
                for k, x, why in others
                if x in SIDELINED
            },
        )
    except Exception:  # a client has none, and any shape of JSON may come
        return Roll(ready)

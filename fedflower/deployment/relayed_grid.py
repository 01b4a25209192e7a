"""A Grid whose nodes are clients, wherever they are: at the cloud, or behind real edges."""

import itertools
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from flwr.app import Error, Message, RecordDict

from fedflower.deployment import relay
from fedflower.engines.internals.flower_messages import (
    NODE_UNAVAILABLE,
    set_message_id,
    with_content,
)
from fedflower.strategies import messaging

EDGE_SECONDS = 600.0  # to take the messages that are queued for it, and to hand over one reply


class _Relayed(NamedTuple):
    edge: int
    envelope: Message
    receipt: str


class RelayedGrid:
    """``edge_of`` gives the node id of a client's edge. Any other node is reached directly."""

    def __init__(self, grid: Any, edge_of: Callable[[int], int | None]) -> None:
        self._grid, self._edge_of = grid, edge_of
        self._numbers, self._lock = itertools.count(1), threading.RLock()
        self._open: dict[str, _Relayed] = {}
        self._replies: dict[str, Message] = {}

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Send the messages, and return the ids of those whose node or edge is connected."""
        ids = []
        for message in messages:
            if (edge := self._edge_of(message.metadata.dst_node_id)) is None:
                own = with_content(message, RecordDict(dict(message.content)))  # it gains records
                for message_id in self._grid.push_messages([own]):
                    set_message_id(message, message_id)
                    ids.append(message_id)
                continue
            set_message_id(message, message_id := f"relayed-{next(self._numbers)}")
            for receipt in self._grid.push_messages([relay.forward(message, message_id, edge)]):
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
                while self._collect(
                    edge, [x for x in wanted if x in self._open and self._open[x].edge == edge]
                ):
                    pass
            relayed = [self._replies.pop(each) for each in wanted if each in self._replies]
        return [*relayed, *self._grid.pull_messages(wanted)]

    def wait_for_reply(self, message_id: str, seconds: float) -> None:
        """Wait for a direct reply. Asking an edge for one is a wait of its own."""
        self._grid.wait_for_reply(message_id, seconds)

    def abandon(self, message_id: str) -> None:
        """Give up on a message."""
        with self._lock:
            self._replies.pop(message_id, None)
            if relayed := self._close(message_id):
                self._ask(relay.collect([], [message_id], relayed.edge))
        self._grid.abandon(message_id)

    def _collect(self, edge: int, wanted: list[str]) -> bool:
        """Fetch one reply from an edge, and tell whether there was one."""
        if not wanted:
            return False
        answer = self._ask(relay.collect(wanted, [], edge))
        if answer.has_error():
            error = Error(NODE_UNAVAILABLE, f"its edge failed: {messaging.reason_of(answer)}")
            outcomes: dict[str, RecordDict | Error] = dict.fromkeys(wanted, error)
        else:
            found = relay.collected(answer)
            outcomes = dict([found]) if found and found[0] in wanted else {}
        for message_id, outcome in outcomes.items():
            if relayed := self._close(message_id):
                self._replies[message_id] = Message(outcome, reply_to=relayed.envelope)
        return bool(outcomes)

    def _close(self, message_id: str) -> _Relayed | None:
        if relayed := self._open.pop(message_id, None):
            self._grid.abandon(relayed.receipt)
        return relayed

    def _ask(self, message: Message) -> Message:
        return next(messaging.Exchange(self._grid, [message], window=1, timeout=EDGE_SECONDS))

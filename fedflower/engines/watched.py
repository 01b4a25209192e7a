"""A Grid that notes in a run's status which nodes are at work, and when each last replied."""

import time
from collections.abc import Callable, Iterable
from typing import Any, cast

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from fedflower.runs.status import IDLE, Status
from fedflower.strategies import messaging

DOING = {MessageType.TRAIN: "training", MessageType.EVALUATE: "evaluating"}


class _Watched:
    def __init__(self, grid: Grid, status: Status, name_of: Callable[[int], str]) -> None:
        self._grid, self._status, self._name_of = grid, status, name_of
        self._open: dict[str, str] = {}

    def __getattr__(self, name: str) -> Any:
        if name == "abandon" and hasattr(self._grid, name):  # callers look for it, so not always
            return self._abandon
        return getattr(self._grid, name)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids: list[str] = []
        for message in messages:
            name = self._name_of(message.metadata.dst_node_id)
            node = self._status.node(name)
            before, node.state = node.state, DOING.get(message.metadata.message_type, "working")
            self._status.asked += 1
            pushed = list(self._grid.push_messages([message]))
            self._open |= dict.fromkeys(pushed, name)
            node.state = node.state if pushed else before
            ids += pushed
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        replies, status = list(self._grid.pull_messages(message_ids)), self._status
        for reply in replies:
            if name := self._open.pop(reply.metadata.reply_to_message_id, None):
                node = status.node(name)
                node.state, status.answered = IDLE, status.answered + 1
                if reply.has_error():
                    status.failed(name, status.round, messaging.reason_of(reply))
                else:
                    node.last_reply, node.last_reply_round = time.time(), status.round
        return replies

    def _abandon(self, message_id: str) -> None:
        self._grid.abandon(message_id)  # type: ignore[attr-defined]
        if name := self._open.pop(message_id, None):
            self._status.node(name).state = "late"


def watched(grid: Grid, status: Status, name_of: Callable[[int], str]) -> Grid:
    """Return the Grid, with each message and reply noted under its node's name."""
    return cast("Grid", _Watched(grid, status, name_of))

"""A Grid that notes in a run's status which nodes are at work, and when each last replied."""

import time
from collections.abc import Callable, Iterable

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from fedflower.runs.status import IDLE, Status
from fedflower.strategies import messaging

DOING = {MessageType.TRAIN: "training", MessageType.EVALUATE: "evaluating"}


class WatchedGrid(messaging.GridWrapper):
    """Notes each message and reply under the name that ``name_of`` gives its node."""

    def __init__(self, grid: Grid, status: Status, name_of: Callable[[int], str]) -> None:
        super().__init__(grid)
        self._status, self._name_of = status, name_of
        self._open: dict[str, str] = {}

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Send the messages, and mark their nodes as at work."""
        ids: list[str] = []
        for message in messages:
            name = self._name_of(message.metadata.dst_node_id)
            node = self._status.node(name)
            before, node.state = node.state, DOING.get(message.metadata.message_type, "working")
            self._status.asked += 1
            pushed = list(self.grid.push_messages([message]))
            self._open |= dict.fromkeys(pushed, name)
            node.state = node.state if pushed else before
            ids += pushed
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Return the replies that have come, and mark their nodes as idle."""
        replies, status = list(self.grid.pull_messages(message_ids)), self._status
        for reply in replies:
            if name := self._open.pop(reply.metadata.reply_to_message_id, None):
                node = status.node(name)
                node.state, status.answered = IDLE, status.answered + 1
                if reply.has_error():
                    status.failed(name, status.round, messaging.reason_of(reply))
                else:
                    node.last_reply, node.last_reply_round = time.time(), status.round
        return replies

    def abandon(self, message_id: str) -> None:
        """Give up on a message, and mark its node as late."""
        self.grid.abandon(message_id)
        if name := self._open.pop(message_id, None):
            self._status.node(name).state = "late"

"""Grids that run the clients in this process."""

import itertools
import logging
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Mapping

from flwr.app import Context, Error, Message, RecordDict, UserConfigValue
from flwr.clientapp import ClientApp

from fedflower.core.stages import Stages
from fedflower.engines.base_grid import BaseGrid, misaddressed
from fedflower.engines.internals.flower_messages import (
    CLIENT_APP_RAISED,
    SERVER_NODE_ID,
    assume_identity,
    copy_of,
    set_message_id,
)


class InProcessGrid(BaseGrid):
    """Answers each message as it is pushed, so a debugger can step from server to client.

    Nodes have Flower's ``partition-id`` and ``num-partitions``. No deadline applies, since
    nothing could interrupt a client.
    """

    def __init__(
        self, app: ClientApp, nodes: int, run_config: Mapping[str, UserConfigValue] | None = None
    ) -> None:
        run_id = secrets.randbits(63)
        assume_identity(run_id)
        self._app = app
        self._ids = itertools.count(1)
        self._replies: dict[str, Message] = {}
        shared = dict(run_config or {})
        self._contexts = {
            node: Context(
                run_id, node, {"partition-id": k, "num-partitions": nodes}, RecordDict(), shared
            )
            for k, node in enumerate(range(SERVER_NODE_ID + 1, SERVER_NODE_ID + 1 + nodes))
        }

    def get_node_ids(self) -> list[int]:
        """Return the ids of all nodes."""
        return list(self._contexts)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Run the ClientApp on each message, and return the ids of those that had a node."""
        ids = []
        for message in messages:
            if message.metadata.dst_node_id in self._contexts:
                ids.append(str(next(self._ids)))
                set_message_id(message, ids[-1])
                self._accept(message)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Hand over the replies to these messages, once."""
        return [self._replies.pop(each) for each in message_ids if each in self._replies]

    def _accept(self, message: Message) -> None:
        self._replies[message.metadata.message_id] = self._answer(message)

    def _answer(self, message: Message) -> Message:
        try:
            # Messages share records, which a client may change.
            reply = self._app(copy_of(message), self._contexts[message.metadata.dst_node_id])
            if not isinstance(reply, Message):
                raise TypeError(f"the ClientApp returned {type(reply).__name__}, not a Message")
            answers = reply.metadata.reply_to_message_id == message.metadata.message_id
            return reply if answers else misaddressed(reply, message)
        except Exception as error:
            return _error_reply(error, message)


class StagedGrid(InProcessGrid):
    """Answers all open messages once a reply is wanted, and takes them through each stage together.

    That keeps each stage's code in the processor's caches, and lets small clients train as a stack.
    ``in_stages`` must not change its message, whose records other messages share.
    """

    def __init__(
        self,
        app: ClientApp,
        in_stages: Callable[[Message, Context], Stages[Message]],
        nodes: int,
        run_config: Mapping[str, UserConfigValue],
    ) -> None:
        super().__init__(app, nodes, run_config)
        self._in_stages = in_stages
        self._open: dict[str, Message] = {}

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Hand over the replies to these messages, once."""
        message_ids = list(message_ids)
        if not self._open.keys().isdisjoint(message_ids):
            self._answer_all()
        return super().pull_messages(message_ids)

    def abandon(self, message_id: str) -> None:
        """Withdraw a message, or drop its reply."""
        self._open.pop(message_id, None)
        self._replies.pop(message_id, None)

    def _accept(self, message: Message) -> None:
        self._open[message.metadata.message_id] = message

    def _answer_all(self) -> None:
        jobs = deque(
            (each, self._in_stages(each, self._contexts[each.metadata.dst_node_id]))
            for each in self._open.values()
        )
        self._open = {}
        while jobs:
            message, stages = job = jobs.popleft()
            try:
                next(stages)
                jobs.append(job)
            except StopIteration as stop:
                self._replies[message.metadata.message_id] = stop.value
            except Exception as error:
                self._replies[message.metadata.message_id] = _error_reply(error, message)


def _error_reply(error: Exception, message: Message) -> Message:
    logging.getLogger("flwr").exception("The ClientApp raised an exception")
    reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
    return Message(Error(CLIENT_APP_RAISED, reason), reply_to=message)

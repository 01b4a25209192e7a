"""The part of Flower's ``Grid`` that is the same for all of ours."""

import math
import time
from collections.abc import Iterable
from typing import Any

from flwr.app import Error, Message

from fedflower.engines.internals.flower_messages import UNKNOWN_ERROR
from fedflower.strategies import messaging

LONGEST_WAIT = 1.0  # a message's clock may start, or start again, during a wait


class BaseGrid(messaging.ManagedGrid):
    """Leaves the nodes and the messages to a subclass."""

    _run: Any = None

    def set_run(self, run: Any) -> None:
        """Remember Flower's description of the run."""
        self._run = run

    @property
    def run(self) -> Any:
        """What ``set_run`` was given."""
        return self._run

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Return the replies that come within ``timeout`` of ``started_at``; abandon the others."""
        limit, replies = math.inf if timeout is None else timeout, []
        for message_id in list(self.push_messages(messages)):
            while not (reply := list(self.pull_messages([message_id]))):
                started = self.started_at(message_id)
                left = math.inf if started is None else started + limit - time.monotonic()
                if left <= 0:
                    self.abandon(message_id)
                    break
                self.wait_for_reply(message_id, min(left, LONGEST_WAIT))
            replies += reply
        return replies


def misaddressed(reply: Message, request: Message) -> Message:
    """Return the error for a reply that does not answer its request, and would never be found."""
    reason = "Flower refused the reply; build it as Message(content, reply_to=message)"
    # Flower's mods misaddress their error replies, whose reason says more than ours.
    error = reply.error if reply.has_error() else Error(UNKNOWN_ERROR, reason)
    return Message(error, reply_to=request)

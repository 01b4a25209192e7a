"""Sending messages through a bounded window, and handing out the replies in order."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from flwr.app import Error, Message
from flwr.serverapp import Grid

UNKNOWN_ERROR = 0  # Flower's code for an error that no ClientApp raised
SHORTEST_PAUSE, LONGEST_PAUSE = 0.005, 1.0


@dataclass
class _InFlight:
    request: Message
    message_id: str | None
    sent: float
    reply: Message | None = None


class Exchange(Iterator[Message]):
    """One reply for each message, in the order of the messages, whatever order they arrive in.

    At most ``window`` messages are unanswered or have a reply waiting its turn, which bounds
    memory. A node that has not answered ``timeout`` seconds after its message was sent gets
    an error reply, and its late one is never asked for.

    A Grid may offer two more methods. ``wait_for_reply(message_id, seconds)`` takes the place
    of polling, and ``abandon(message_id)`` is told of a message whose time is up.
    """

    def __init__(
        self, grid: Grid, messages: Iterable[Message], *, window: int, timeout: float
    ) -> None:
        self._grid, self._window, self._timeout = grid, window, timeout
        self._unsent = iter(messages)
        self._flights: deque[_InFlight] = deque()

    def __next__(self) -> Message:
        while len(self._flights) < self._window and (message := next(self._unsent, None)):
            self._send(message)
        if not self._flights:
            raise StopIteration
        head = self._flights[0]
        while head.reply is None:
            waited = time.monotonic() - head.sent
            self._collect()
            if head.reply is None and waited >= self._timeout:
                head.reply = _failure(head.request, f"no reply within {self._timeout:g} s")
                if abandon := getattr(self._grid, "abandon", None):
                    abandon(head.message_id)
            elif head.reply is None and (wait := getattr(self._grid, "wait_for_reply", None)):
                wait(head.message_id, min(self._timeout - waited, LONGEST_PAUSE))
            elif head.reply is None:
                # Polling slows as the wait grows: prompt for a simulation, light on a SuperLink.
                time.sleep(min(max(waited / 50, SHORTEST_PAUSE), LONGEST_PAUSE))
        self._flights.popleft()
        return head.reply

    def _send(self, message: Message) -> None:
        # One at a time: a Grid leaves a refused message out of the ids without saying which.
        message_id = next(iter(self._grid.push_messages([message])), None)
        refusal = None if message_id else _failure(message, "the node is not connected")
        self._flights.append(_InFlight(message, message_id, time.monotonic(), refusal))

    def _collect(self) -> None:
        waiting = {f.message_id: f for f in self._flights if f.message_id and f.reply is None}
        for reply in self._grid.pull_messages(list(waiting)):
            if flight := waiting.pop(reply.metadata.reply_to_message_id, None):
                # Addressed afresh: Flower reports a lost node under the SuperLink's own id.
                if reply.has_error():
                    flight.reply = Message(reply.error, reply_to=flight.request)
                else:
                    flight.reply = Message(reply.content, reply_to=flight.request)


def _failure(request: Message, reason: str) -> Message:
    return Message(Error(UNKNOWN_ERROR, reason), reply_to=request)

"""Sending messages through a bounded window, and handing out the replies in order."""

import gc
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from flwr.app import Error, Message
from flwr.serverapp import Grid

from ..internals import UNKNOWN_ERROR
from .stragglers import LONGEST_LIFE, Stragglers

SHORTEST_PAUSE, LONGEST_PAUSE = 0.005, 1.0
WORKER_START_SECONDS = 300.0
CLOCK_SLACK = 30.0  # by which another machine's clock may run ahead
NOT_CONNECTED = "the node is not connected"


@dataclass
class _InFlight:
    request: Message
    message_id: str | None
    sent: float
    reply: Message | None = None


@dataclass
class InOrder(Iterator[Message]):
    """Replies that come in the order in which they are combined, and so need no sorting."""

    replies: Iterator[Message]

    def __next__(self) -> Message:
        return next(self.replies)


class Exchange(Iterator[Message]):
    """One reply for each message, in the order of the messages, whatever order they arrive in.

    At most ``window`` messages are unanswered or have a reply waiting its turn, which bounds
    memory. A node that has not answered ``timeout`` seconds after its message was sent gets
    an error reply, its late one is never used, and it gets no message while it is still busy.

    A Grid may offer three more methods, each taking a message id. ``wait_for_reply`` takes the
    place of polling, and ``abandon`` is told of a message whose time is up. ``started_at``
    says when a node took the message, so that time in a simulation's queue does not count.
    """

    def __init__(
        self,
        grid: Grid,
        messages: Iterable[Message],
        *,
        window: int,
        timeout: float,
        absence: Callable[[Message], str | None] = lambda _: None,
        stragglers: Stragglers | None = None,
    ) -> None:
        self._stragglers = stragglers or Stragglers()
        self._grid, self._window, self._timeout, self._absence = grid, window, timeout, absence
        self._unsent = iter(messages)
        self._flights: deque[_InFlight] = deque()

    def __next__(self) -> Message:
        # Each use of Flower's ``array_records`` and the like leaves a reference cycle, which would
        # keep replies alive long after their turn. Collecting young objects takes microseconds.
        gc.collect(1)
        while len(self._flights) < self._window and (message := next(self._unsent, None)):
            self._send(message)
        if not self._flights:
            raise StopIteration
        head = self._flights[0]
        while head.reply is None:
            now = time.monotonic()
            self._collect()
            waiting = [flight for flight in self._flights if flight.reply is None]
            left = min((self._time_left(flight, now) for flight in waiting), default=0.0)
            if head.reply is None:
                self._pause(head, now - head.sent, left)
        self._flights.popleft()
        return head.reply

    @property
    def _longest_queue(self) -> float:
        return self._window * self._timeout + WORKER_START_SECONDS

    def _time_left(self, flight: _InFlight, now: float) -> float:
        """Return the seconds until a message's deadline, and give it up if there are none."""
        started_at = getattr(self._grid, "started_at", None)
        began = started_at(flight.message_id) if started_at else flight.sent
        if began is None:  # still queued, behind at most a window of others
            began = flight.sent + self._longest_queue
        if (left := began + self._timeout - now) > 0:
            return left
        flight.reply = _failure(flight.request, f"no reply within {self._timeout:g} s")
        self._stragglers.missed(self._grid, flight.request, flight.message_id or "")
        return 0.0

    def _pause(self, head: _InFlight, waited: float, left: float) -> None:
        if wait := getattr(self._grid, "wait_for_reply", None):
            wait(head.message_id, min(left, LONGEST_PAUSE))
        else:  # Polling slows as the wait grows: prompt for a simulation, light on a SuperLink.
            time.sleep(min(max(waited / 50, SHORTEST_PAUSE), LONGEST_PAUSE))

    def _send(self, message: Message) -> None:
        message_id, reason = None, self._absence(message)
        node, metadata = message.metadata.dst_node_id, message.metadata
        if reason is None and not self._stragglers.is_available(self._grid, node):
            is_connected = node in self._grid.get_node_ids()
            reason = "it is still busy with an earlier message" if is_connected else NOT_CONNECTED
        if reason is None:
            # Flower's own 12 hours are too long for a short deadline, and too short for a long.
            queued = self._longest_queue if hasattr(self._grid, "started_at") else 0
            life = time.time() - metadata.created_at + queued + CLOCK_SLACK
            metadata.ttl = min(life + self._stragglers.life(node, self._timeout), LONGEST_LIFE)
            # One at a time: a Grid leaves a refused message out of the ids without saying which.
            message_id = next(iter(self._grid.push_messages([message])), None)
        refusal = None if message_id else _failure(message, reason or NOT_CONNECTED)
        self._flights.append(_InFlight(message, message_id, time.monotonic(), refusal))

    def _collect(self) -> None:
        waiting = {f.message_id: f for f in self._flights if f.message_id and f.reply is None}
        for reply in self._grid.pull_messages(list(waiting)):
            if flight := waiting.pop(reply.metadata.reply_to_message_id, None):
                self._stragglers.answered(flight.request.metadata.dst_node_id)
                # Addressed afresh: Flower reports a lost node under the SuperLink's own id.
                if reply.has_error():
                    flight.reply = Message(reply.error, reply_to=flight.request)
                else:
                    flight.reply = Message(reply.content, reply_to=flight.request)


def _failure(request: Message, reason: str) -> Message:
    """Return the error reply that stands for a node's missing one."""
    return Message(Error(UNKNOWN_ERROR, reason), reply_to=request)

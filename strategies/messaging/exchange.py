"""Sending messages through a bounded window, and handing out the replies in order."""

import gc
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from flwr.app import Error, Message
from flwr.serverapp import Grid

from ..internals import UNKNOWN_ERROR, cause_in
from .grid import LONGEST_PAUSE, LONGEST_TTL, managed

WORKER_START_SECONDS = 300.0
CLOCK_SLACK = 30.0  # by which another machine's clock may run ahead
NOT_CONNECTED = "the node is not connected"
LONGEST_REASON = 300


class _Sent(NamedTuple):
    """A message with its id on the Grid, or with the reason why it was not sent."""

    request: Message
    message_id: str | None
    time: float
    refusal: str


class Exchange(Iterator[Message]):
    """One reply for each message, in the order of the messages, whatever order they arrive in.

    A fixed order makes floating-point sums repeatable. Only the reply whose turn it is gets
    pulled, so the others wait in the Grid or at their senders, and at most ``window`` messages
    are open. A node that has not answered ``timeout`` seconds after it could start gets an error
    reply, its late one is never used, and it gets no message while it is still busy.
    ``absence`` gives the reason why a simulated node will not reply, if it will not.
    """

    def __init__(
        self,
        grid: Grid,
        messages: Iterable[Message],
        *,
        window: int,
        timeout: float,
        absence: Callable[[Message], str | None] = lambda _: None,
    ) -> None:
        self._grid, self._window, self._timeout = managed(grid), window, timeout
        self._unsent, self._absence = iter(messages), absence
        self._open: deque[_Sent] = deque()
        queue = window * timeout + WORKER_START_SECONDS  # behind at most a window of others
        self._longest_queue = queue if self._grid.has_queue else 0.0

    def __next__(self) -> Message:
        # Each use of Flower's ``array_records`` and the like leaves a reference cycle, which would
        # keep replies alive long after their turn. Collecting young objects takes microseconds.
        gc.collect(1)
        while len(self._open) < self._window and (message := next(self._unsent, None)):
            self._open.append(self._send(message))
        if not self._open:
            raise StopIteration
        request, message_id, sent, refusal = self._open.popleft()
        if message_id is None:
            return error_reply(request, refusal)
        while True:
            left = self._time_left(message_id, sent)
            for reply in self._grid.pull_messages([message_id]):
                if reply.metadata.reply_to_message_id == message_id:
                    if reply.metadata.src_node_id == request.metadata.dst_node_id:
                        return reply
                    # Addressed afresh: Flower reports a lost node under the SuperLink's own id.
                    answer = reply.error if reply.has_error() else reply.content
                    return Message(answer, reply_to=request)
            if left <= 0:
                self._grid.abandon(message_id)
                return error_reply(request, f"no reply within {self._timeout:g} s")
            self._grid.wait_for_reply(message_id, min(left, LONGEST_PAUSE))

    def _time_left(self, message_id: str, sent: float) -> float:
        began = self._grid.started_at(message_id) if self._grid.has_queue else sent
        if began is None:
            began = sent + self._longest_queue
        return began + self._timeout - time.monotonic()

    def _send(self, message: Message) -> _Sent:
        message_id, refusal, about = None, self._absence(message), message.metadata
        if refusal is None and self._grid.unavailable([about.dst_node_id]):
            is_connected = about.dst_node_id in self._grid.get_node_ids()
            refusal = "it is still busy with an earlier message" if is_connected else NOT_CONNECTED
        if refusal is None:
            # Flower's own 12 hours are too long for a short deadline, and too short for a long.
            waits = time.time() - about.created_at + self._longest_queue + CLOCK_SLACK
            about.ttl = min(waits + 2 * self._timeout, LONGEST_TTL)
            # One at a time: a Grid leaves a refused message out of the ids without saying which.
            message_id = next(iter(self._grid.push_messages([message])), None)
        return _Sent(message, message_id, time.monotonic(), refusal or NOT_CONNECTED)


def error_reply(request: Message, reason: str) -> Message:
    """Return the error reply that stands for a node's missing one."""
    return Message(Error(UNKNOWN_ERROR, reason), reply_to=request)


def reason_of(reply: Message) -> str:
    """Return the cause that an error reply gives: of a traceback, the last line."""
    lines = (reply.error.reason or "").strip().splitlines()
    return (printable(cause_in(lines[-1])) if lines else "") or f"error {reply.error.code}"


def printable(text: str) -> str:
    """Return a node's words as one short line that is safe to print."""
    return "".join(filter(str.isprintable, text))[:LONGEST_REASON]

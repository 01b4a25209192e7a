"""Flow control: a sender keeps to its link's speed, and a parent takes few large replies at once.

Both rest on one exchange of frames. After each burst the sender says ``PAUSE``, and waits until
the receiver says ``CONTINUE``.
"""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Iterable

from flwr.app import Error, Message, RecordDict

from fedflower.engines.grpc import protocol
from fedflower.engines.grpc.codec import HEAD, Packet
from fedflower.engines.internals.flower_messages import with_content
from fedflower.strategies import messaging

BURST_SECONDS, SMALLEST_BURST, FIRST_BURST, BURST_GROWTH = 2.0, 2**13, 2**16, 8


class Sender:
    """Writes one connection's messages, in bursts that its link carries in a few seconds.

    Otherwise a model would fill the sockets' buffers, gRPC's pings would queue behind it, and a
    slow link would look dead.
    """

    def __init__(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        self._write, self._burst = write, FIRST_BURST
        self.may_continue = asyncio.Event()

    async def send(
        self, packet: Packet, number: int, is_withdrawn: Callable[[], bool] = lambda: False
    ) -> bool:
        """Send a message, and return whether all of it went."""
        self._burst = self._frame_bytes()  # so a receiver can hold back all but the first frame
        unsent, sent, began = HEAD.size + sum(packet.size), 0, time.monotonic()
        for frame in packet.frames(number, self._frame_bytes):
            if is_withdrawn():
                return False
            await self._write(frame)
            unsent -= len(frame) - len(protocol.MORE)
            sent += len(frame)
            if unsent and sent >= self._burst:
                self.may_continue.clear()
                await self._write(protocol.PAUSE)
                await self.may_continue.wait()
                seconds = max(time.monotonic() - began, BURST_SECONDS / BURST_GROWTH)
                self._burst = max(round(sent * BURST_SECONDS / seconds), SMALLEST_BURST)
                sent, began = 0, time.monotonic()
        return True

    def _frame_bytes(self) -> int:
        return min(self._burst, protocol.FRAME_BYTES)


class Request:
    """A message and its reply, shared by the thread that pushed it and the event loop."""

    def __init__(self, number: int, message: Message) -> None:
        self.number, self.node_id = number, message.metadata.dst_node_id
        self.packet: Packet | None = Packet.of(message)
        self.size = self.packet.size.with_statistics(message)
        self.reply: Message | None = None
        self.reply_bytes = 0
        self.settled = threading.Event()
        self.is_awaited = False
        self._envelope = with_content(message, RecordDict())
        self._clock: tuple[float, float | None] = time.monotonic(), None  # began, and stopped

    @property
    def started_at(self) -> float:
        """When it was pushed, plus the time for which its reply has been held back."""
        began, stopped = self._clock
        return began if stopped is None else began + time.monotonic() - stopped

    def set_held_back(self, is_held_back: bool) -> None:
        """Stop or restart the clock of its deadline."""
        self._clock = self.started_at, time.monotonic() if is_held_back else None

    def answer(self, outcome: RecordDict | Error) -> None:
        """Set the reply, addressed from the request whatever the node wrote."""
        if not self.settled.is_set():
            self.reply = Message(outcome, reply_to=self._envelope)
        self.drop()

    def drop(self) -> None:
        """Complete the request, with or without a reply."""
        self.packet = None
        self.settled.set()


class Intake:
    """Leaves large replies at their senders until the parent asks for them. For any thread.

    Others come in early while all the replies that are not yet pulled fit ``PREFETCH_BYTES``.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._held_back: dict[Request, Callable[[], None]] = {}
        self._admitted: set[Request] = set()
        self._admitted_bytes = 0

    def offer(self, request: Request, resume: Callable[[], None]) -> None:
        """Call ``resume`` once the rest of a paused reply may come."""
        with self._lock:
            if request in self._admitted or request.settled.is_set():
                resume()
                return
            self._held_back[request] = resume
            request.set_held_back(True)
            if request.is_awaited or self._fits(request):
                self._admit(request)

    def await_reply(self, request: Request) -> None:
        """Let this reply in, now or when it is offered."""
        with self._lock:
            request.is_awaited = True
            if request in self._held_back:
                self._admit(request)

    def admit_one_of(self, requests: Iterable[Request]) -> None:
        """Let in the first of these replies that is held back, unless one is on its way."""
        with self._lock:
            offered = [x for x in requests if x in self._held_back or x in self._admitted]
            if offered and self._admitted.isdisjoint(offered):
                self._admit(offered[0])

    def release(self, request: Request) -> None:
        """Forget a request that was pulled or abandoned, and use the room that it leaves."""
        with self._lock:
            self.await_reply(request)  # its sender must get rid of the rest
            if request in self._admitted:
                self._admitted.remove(request)
                self._admitted_bytes -= request.reply_bytes
                for waiting in list(self._held_back):
                    if self._fits(waiting):
                        self._admit(waiting)

    def _fits(self, request: Request) -> bool:
        return self._admitted_bytes + request.reply_bytes <= messaging.PREFETCH_BYTES

    def _admit(self, request: Request) -> None:
        self._admitted.add(request)
        self._admitted_bytes += request.reply_bytes
        request.set_held_back(False)
        self._held_back.pop(request)()

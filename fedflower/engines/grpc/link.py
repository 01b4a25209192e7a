"""A parent's side of the stream to one node."""

import asyncio
from collections import deque
from dataclasses import dataclass
from typing import Any

import grpc
from flwr.app import Error

from fedflower.engines.grpc import protocol
from fedflower.engines.grpc.codec import Assembly
from fedflower.engines.grpc.flow import Intake, Request, Sender
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.grpc.protocol import ProtocolError
from fedflower.engines.internals.flower_messages import NODE_UNAVAILABLE


@dataclass
class Traffic:
    """Bytes in frames, without what HTTP/2 and TLS add."""

    sent: int = 0
    received: int = 0


class Link:
    """Sends a node its requests in turn, and reads the replies. It is for the event loop."""

    def __init__(
        self, node: Identity, context: Any, traffic: Traffic, intake: Intake, certificate: bytes
    ) -> None:
        self.node, self.certificate = node, certificate
        self._overdue: Request | None = None
        self._has_missed = False
        self._silent_beats: int | None = None  # until the node sends a first heartbeat
        self.is_contested = False  # another process has tried to join under its name
        self.ended = asyncio.Event()
        self._context, self._traffic, self._intake = context, traffic, intake
        self._sender, self._loop = Sender(self._send), asyncio.get_running_loop()
        self._is_paused = self._owes_continue = False
        self._queue: deque[Request] = deque()
        self._ready = False
        self._asked: Request | None = None
        self._arriving: Assembly | None = None
        self._failure: Error | None = None
        self._final_frame: bytes | None = None
        self._wakeup = asyncio.Event()
        self._deadline = asyncio.timeout(None)

    async def run(self) -> None:
        """Run until the stream ends. A node that breaks the protocol is a ``ProtocolError``."""
        tasks = asyncio.create_task(self._write()), asyncio.create_task(self._count_beats())
        try:
            async with self._deadline:
                while (frame := await self._context.read()) is not grpc.aio.EOF:
                    self._traffic.received += len(frame)
                    if self._final_frame is None:
                        self._read(frame)
        except TimeoutError:
            pass
        finally:
            for task in tasks:
                task.cancel()
            self.ended.set()

    @property
    def is_busy(self) -> bool:
        """Whether the node is still at work that has made it miss a deadline. For any thread."""
        is_overdue = self._overdue is not None and self._overdue is self._asked
        return is_overdue or (self._has_missed and not self._ready)

    def note_miss(self) -> None:
        """Note that the node has missed a deadline. For any thread."""
        self._overdue, self._has_missed = self._asked, True

    def heard(self) -> None:
        """Note a heartbeat. From the first on, a node that falls silent is cut off."""
        self._silent_beats = 0

    def post(self, request: Request) -> None:
        """Queue a request."""
        if self._failure is not None:
            request.answer(self._failure)
            return
        while self._queue and self._queue[0].settled.is_set():  # abandoned while the node hangs
            self._queue.popleft()
        self._queue.append(request)
        if self._asked is not None:  # a reply that is held back would block this request
            self._intake.await_reply(self._asked)
        self._wakeup.set()

    def fail(self, reason: str) -> None:
        """Give an error reply to every request, open or yet to come. The first reason holds."""
        if self._failure is None:
            self._failure = Error(NODE_UNAVAILABLE, reason)
        for request in filter(None, (self._asked, *self._queue)):
            request.answer(self._failure)
        self._queue.clear()
        self._arriving = None

    def close(self, final_frame: bytes, reason: str) -> None:
        """Send a final frame, which the node acknowledges by disconnecting."""
        self.fail(reason)
        if self._final_frame is None:
            self._final_frame = final_frame
            self._sender.may_continue.set()
            self._wakeup.set()
            self._end_in(protocol.PARTING_SECONDS)

    def _read(self, frame: bytes) -> None:
        if frame == protocol.READY and not self._ready:
            self._ready = True
            self._wakeup.set()
            return
        if frame == protocol.CONTINUE:
            self._sender.may_continue.set()
            return
        request = self._asked
        if frame == protocol.PAUSE and request and self._arriving and not self._is_paused:
            self._is_paused, request.reply_bytes = True, sum(self._arriving.size)
            if self._queue:
                self._intake.await_reply(request)
            self._intake.offer(request, self._resume)
            return
        reply = self._arriving or Assembly(frame)
        if request is None or reply.number != request.number:
            raise ProtocolError("a reply that nobody had asked for")
        if excess := reply.size.excess_over(request.size):
            raise ProtocolError(excess)
        if request.settled.is_set():
            reply.discard()
        reply.add(frame)
        self._arriving = reply if reply.missing else None
        if not reply.missing:
            if (message := reply.message) is not None:
                request.answer(message.error if message.has_error() else message.content)
            self._asked = None
            self._wakeup.set()

    def _resume(self) -> None:
        """Have the node go on with its reply. For any thread."""
        self._owes_continue = True
        self._loop.call_soon_threadsafe(self._wakeup.set)

    async def _count_beats(self) -> None:
        # Beats and not seconds, so that a parent that was itself suspended blames nobody.
        while (self._silent_beats or 0) * protocol.HEARTBEAT_SECONDS <= protocol.SILENCE_SECONDS:
            await asyncio.sleep(protocol.HEARTBEAT_SECONDS)
            self._silent_beats = None if self._silent_beats is None else self._silent_beats + 1
        self.fail("it fell silent")
        self._end_in(0)

    async def _write(self) -> None:
        try:
            await self._send(protocol.WELCOME)
            while self._final_frame is None:
                if self._owes_continue:
                    self._is_paused = self._owes_continue = False
                    await self._send(protocol.CONTINUE)
                elif self._ready and self._asked is None and self._queue:
                    await self._ask(self._queue.popleft())
                else:
                    self._wakeup.clear()
                    await self._wakeup.wait()
            await self._send(self._final_frame)
        except Exception:  # gRPC's errors for a closed stream have no common base
            self._end_in(0)

    async def _ask(self, request: Request) -> None:
        packet, request.packet = request.packet, None
        if packet is None:
            return
        self._asked = request
        if not await self._sender.send(packet, request.number, request.settled.is_set):
            self._asked = self._arriving = None
            await self._send(protocol.WITHDRAWN)

    async def _send(self, frame: bytes) -> None:
        self._traffic.sent += len(frame)
        await self._context.write(frame)

    def _end_in(self, seconds: float) -> None:
        if not self.ended.is_set() and not self._deadline.expired():
            self._deadline.reschedule(self._loop.time() + seconds)

"""The job queue between a node's gRPC stream, on the event loop, and its worker thread."""

import asyncio
import queue
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import grpc
from flwr.app import Message

from fedflower.engines.grpc import protocol
from fedflower.engines.grpc.codec import Assembly, Packet, Size
from fedflower.engines.grpc.flow import Sender
from fedflower.engines.grpc.protocol import ProtocolError

Outbox = asyncio.Queue[tuple[Packet, int] | None]  # a reply with its number; None for CONTINUE


@dataclass(frozen=True)
class Job:
    """A message to answer, and the outbox of the connection that brought it."""

    message: Message
    number: int
    size: Size
    outbox: Outbox


class JobQueue:
    """Turns frames into jobs and replies into frames, over one connection after another.

    A node that ``wants_to_move`` hangs up at the next message that ``is_between_rounds``.
    """

    def __init__(self, is_between_rounds: Callable[[Message], bool]) -> None:
        self._is_between_rounds = is_between_rounds
        self.wants_to_move = self.has_moved = False
        self.jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self.is_leaving = False
        self._outbox: Outbox | None = None
        self._idle = asyncio.Event()
        self._idle.set()

    def wants(self, job: Job) -> bool:
        """Return whether the connection that brought a job still waits for the reply."""
        return job.outbox is self._outbox

    def finish(self, job: Job, reply: Packet | None, last: bool) -> None:
        """Close a job, on the event loop. After the ``last`` reply the node hangs up."""
        self.is_leaving = last
        self._idle.set()
        if reply is not None:
            job.outbox.put_nowait((reply, job.number))

    async def serve(self, call: Any) -> bytes:
        """Serve one connection, and return the parent's final frame, if any."""
        self._outbox = outbox = Outbox()
        sender = Sender(call.write)
        writer = asyncio.create_task(self._write(call, sender, outbox))
        arriving: Assembly | None = None
        try:
            while (frame := await call.read()) is not grpc.aio.EOF:
                if frame.startswith((protocol.GOODBYE, protocol.DISMISSED)):
                    return bytes(frame)
                if frame == protocol.WITHDRAWN:
                    arriving = None
                    continue
                if frame == protocol.CONTINUE:
                    sender.may_continue.set()
                    continue
                if frame == protocol.PAUSE and arriving:
                    outbox.put_nowait(None)
                    continue
                if not self._idle.is_set():
                    raise ProtocolError("a message out of turn")
                arriving = arriving or Assembly(frame)
                arriving.add(frame)
                if not arriving.missing and arriving.message is not None:
                    if self.wants_to_move and self._is_between_rounds(arriving.message):
                        self.has_moved = True
                        break
                    self._idle.clear()
                    self.jobs.put(Job(arriving.message, arriving.number, arriving.size, outbox))
                    arriving = None
            return b""
        finally:
            writer.cancel()
            self._outbox, self.wants_to_move = None, False

    async def _write(self, call: Any, sender: Sender, outbox: Outbox) -> None:
        # A stream that has ended shows in the reading too, where it is dealt with.
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await self._idle.wait()
            await call.write(protocol.READY)
            while not (self.is_leaving and outbox.empty()):
                reply = await outbox.get()
                await (sender.send(*reply) if reply else call.write(protocol.CONTINUE))
                del reply  # an idle node need not hold a model
            await call.done_writing()

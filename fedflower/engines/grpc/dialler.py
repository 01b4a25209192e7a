"""A node's side of the stream: connecting to the parent, and reconnecting."""

import asyncio
import random
import time
from collections.abc import Callable
from typing import Any

import grpc

from fedflower.engines.grpc import handshake, protocol
from fedflower.engines.grpc.addresses import Address
from fedflower.engines.grpc.certificates import Credentials, server_name
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.grpc.job_queue import JobQueue
from fedflower.engines.grpc.protocol import ProtocolError, words
from fedflower.errors import InputError, RunError

SHORTEST_PAUSE, LONGEST_PAUSE = 0.1, 2.0
SHORTEST_DIAL, LONGEST_DIAL = 2.0, 20.0


class Dialler:
    """Keeps a node's ``JobQueue`` connected to its parent. For the event loop only."""

    def __init__(
        self,
        parent: Address,
        identity: Identity,
        credentials: Credentials | None,
        job_queue: JobQueue,
        say: Callable[[str], None],
        patience: float,
    ) -> None:
        self._parent, self._identity, self._credentials = parent, identity, credentials
        self._job_queue, self._say, self._patience = job_queue, say, patience
        self._has_joined = False
        self._disconnected_at = time.monotonic()
        self._pause = SHORTEST_PAUSE
        self._trouble: str | None = None

    async def run(self) -> None:
        """Dial until the parent says goodbye or refuses, or patience runs out."""
        jitter = random.Random()  # the global generator may be a ClientApp's, and seeded
        while (trouble := await self._dial()) and not self._job_queue.is_leaving:
            if self._time_left() <= 0:
                raise RunError(f"No parent at {self._parent} for {self._patience:g} s: {trouble}.")
            if trouble != self._trouble:
                self._say(f"Waiting for the parent at {self._parent}: {trouble}")
            self._trouble = trouble
            await asyncio.sleep(min(self._pause * jitter.uniform(0.5, 1), self._time_left()))
            self._pause = min(2 * self._pause, LONGEST_PAUSE)

    async def _dial(self) -> str | None:
        """Hold one connection. Return what ended it, or ``None`` after a goodbye."""
        stated = (
            (protocol.VERSION_KEY, protocol.VERSION),
            (protocol.NAME_KEY, str(self._identity)),
        )
        async with self._channel() as channel:
            call = channel.stream_stream(f"/{protocol.SERVICE}/{protocol.METHOD}")(metadata=stated)
            try:
                async with asyncio.timeout(
                    min(max(self._time_left(), SHORTEST_DIAL), LONGEST_DIAL)
                ):
                    greeting = await call.read()
            except TimeoutError:
                return "it does not answer"
            except grpc.aio.AioRpcError as error:
                return await self._explain(error)
            if greeting == protocol.WELCOME:
                return await self._serve(call)
            return None if greeting == protocol.GOODBYE else "it did not greet this node"

    async def _serve(self, call: Any) -> str | None:
        self._has_joined, self._trouble, joined = True, None, time.monotonic()
        self._say(f"Joined the parent at {self._parent} as {self._identity}")
        try:
            final_frame = await self._job_queue.serve(call)
        except ProtocolError as error:
            return f"it sent {error}"
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                return f"it cut this node off, saying: {words(error.details())}"
            final_frame = b""
        finally:
            self._disconnected_at = time.monotonic()
            if self._disconnected_at - joined > LONGEST_PAUSE:  # or a fault that recurs would spin
                self._pause = SHORTEST_PAUSE
        if final_frame.startswith(protocol.DISMISSED):
            raise self._refusal(final_frame[1:].decode(errors="replace"))
        return None if final_frame == protocol.GOODBYE else "the connection was lost"

    async def _explain(self, error: Any) -> str:
        """Return why a dial failed, or raise ``InputError`` if another would be in vain."""
        if error.code() == grpc.StatusCode.PERMISSION_DENIED:
            raise self._refusal(error.details())
        if error.code() == grpc.StatusCode.ALREADY_EXISTS:
            return words(error.details())
        if self._credentials is not None:
            self._credentials.require_usable(self._identity)  # it may have expired since
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            mismatch: str | None = "it is not a fedflower cloud or edge"
        else:
            mismatch = await handshake.mismatch(self._parent, self._credentials)
        # Once the address has proved right, another program that takes it cannot stop this node.
        if mismatch and not self._has_joined:
            raise InputError(f"Cannot join the parent at {self._parent}: {mismatch}.")
        return mismatch or f"it cannot be reached ({words(error.details()).rpartition(': ')[2]})"

    def _channel(self) -> Any:
        options = [
            *protocol.options(),
            # A connection of its own, with none of the back-off that gRPC has built up.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_retries", 0),
            ("grpc.service_config_disable_resolution", 1),
            ("grpc.enable_http_proxy", int(not self._parent.is_local)),
        ]
        target = f"dns:///{self._parent}"  # or gRPC would take a host named unix for a scheme
        if (own := self._credentials) is None:
            return grpc.aio.insecure_channel(target, options)
        name = server_name(self._identity.role, self._parent.host)
        tls = grpc.ssl_channel_credentials(own.authority, own.key, own.certificate)
        return grpc.aio.secure_channel(
            target, tls, [*options, ("grpc.ssl_target_name_override", name)]
        )

    def _time_left(self) -> float:
        return self._disconnected_at + self._patience - time.monotonic()

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"The parent at {self._parent} refused {self._identity}: {words(reason)}")

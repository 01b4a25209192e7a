"""A node's side of the stream: connecting to the parent, and reconnecting."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable, Sequence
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
PROBE_SECONDS = 5.0
UNREACHABLE = "it cannot be reached"
IDLE_LOOKS = 2  # after one, a parent may only be a moment behind the others in rejoining the cloud


class RefusedError(InputError):
    """A parent has refused or dismissed this node."""


class _UnfitError(InputError):
    """A parent's address or certificate is wrong, so that another dial would be in vain."""


class Dialler:
    """Keeps a node's ``JobQueue`` connected to one of its parents. For the event loop only.

    It moves to the next parent when one is lost, and back once an earlier one is at work again.
    It also leaves a parent that is not at work, such as an edge without the cloud, for one that is.
    """

    def __init__(
        self,
        parents: Sequence[Address],
        identity: Identity,
        credentials: Credentials | None,
        job_queue: JobQueue,
        say: Callable[[str], None],
        patience: float,
        on_heartbeat: Callable[[float], None],
    ) -> None:
        self._parents, self._identity, self._credentials = parents, identity, credentials
        self._job_queue, self._say, self._patience = job_queue, say, patience
        self._parent, self._on_heartbeat = parents[0], on_heartbeat
        self._better: Address | None = None
        self._has_joined = False
        self._disconnected_at = time.monotonic()
        self._pause = SHORTEST_PAUSE
        # With another parent to try, a silent one gets less time at first.
        self._longest_dial = self._first_dial = SHORTEST_DIAL if parents[1:] else LONGEST_DIAL
        self._troubles: dict[Address, str] = {}

    async def run(self) -> None:
        """Dial until a parent says goodbye or refuses, or patience runs out."""
        jitter = random.Random()  # the global generator may be a ClientApp's, and seeded
        unfit: set[Address] = set()
        for attempt in itertools.count(1):
            try:
                trouble = await self._dial()
            except _UnfitError as error:
                if len(unfit := unfit | {self._parent}) == len(self._parents):
                    raise InputError(
                        f"Cannot join the parent at {self._parent}: {error}."
                    ) from None
                trouble = str(error)
            if not trouble or self._job_queue.is_leaving:
                return
            if better := self._better if self._job_queue.has_moved else None:
                self._say(f"Moving to the parent at {better}")
                self._parent = better
                continue
            if self._time_left() <= 0:
                where = " or ".join(map(str, self._parents))
                raise RunError(f"No parent at {where} for {self._patience:g} s: {trouble}.")
            if self._troubles.get(self._parent) != trouble:
                self._say(f"Waiting for the parent at {self._parent}: {trouble}")
            self._troubles[self._parent] = trouble
            self._parent = self._parents[
                (self._parents.index(self._parent) + 1) % len(self._parents)
            ]
            if attempt % len(self._parents) == 0:  # each has had its turn
                await asyncio.sleep(min(self._pause * jitter.uniform(0.5, 1), self._time_left()))
                self._pause = min(2 * self._pause, LONGEST_PAUSE)
                self._longest_dial = min(2 * self._longest_dial, LONGEST_DIAL)

    async def _look_for_a_better_parent(self) -> None:
        """Have the node go back to an earlier parent between rounds. Return if it should go now."""
        if len(self._parents) == 1:
            await asyncio.Future()
        idle_looks = 0
        while idle_looks < IDLE_LOOKS:
            await asyncio.sleep(PROBE_SECONDS)
            answers = await asyncio.gather(*map(self._is_at_work, self._parents))
            at_work = list(itertools.compress(self._parents, answers))
            self._better = at_work[0] if at_work and at_work[0] != self._parent else None
            self._job_queue.wants_to_move = self._better is not None and self._parent in at_work
            idle_looks = idle_looks + 1 if at_work and self._parent not in at_work else 0

    async def _until_silent(self) -> None:
        """Send an edge's heartbeats. Return once a parent that has a fallback is silent."""
        is_edge, has_fallback = self._identity.role == "edge", len(self._parents) > 1
        if not (is_edge or has_fallback):
            await asyncio.Future()  # gRPC's own pings serve
        name = ((protocol.NAME_KEY, str(self._identity)),)
        beat = protocol.HEARTBEAT if is_edge else b""
        async with self._channel(self._parent) as channel:
            probe = channel.unary_unary(f"/{protocol.SERVICE}/{protocol.PROBE}")
            while True:
                sent_at = time.monotonic()
                try:
                    answer = await probe(beat, metadata=name, timeout=protocol.SILENCE_SECONDS)
                    if is_edge and answer == protocol.WELCOME:
                        self._on_heartbeat(sent_at)
                except grpc.aio.AioRpcError as error:
                    if has_fallback and error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                        return
                await asyncio.sleep(protocol.HEARTBEAT_SECONDS)

    async def _is_at_work(self, parent: Address) -> bool:
        async with self._channel(parent) as channel:
            probe = channel.unary_unary(f"/{protocol.SERVICE}/{protocol.PROBE}")
            try:
                async with asyncio.timeout(PROBE_SECONDS):
                    return await _connects(channel) and await probe(b"") == protocol.WELCOME
            except (grpc.aio.AioRpcError, TimeoutError):
                return False

    async def _dial(self) -> str | None:
        """Hold one connection. Return what ended it, or ``None`` after a goodbye."""
        stated = (
            (protocol.VERSION_KEY, protocol.VERSION),
            (protocol.NAME_KEY, str(self._identity)),
        )
        self._job_queue.has_moved = False
        async with self._channel(self._parent) as channel:
            join = channel.stream_stream(f"/{protocol.SERVICE}/{protocol.METHOD}")
            last = self._troubles.get(self._parent, "")
            try:
                async with asyncio.timeout(
                    min(max(self._time_left(), SHORTEST_DIAL), self._longest_dial)
                ):
                    if last.startswith(UNREACHABLE) and not await _connects(channel):
                        return await self._mismatch() or last
                    call = join(metadata=stated)
                    greeting = await call.read()
            except TimeoutError:
                return "it does not answer"
            except grpc.aio.AioRpcError as error:
                return await self._explain(error)
            if greeting == protocol.WELCOME:
                return await self._serve(call)
            return None if greeting == protocol.GOODBYE else "it did not greet this node"

    async def _serve(self, call: Any) -> str | None:
        self._has_joined, self._troubles, joined = True, {}, time.monotonic()
        self._longest_dial = self._first_dial
        self._say(f"Joined the parent at {self._parent} as {self._identity}")
        self._better = None
        serving = asyncio.create_task(self._job_queue.serve(call))
        silence = asyncio.create_task(self._until_silent())
        looking = asyncio.create_task(self._look_for_a_better_parent())
        try:
            await asyncio.wait([serving, silence, looking], return_when=asyncio.FIRST_COMPLETED)
            if not serving.done():
                self._job_queue.has_moved = looking.done()
                return "it is not at work" if looking.done() else "it fell silent"
            final_frame = serving.result()
        except ProtocolError as error:
            return f"it sent {error}"
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                return f"it cut this node off, saying: {words(error.details())}"
            final_frame = b""
        finally:
            for task in (serving, silence, looking):
                task.cancel()
            await asyncio.wait([serving, silence, looking])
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
        is_stranger = error.code() == grpc.StatusCode.UNIMPLEMENTED
        mismatch = await self._mismatch(
            "it is not a fedflower cloud or edge" if is_stranger else None
        )
        return mismatch or f"{UNREACHABLE} ({words(error.details()).rpartition(': ')[2]})"

    async def _mismatch(self, known: str | None = None) -> str | None:
        """Return any reason why this node and the parent can never agree, or raise it."""
        if self._credentials is not None:
            self._credentials.require_usable(self._identity)  # it may have expired since
        mismatch = known or await handshake.mismatch(self._parent, self._credentials)
        # Once the address has proved right, another program that takes it cannot stop this node.
        if mismatch and not self._has_joined:
            raise _UnfitError(mismatch)
        return mismatch

    def _channel(self, parent: Address) -> Any:
        options = [
            *protocol.options(),
            # A separate connection, with none of the back-off that gRPC has built up.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_retries", 0),
            ("grpc.service_config_disable_resolution", 1),
            ("grpc.enable_http_proxy", int(not parent.is_local)),
        ]
        target = f"dns:///{parent}"  # or gRPC would take a host named unix for a scheme
        if (credentials := self._credentials) is None:
            return grpc.aio.insecure_channel(target, options)
        name = server_name(self._identity.role, parent.host)
        tls = grpc.ssl_channel_credentials(
            credentials.authority, credentials.key, credentials.certificate
        )
        return grpc.aio.secure_channel(
            target, tls, [*options, ("grpc.ssl_target_name_override", name)]
        )

    def _time_left(self) -> float:
        return self._disconnected_at + self._patience - time.monotonic()

    def _refusal(self, reason: str) -> RefusedError:
        refusal = f"The parent at {self._parent} refused {self._identity}"
        return RefusedError(f"{refusal}: {words(reason)}")


async def _connects(channel: Any) -> bool:
    """Make one attempt to connect a new channel, without a call.

    gRPC leaks memory with each call that fails, and a node may dial for months.
    """
    ends = grpc.ChannelConnectivity.READY, grpc.ChannelConnectivity.TRANSIENT_FAILURE
    while (state := channel.get_state(try_to_connect=True)) not in ends:
        await channel.wait_for_state_change(state)
    return bool(state == grpc.ChannelConnectivity.READY)

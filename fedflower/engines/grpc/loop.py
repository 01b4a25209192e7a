"""The one event loop on which a process does all its gRPC.

``grpc.aio`` has one poller for the whole process, and loops that share it race for its events.
"""

import asyncio
import ctypes
import os
import platform
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

import grpc

T = TypeVar("T")
M_ARENA_MAX = -8  # of glibc's mallopt

_starting = threading.Lock()


def event_loop() -> asyncio.AbstractEventLoop:
    """Return the loop, which runs in the background from the first call on."""
    with _starting:
        return _start()


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Start a coroutine on the loop, from another thread."""
    return asyncio.run_coroutine_threadsafe(work, event_loop())


def share_heap() -> None:
    """Have later threads allocate from this thread's heap. Call it before the loop starts.

    glibc gives each thread a heap. The space of a reply, which the loop allocated, could then
    never hold the model that the main thread makes next, and a parent would need room for both.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


@cache
def _start() -> asyncio.AbstractEventLoop:
    # gRPC logs a line for each stranger's handshake. "error" is what importing Flower sets.
    if os.environ.get("GRPC_VERBOSITY", "error") == "error":
        os.environ["GRPC_VERBOSITY"] = "NONE"
    # No child of ours uses gRPC, and its restart after a fork now and then aborts the child,
    # such as a ClientApp's data loader.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    loop = asyncio.new_event_loop()
    # Otherwise the poller stops with the last channel, in whichever thread collects that.
    loop.call_soon(grpc.aio.init_grpc_aio)
    threading.Thread(target=loop.run_forever, name="fedflower-grpc", daemon=True).start()
    return loop

"""The connection to Ray: a private one on loopback, or the user's cluster."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import ray

from fedflower.engines.internals import telemetry
from fedflower.engines.internals.ray_node import explicit_connection, skip_shutdown_at_exit
from fedflower.engines.ray.process import STOP_SECONDS
from fedflower.errors import RunError

SHUTDOWN_SECONDS = 5.0  # a healthy Ray needs a fraction of one


@contextlib.contextmanager
def connection(
    address: Callable[[], str],
    verbose: bool,
    stop_ray: Callable[[], None] | None = None,
    **options: Any,
) -> Iterator[Future[None]]:
    """Connect in the background, and yield what is done once that is.

    Leaving ends only this process's job and its own actors, and takes a bounded time.
    ``stop_ray`` is called if Ray does not answer then. ``options`` go to ``ray.init``.
    """
    telemetry.switch_off_reporting()
    if ray.is_initialized():
        raise RunError(
            "this process is already connected to Ray. Call ray.shutdown() first, or use the "
            "in-process engine; ray-address attaches a run to a cluster."
        )
    connected: Future[None] = Future()
    left, connecting = threading.Event(), threading.Lock()

    def connect() -> None:
        try:
            found = address()
            with connecting:
                if not left.is_set():
                    level = logging.INFO if verbose else logging.CRITICAL
                    ray.init(found, log_to_driver=verbose, logging_level=level, **options)
                if left.is_set():
                    ray.shutdown()
            connected.set_result(None)
        except Exception as error:
            connected.set_exception(error)

    with explicit_connection():
        threading.Thread(target=connect, name="ray-connect", daemon=True).start()
        try:
            yield connected
        finally:
            left.set()
            _disconnect(connecting, stop_ray)


def _disconnect(connecting: threading.Lock, stop_ray: Callable[[], None] | None) -> None:
    """Call ``ray.shutdown`` in a thread: it waits for a frozen Ray for ever, deaf to signals."""
    done = threading.Event()

    def shut_down() -> None:
        try:
            ray.shutdown()
        finally:
            done.set()

    try:
        if not connecting.acquire(timeout=STOP_SECONDS):
            return
        connecting.release()
        threading.Thread(target=shut_down, name="ray-shutdown", daemon=True).start()
        try:
            done.wait(SHUTDOWN_SECONDS)
        finally:  # also after Ctrl-C
            if stop_ray and not done.is_set():
                stop_ray()  # closes the sockets that the call waits on
                done.wait(SHUTDOWN_SECONDS)
    finally:
        if not done.is_set():
            skip_shutdown_at_exit()

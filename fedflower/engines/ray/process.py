"""Starting and stopping the process that holds a private Ray on loopback. Imports no Ray."""

import contextlib
import io
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

from fedflower.engines.internals import WORKER_NICENESS, telemetry
from fedflower.errors import RunError

STOP_SECONDS = 10.0
LONGEST_FOLDER = 36  # Ray's sockets lie 67 characters deeper, and macOS allows them 103
# Else glibc hands each step's tensors back to the system, and the next step faults them in again.
# These are the most that it would move its own limits to.
KEPT_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**26)}


class PrivateRay(NamedTuple):
    """``address`` waits for Ray's address, and ``group`` is the id of its process group.

    It answers only processes that have the variables of ``authentication``.
    """

    address: Callable[[], str]
    group: int
    authentication: dict[str, str]

    def wake(self) -> None:
        """Continue any of its processes that are suspended, so that calls to them return.

        Killing them would not do: Ray ends a process that is waiting for its shared memory then.
        """
        if os.name == "posix":
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.group, signal.SIGCONT)


@contextlib.contextmanager
def private_ray(
    cpus: int, gpus: int, verbose: bool, on_failure: Callable[[str], None]
) -> Iterator[PrivateRay]:
    """Start a Ray in the background, and kill all its processes afterwards.

    ``on_failure`` is told, from another thread, when that Ray is no more.
    """
    telemetry.switch_off_reporting()
    options = {"folder": _new_folder(), "cpus": cpus, "gpus": gpus, "verbose": verbose}
    # Without a token, any user of this machine could run code in it through its loopback ports.
    authentication = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    environment = {
        **WORKER_NICENESS,
        **KEPT_MEMORY,
        **os.environ,
        **telemetry.ray_environment(),
        **authentication,
        "PYTHONPATH": python_path(),
    }
    host = subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.host", json.dumps(options)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if verbose else subprocess.DEVNULL,
        env=environment,
        start_new_session=True,  # a signal to the run's group must not look like dying workers
    )
    try:
        address: Future[str] = Future()
        threading.Thread(target=_listen, args=(host, address, on_failure), daemon=True).start()
        yield PrivateRay(address.result, host.pid, authentication)
    finally:
        _stop(host, str(options["folder"]))


def python_path() -> str:
    """Return the path with which workers can import whatever this process can."""
    return os.pathsep.join(sys.path)


def _new_folder() -> str:
    folder = tempfile.mkdtemp(prefix="fedflower-ray-", dir=os.environ.get("RAY_TMPDIR"))
    if len(os.fsencode(folder)) > LONGEST_FOLDER and os.name == "posix":
        shutil.rmtree(folder)
        return tempfile.mkdtemp(prefix="fedflower-ray-", dir="/tmp")
    return folder


def _listen(
    host: subprocess.Popen[bytes], address: Future[str], on_failure: Callable[[str], None]
) -> None:
    error = "its process ended. The machine may have run out of memory"
    with host.stdout or io.BytesIO() as lines:
        for line in lines:
            news = json.loads(line) if line.startswith(b'{"') else {}  # a site hook may print too
            if "address" in news:
                address.set_result(news["address"])
            elif "error" in news:
                error = news["error"]
                break
    if address.done():
        on_failure(f"Ray stopped: {error}.")
    else:
        address.set_exception(RunError(error))


def _stop(host: subprocess.Popen[bytes], folder: str) -> None:
    if host.stdin:
        # Closing alone would not do while a forked child of this process holds the pipe too.
        with contextlib.suppress(OSError), host.stdin:
            host.stdin.write(b"\n")
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            host.wait(STOP_SECONDS)
    finally:  # also after Ctrl-C, since a host that is frozen would never clear up
        host.kill()
        if os.name == "posix":  # a busy worker outlives a host that was killed
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(host.pid, signal.SIGKILL)
        host.wait()
        shutil.rmtree(folder, ignore_errors=True)

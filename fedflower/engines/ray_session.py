"""The connection to Ray: a private one on loopback, or the user's cluster."""

import contextlib
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any
from unittest import mock

import ray
from ray._private import auto_init_hook, ray_constants

from fedflower import privacy
from fedflower.errors import RunError

STOP_SECONDS = 10.0
LONGEST_FOLDER = 38  # Ray's sockets lie 65 characters deeper, and macOS allows them 103


@contextlib.contextmanager
def private_ray(cpus: int, gpus: int, verbose: bool) -> Iterator[Future[None]]:
    """Start a Ray in the background, and yield what is done once this process is connected."""
    _require_no_ray()
    options = {"folder": _new_folder(), "cpus": cpus, "gpus": gpus, "verbose": verbose}
    environment = {
        # At Ray's usual 15, any other busy process on the machine starves the clients.
        "RAY_worker_niceness": "0",
        **os.environ,
        **privacy.ray_environment(),
        "PYTHONPATH": _python_path(),
    }
    host = subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.ray_host", json.dumps(options)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if verbose else subprocess.DEVNULL,
        env=environment,
        start_new_session=True,  # a signal to the run's group must not look like dying workers
    )
    try:
        with _connection(lambda: _address_of(host), verbose) as connected:
            yield connected
    finally:
        _stop(host)
        shutil.rmtree(str(options["folder"]), ignore_errors=True)  # if the host itself was killed


@contextlib.contextmanager
def cluster_ray(address: str, verbose: bool) -> Iterator[Future[None]]:
    """Attach to a cluster in the background. Leaving ends only this job and its own actors."""
    _require_no_ray()
    runtime = {"env_vars": {"PYTHONPATH": _python_path()}}
    with _connection(lambda: address, verbose, runtime_env=runtime) as connected:
        yield connected


def _require_no_ray() -> None:
    privacy.switch_off_reporting()
    if ray.is_initialized():
        raise RunError(
            "this process is already connected to Ray. Call ray.shutdown() first, or use the "
            "in-process engine; ray-address attaches a run to a cluster."
        )


def _python_path() -> str:
    """Return the path with which workers can import whatever this process can."""
    return os.pathsep.join(sys.path)


def _new_folder() -> str:
    folder = tempfile.mkdtemp(prefix="fedflower-ray-", dir=os.environ.get("RAY_TMPDIR"))
    if len(os.fsencode(folder)) > LONGEST_FOLDER and os.name == "posix":
        shutil.rmtree(folder)
        return tempfile.mkdtemp(prefix="fedflower-ray-", dir="/tmp")
    return folder


def _address_of(host: subprocess.Popen[bytes]) -> str:
    answer = {"error": "its process ended"}
    for line in host.stdout or ():
        if line.startswith(b'{"'):  # a site hook, say, may have printed something first
            answer = json.loads(line)
            break
    if "error" in answer:
        raise RunError(answer["error"])
    return answer["address"]


def _stop(host: subprocess.Popen[bytes]) -> None:
    if host.stdin:
        # Closing alone would not do while a forked child of this process holds the pipe too.
        with contextlib.suppress(OSError), host.stdin:
            host.stdin.write(b"\n")
    try:
        host.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        host.kill()
        host.wait()
    if host.stdout:
        host.stdout.close()


@contextlib.contextmanager
def _connection(
    address: Callable[[], str], verbose: bool, **options: Any
) -> Iterator[Future[None]]:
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

    warnings.filterwarnings("ignore", "Tip: In future versions of Ray", FutureWarning)
    with (
        # A call that comes after the shutdown would otherwise start a Ray without our settings.
        mock.patch.object(auto_init_hook, "enable_auto_connect", False),
        # Ray's handler would answer SIGTERM with a stack dump.
        mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        threading.Thread(target=connect, name="ray-connect", daemon=True).start()
        try:
            yield connected
        finally:
            left.set()
            if connecting.acquire(timeout=STOP_SECONDS):
                ray.shutdown()
                connecting.release()

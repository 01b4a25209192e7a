"""A program that runs a private Ray until its input closes, and then leaves nothing of it.

The input is a pipe from the run, so it closes however the run ends, SIGKILL included. Each line
of output is JSON: Ray's ``address`` once it has started, and an ``error`` if it fails.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import threading
import time

from fedflower.engines.internals.ray_node import Head

# isort: split
import psutil  # Ray brings it along, and puts it on the path

EXIT_SECONDS, WATCH_SECONDS = 1.0, 0.5
FROZEN_SECONDS = 30.0  # while it can still be woken: later, Ray takes it for dead


def main(folder: str, cpus: int, gpus: int, verbose: bool) -> None:
    """Start Ray with its logs and sockets in ``folder``, and never return."""
    # A batch system signals every process of a job. The run has to stop first.
    signal.signal(signal.SIGTERM, lambda *_: None)
    watcher = threading.Thread(target=_end_with_input, args=(folder,))
    watcher.start()
    try:
        node = Head(folder, cpus, gpus, verbose)
        _say(address=node.address)
        _say(error=_await_failure(node))
    except Exception as error:
        _say(error=f"{type(error).__name__}: {error}")
    watcher.join()  # Linux kills Ray's processes when the thread that started them ends


def _await_failure(node: Head) -> str:
    """Return, in words, what has happened to Ray once it can no longer serve the run."""
    raylet, frozen = psutil.Process(node.raylet_pid()), 0.0
    while not (dead := node.dead_process()):
        # Without this, a large message would wait for the raylet's shared memory for ever.
        # Counted in looks and not by the clock, since a whole job may be suspended with us.
        frozen = frozen + WATCH_SECONDS if raylet.status() == psutil.STATUS_STOPPED else 0.0
        if frozen >= FROZEN_SECONDS:
            return f"its raylet process has been suspended for {FROZEN_SECONDS:g} s"
        time.sleep(WATCH_SECONDS)
    return f"its {dead} process died. The machine may have run out of memory"


def _say(**news: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps(news), flush=True)


def _end_with_input(folder: str) -> None:
    os.read(sys.stdin.fileno(), 1)
    # Nothing of a private Ray is worth a graceful end, and a hung client would not allow one.
    processes = psutil.Process().children(recursive=True)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, EXIT_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    if os.name == "posix":
        os.killpg(os.getpid(), signal.SIGKILL)  # whatever started meanwhile, and this process
    os._exit(0)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

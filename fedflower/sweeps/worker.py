"""A process that runs cells one after another, and so imports and reads what they share once."""

import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import IO

STOP_SECONDS = 30.0


class Worker:
    """The sweep's end of ``cli/sweep_worker.py``. Unless it ``is_shared``, it takes one cell."""

    def __init__(self, *, is_shared: bool) -> None:
        self.is_shared = is_shared
        self.process = subprocess.Popen(
            # -P: as under the fedflower command, the user's files shadow no module.
            [sys.executable, "-P", "-m", "fedflower.cli.sweep_worker"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
        )
        assert self.process.stdin
        self._requests, self._codes = self.process.stdin, queue.SimpleQueue[int]()
        threading.Thread(target=self._listen, args=[self.process.stdout], daemon=True).start()

    def start(self, arguments: list[str], log: Path) -> None:
        """Begin a ``fedflower`` command, whose output is added to a log."""
        with contextlib.suppress(OSError):  # it has died, which ``poll`` reports
            self._requests.write(json.dumps([str(log), arguments]).encode() + b"\n")
        if not self.is_shared:
            self.close()

    def poll(self) -> int | None:
        """Return the command's exit code, once it has ended."""
        if self.is_shared or self.process.poll() is not None:
            with contextlib.suppress(queue.Empty):
                return self._codes.get(timeout=0 if self.process.poll() is None else 1)
        return self.process.returncode

    def close(self) -> None:
        """Have the process end after its command."""
        self._requests.close()

    def _listen(self, replies: IO[bytes]) -> None:
        with replies:
            for line in replies:
                if line.strip().isdigit():  # and not what a sitecustomize has printed
                    self._codes.put(int(line))


def stop(workers: Iterable[Worker]) -> None:
    """End the processes, and any command that they are running."""
    processes = []
    for worker in workers:
        worker.close()
        processes.append(worker.process)
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)  # Ctrl-C in a terminal has reached it already
        process.terminate()
    for process in processes:
        try:
            process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()

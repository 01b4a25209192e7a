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
from typing import Any

from ray._private.node import Node  # private; ray.init cannot leave out the processes below
from ray._private.parameter import RayParams

# isort: split
import psutil  # type: ignore[import-untyped]  # Ray brings it along, and puts it on the path

EXIT_SECONDS, WATCH_SECONDS = 1.0, 0.5
VITAL = frozenset({"raylet", "gcs_server"})
TUNING: dict[str, Any] = {
    # By default a second's worth of messages piles up in shared memory before it is freed.
    "free_objects_period_milliseconds": 0,
    # Up to this size, a message is quicker inside its call than through shared memory.
    "max_direct_call_object_size": 4_000_000,
    # Only the dashboard would read these.
    "task_events_report_interval_ms": 0,
    "enable_metrics_collection": False,
}


class _LeanNode(Node):
    def start_api_server(self, **_options: object) -> None:
        """Do without the dashboard, which takes half of the start and only gathers usage."""


def main(folder: str, cpus: int, gpus: int, verbose: bool) -> None:
    """Start Ray with its logs and sockets in ``folder``, and never return."""
    # A batch system signals every process of a job. The run has to stop first.
    signal.signal(signal.SIGTERM, lambda *_: None)
    watcher = threading.Thread(target=_end_with_input, args=(folder,))
    watcher.start()
    try:
        options = RayParams(
            num_cpus=cpus,
            num_gpus=gpus,
            temp_dir=folder,
            include_dashboard=False,
            include_log_monitor=verbose,  # type: ignore[arg-type]
            no_monitor=True,  # the autoscaler
            _system_config=TUNING,
        )
        node: Any = _LeanNode(options, head=True, shutdown_at_exit=False, ray_init_cluster=True)
        _say(address=node.address)
        while not (dead := VITAL.intersection(name for name, _ in node.dead_processes())):
            time.sleep(WATCH_SECONDS)
        _say(error=f"its {min(dead)} process died")
    except Exception as error:
        _say(error=f"{type(error).__name__}: {error}")
    watcher.join()  # Linux kills Ray's processes when the thread that started them ends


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

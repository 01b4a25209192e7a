"""Starting and joining Ray, without the processes and habits that a simulation does not need."""

import atexit
import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ray
from ray._private import auto_init_hook, ray_constants
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

from fedflower.engines.internals import replaced, telemetry

PROBE = "/ray.rpc.NodeInfoGcsService/GetClusterId"  # a call that any cluster's head answers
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


class Head(Node):
    """A private Ray with its logs and sockets in ``folder``, which clients reach at ``address``."""

    def __init__(self, folder: str, cpus: int, gpus: int, verbose: bool) -> None:
        options = RayParams(
            num_cpus=cpus,
            num_gpus=gpus,
            temp_dir=str(Path(folder, "r")),  # Ray opens this one to all, but not its parent
            include_dashboard=False,
            include_log_monitor=verbose,  # type: ignore[arg-type]
            no_monitor=True,  # the autoscaler
            _system_config=TUNING,
        )
        super().__init__(options, head=True, shutdown_at_exit=False, ray_init_cluster=True)

    def start_api_server(self, **_options: object) -> None:
        """Do without the dashboard, which takes half of the start and only gathers usage."""

    def raylet_pid(self) -> int:
        """Return the id of the process that holds the workers and the shared memory."""
        return int(self.all_processes["raylet"][0].process.pid)

    def dead_process(self) -> str | None:
        """Return the name of a process that has died, if Ray cannot do without it."""
        dead = self.dead_processes()  # type: ignore[no-untyped-call]
        return min(VITAL.intersection(name for name, _ in dead), default=None)


@contextlib.contextmanager
def explicit_connection() -> Iterator[None]:
    """Keep Ray from connecting by itself, from handling signals, and from giving tips."""
    warnings.filterwarnings("ignore", "Tip: In future versions of Ray", FutureWarning)
    with (
        # A call that comes after the shutdown would otherwise start a Ray without our settings.
        replaced(auto_init_hook, "enable_auto_connect", False),
        # Ray's handler would answer SIGTERM with a stack dump.
        replaced(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        yield


@contextlib.contextmanager
def authenticated(variables: Mapping[str, str]) -> Iterator[None]:
    """Show Ray a token within the block. Ray reads its variables on import."""
    try:
        with telemetry.environment(**variables):
            _read_environment_again()
            yield
    finally:
        _read_environment_again()


def _read_environment_again() -> None:
    with telemetry.environment(RAY_RAYLET_PID=str(os.getpid())):  # see ``import_ray``
        Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def skip_shutdown_at_exit() -> None:
    """Remove Ray's exit handler, which would wait for a call that is stuck."""
    atexit.unregister(ray.shutdown)

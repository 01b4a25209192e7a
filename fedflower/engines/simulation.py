"""Flower's simulation engine, turned inside out so that the caller keeps the main thread.

``run_simulation`` wants to own the main thread and run the server beside it, where Ctrl-C
cannot reach it. Here the engine runs in the background, and its ServerApp lends out the Grid.
"""

import contextlib
import gc
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import ray
from flwr.app import Context, Message, UserConfigValue
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation  # deprecated; a test notices if it goes
from ray._private import auto_init_hook

from fedflower import privacy
from fedflower.engines.resources import gpu_share
from fedflower.errors import RunError
from fedflower.strategies import roster

START_SECONDS = 300.0
STOP_SECONDS = 30.0


class _Configured(ClientApp):
    """A ClientApp with a run-config, for which ``run_simulation`` has no argument."""

    def __init__(self, app: ClientApp, run_config: Mapping[str, UserConfigValue]) -> None:
        super().__init__()
        self._app, self._run_config = app, dict(run_config)

    def __call__(self, message: Message, context: Context) -> Message:
        own = Context(
            context.run_id, context.node_id, context.node_config, context.state, self._run_config
        )
        return self._app(message, own)


@contextlib.contextmanager
def simulation(
    app: ClientApp,
    nodes: int,
    run_config: Mapping[str, UserConfigValue],
    *,
    workers: int,
    gpus: int = 0,
    verbose: bool = False,
) -> Iterator[Grid]:
    """Yield the Grid of a simulation, and stop all its processes afterwards."""
    lent: Future[Grid] = Future()
    ended: Future[None] = Future()
    returned = threading.Event()
    server = ServerApp()

    @server.main()
    def lend(grid: Grid, _context: Context) -> None:
        lent.set_result(grid)
        returned.wait()

    def simulate() -> None:
        resources = {"num_cpus": 1, "num_gpus": gpu_share(workers, gpus)}
        try:
            backend = {"client_resources": {**resources}}
            run_simulation(server, _Configured(app, run_config), nodes, backend_config=backend)  # type: ignore[arg-type]
            ended.set_result(None)
        except BaseException as error:
            ended.set_exception(error)

    earlier = _actors()  # handles that outlived another Ray mean nothing to this one
    thread = threading.Thread(target=simulate, name="flower-simulation", daemon=True)
    # Flower writes an id for its telemetry into its home, even when that is switched off.
    with privacy.environment(FLWR_HOME=str(privacy.scratch_home())), _ray(workers, gpus, verbose):
        thread.start()
        try:
            grid = _watched(lent.result(START_SECONDS), ended)
            connected = roster.wait_for_nodes(grid, lambda ids: len(ids) == nodes, START_SECONDS)
            if len(connected) < nodes:
                raise RunError(f"Flower's engine started {len(connected)} of {nodes} nodes.")
            yield grid
        finally:
            # Flower's engine would wait for a busy client, however long it takes.
            for key, actor in _actors().items():
                if key not in earlier and ray.is_initialized():
                    ray.kill(actor)
            returned.set()
            thread.join(STOP_SECONDS)


def _actors() -> dict[int, Any]:
    """Return the handles of Ray's actors in this process, which Flower does not hand out."""
    return {id(each): each for each in gc.get_objects() if type(each) is ray.actor.ActorHandle}


def _watched(grid: Grid, ended: Future[None]) -> Grid:
    """Make the Grid fail when the engine has; by itself it would wait out the deadline."""
    pull = grid.pull_messages

    def pull_messages(message_ids: Iterable[str]) -> Iterable[Message]:
        if ended.done():
            cause = ended.exception()
            while cause and cause.__cause__:
                cause = cause.__cause__
            raise RunError(f"Flower's engine stopped ({cause}). --verbose shows its log.")
        return pull(message_ids)

    grid.pull_messages = pull_messages  # type: ignore[method-assign]
    return grid


@contextlib.contextmanager
def _ray(workers: int, gpus: int, verbose: bool) -> Iterator[None]:
    """Run a private Ray on loopback. Flower uses a Ray that it finds running."""
    if ray.is_initialized():
        raise RunError(
            "Ray is already running in this process, and Flower's engine would shut it down. "
            "Call ray.shutdown() first, or use the in-process engine."
        )
    privacy.switch_off_reporting()
    # A call that comes after the shutdown would otherwise start a Ray without our settings.
    auto_connect, auto_init_hook.enable_auto_connect = auto_init_hook.enable_auto_connect, False
    on_sigterm = signal.getsignal(signal.SIGTERM)
    env = {
        "PYTHONPATH": os.pathsep.join(sys.path),  # workers must import what this process can
        # At Ray's usual 15, any other busy process on the machine starves the clients.
        "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112
    }
    try:
        with (
            privacy.home_for_ray(),
            privacy.environment(**env),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("default" if verbose else "ignore")
            ray.init(
                address="local",  # not a cluster that an earlier `ray start` left on record
                num_cpus=workers,
                num_gpus=gpus,
                include_dashboard=False,
                log_to_driver=verbose,
                logging_level=logging.INFO if verbose else logging.CRITICAL,
            )
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put in its own
        yield
    finally:
        ray.shutdown()
        auto_init_hook.enable_auto_connect = auto_connect

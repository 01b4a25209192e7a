"""Running Flower's simulation in a background thread, so that Ctrl-C reaches the main one.

``run_simulation`` wants to own the main thread and run the server beside it, where Ctrl-C
cannot reach it. Here the engine runs in the background, and its ServerApp lends out the Grid.
"""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from typing import Any

from flwr.app import Context, UserConfigValue
from flwr.clientapp import ClientApp

from fedflower.engines.internals import telemetry
from fedflower.engines.ray.dispatch import GLANCE_SECONDS, START_SECONDS, Dispatcher
from fedflower.engines.ray.grid import SimulationGrid
from fedflower.engines.ray.process import STOP_SECONDS, private_ray
from fedflower.engines.ray.resources import Request, gpu_share

log = logging.getLogger("fedflower")


@contextlib.contextmanager
def simulation(
    app: ClientApp,
    nodes: int,
    run_config: Mapping[str, UserConfigValue],
    *,
    workers: int,
    gpus: int = 0,
    on: Request | None = None,
    deadline: float = 3600.0,
    prepare: Callable[[Context], object] | None = None,
    warn: Callable[[str], None] = log.warning,
    verbose: bool = False,
) -> Iterator[SimulationGrid]:
    """Yield the Grid of a simulation, and stop all its processes afterwards.

    The Grid comes early, with all its nodes. Ray and the workers start behind it, and
    messages wait for them.

    Parameters
    ----------
    workers, gpus
        How many clients run at once, and how many of this machine's GPUs they share.
    on
        A Ray cluster to use in place of this machine.
    deadline
        Seconds after which a worker is taken from a client.
    prepare
        Is called in each worker before its first message, to load what clients will need.
    warn
        Is told of each worker that is replaced, from another thread.
    """
    with contextlib.ExitStack() as stack:
        # Flower writes an id for its telemetry into its home, even when that is switched off.
        stack.enter_context(telemetry.environment(FLWR_HOME=str(telemetry.scratch_home())))
        dispatcher = Dispatcher()
        if not on:
            host = stack.enter_context(contextlib.ExitStack())
            private = host.enter_context(private_ray(workers, gpus, verbose, dispatcher.close))
        # These take two seconds to import, which is the time that Ray needs to start.
        telemetry.import_ray()
        from fedflower.engines.internals.ray_node import authenticated
        from fedflower.engines.ray import cluster, session
        from fedflower.engines.ray.hosted import HostedApp
        from fedflower.engines.ray.runtime import Runtime
        from fedflower.engines.ray.workers import Plan

        await_ray: Callable[[], None]
        if on:
            workers, resources = stack.enter_context(cluster.attach(on, workers, warn, verbose))
            await_ray = dispatcher.check
        else:
            stack.enter_context(authenticated(private.authentication))
            connected = stack.enter_context(
                session.connection(private.address, verbose, host.close)
            )
            resources = {"num_cpus": 1, "num_gpus": gpu_share(workers, gpus)}
            await_ray = functools.partial(_await, connected, "Ray", dispatcher)
        plan = Plan(HostedApp(app, dict(run_config), prepare), resources, deadline, warn)
        runtime = Runtime(plan, workers, dispatcher, await_ray)
        thread = threading.Thread(
            target=runtime.simulate, args=(nodes,), name="flower-simulation", daemon=True
        )
        try:
            thread.start()
            _await(runtime.ready, "Flower's engine", dispatcher)
            dispatcher.check()
            yield SimulationGrid(runtime.ready.result(), dispatcher, runtime.engine.delete)
        finally:
            dispatcher.close()
            if not on:
                private.wake()
            thread.join(STOP_SECONDS)


def _await(start: futures.Future[Any], what: str, dispatcher: Dispatcher) -> None:
    """Return when something has started or the engine stops, as it does if the start fails."""
    end = time.monotonic() + START_SECONDS
    while not dispatcher.closed.is_set():
        if futures.wait([start], GLANCE_SECONDS).done:
            if error := start.exception():
                dispatcher.close(f"{what} could not start ({error}). --verbose shows its log.")
            return
        if time.monotonic() > end:
            dispatcher.close(f"{what} did not start within {START_SECONDS:g} s.")

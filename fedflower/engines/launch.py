"""Starting the engine that the settings name, with fedflower's ClientApp on every node."""

import contextlib
import logging
from collections.abc import Callable, Iterator

import torch
from flwr.serverapp import Grid

from fedflower import client_app
from fedflower.config.settings import Settings
from fedflower.engines.in_process import InProcessGrid
from fedflower.engines.ray.resources import Request, cluster_address, workers_for
from fedflower.engines.ray.simulation import simulation
from fedflower.errors import wrong

log = logging.getLogger("fedflower")


def launch(
    settings: Settings,
    device: torch.device,
    *,
    verbose: bool,
    warn: Callable[[str], None] = log.warning,
) -> contextlib.AbstractContextManager[Grid]:
    """Check the engine's settings, and return what yields a Grid with all the clients' nodes.

    Entering it is quick: workers start, import torch and load the data in the background.
    """
    address = cluster_address(settings)
    if address and settings.engine == "in-process":
        advice = "the in-process engine uses no Ray; use engine = 'simulation', or 'local' here."
        raise wrong("ray-address", address, advice)
    if address:
        from fedflower.engines.ray.cluster import require_cluster  # late, since it imports Ray

        require_cluster(address)
    return _engine(settings, device, verbose, warn)


@contextlib.contextmanager
def _engine(
    settings: Settings, device: torch.device, verbose: bool, warn: Callable[[str], None]
) -> Iterator[Grid]:
    run_config = settings.as_config()
    with contextlib.nullcontext() if verbose else _flower_silenced():
        if settings.engine == "in-process":
            yield InProcessGrid(client_app.app, settings.clients, run_config)
            return
        address = cluster_address(settings)
        with simulation(
            client_app.app,
            settings.clients,
            run_config,
            workers=workers_for(settings),
            gpus=torch.cuda.device_count() if device.type == "cuda" else 0,
            on=Request(address, settings.threads, settings.device) if address else None,
            deadline=settings.deadline,
            prepare=client_app.prepare,
            warn=warn,
            verbose=verbose,
        ) as grid:
            yield grid


@contextlib.contextmanager
def _flower_silenced() -> Iterator[None]:
    """Hide Flower's log. A client's error is not lost: it comes back as the reason for a drop."""
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)

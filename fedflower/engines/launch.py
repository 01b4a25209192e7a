"""Starting the engine that the settings name, with fedflower's ClientApp on every node."""

import contextlib
import logging
from collections.abc import Iterator

import torch
from flwr.serverapp import Grid

from fedflower.client_app import app
from fedflower.engines.in_process import InProcessGrid
from fedflower.engines.resources import workers_for
from fedflower.settings import Settings


@contextlib.contextmanager
def launch(settings: Settings, device: torch.device, *, verbose: bool) -> Iterator[Grid]:
    """Yield a Grid on which all the clients' nodes are connected."""
    run_config = settings.as_config()
    with contextlib.nullcontext() if verbose else _flower_silenced():
        if settings.engine == "in-process":
            yield InProcessGrid(app, settings.clients, run_config)
            return
        from fedflower.engines.simulation import simulation  # the only user of Ray

        gpus = torch.cuda.device_count() if device.type == "cuda" else 0
        workers = workers_for(settings)
        with simulation(
            app, settings.clients, run_config, workers=workers, gpus=gpus, verbose=verbose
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

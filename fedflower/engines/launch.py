"""Starting the engine that the settings name, with one ClientApp on every node."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping

import torch
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from fedflower.config.settings import Settings
from fedflower.core.stages import Stages
from fedflower.engines.in_process import StagedGrid
from fedflower.engines.internals.telemetry import import_ray
from fedflower.engines.ray.resources import Request
from fedflower.engines.ray.simulation import simulation
from fedflower.errors import setting_error


def launch(
    settings: Settings,
    app: ClientApp,
    device: torch.device,
    *,
    prepare: Callable[[Context], object],
    in_stages: Callable[[Message, Context], Stages[Message]],
    warn: Callable[[str], None],
    verbose: bool = False,
    more_config: Mapping[str, str] | None = None,
) -> contextlib.AbstractContextManager[Grid]:
    """Check the engine's settings, and return what yields a Grid with all the clients' nodes.

    Entering it is quick: workers start, and call ``prepare``, in the background. The
    in-process engine calls ``in_stages`` in place of the app.
    """
    address, run_config = settings.cluster_address, {**settings.as_config(), **(more_config or {})}
    if address and settings.engine == "in-process":
        advice = "the in-process engine uses no Ray; use engine = 'simulation', or 'local' here."
        raise setting_error("ray-address", address, advice)
    if settings.engine == "in-process" and (settings.workers or 1) > 1:
        # Threads would share torch's one random generator, so the model would depend on timing.
        warn(
            f"workers = {settings.workers} has no effect, as the in-process engine has no "
            "workers. engine = 'simulation' gives the same model on several cores"
        )
    if address:
        import_ray()
        from fedflower.engines.ray.cluster import require_cluster  # late, since it imports Ray

        require_cluster(address)

    @contextlib.contextmanager
    def engine() -> Iterator[Grid]:
        with contextlib.nullcontext() if verbose else _flower_silenced():
            if settings.engine == "in-process":
                yield StagedGrid(app, in_stages, settings.clients, run_config)
                return
            with simulation(
                app,
                settings.clients,
                run_config,
                workers=settings.num_workers,
                gpus=torch.cuda.device_count() if device.type == "cuda" else 0,
                on=Request(address, settings.threads, settings.device) if address else None,
                deadline=settings.deadline,
                prepare=prepare,
                warn=warn,
                verbose=verbose,
            ) as grid:
                yield grid

    return engine()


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

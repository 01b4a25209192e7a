"""Starting and resuming a run from Python. The commands are thin layers over these."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from fedflower.config.resolution import resolve, resumed_settings
from fedflower.config.settings import Settings
from fedflower.core.files import absolute
from fedflower.engines import telemetry
from fedflower.errors import InputError
from fedflower.runs.deployment import Deployment
from fedflower.runs.result import Run

if TYPE_CHECKING:
    from fedflower.server.loop import Engine, Runner


def run(
    *,
    config: str | Path | None = None,
    verbose: bool = False,
    quiet: bool = False,
    **settings: object,
) -> Run:
    """Train a model, and return the finished run.

    Parameters
    ----------
    config
        A TOML file of settings.
    verbose
        Show Flower's and Ray's own messages.
    quiet
        Print warnings only.
    **settings
        Any setting in snake case, and ``preset``. Later wins: defaults, the preset, the
        file, these.

    Raises
    ------
    InputError
        A setting or a file is wrong. Nothing has been written.
    RunError
        Training could not go on. The run folder keeps its last good checkpoint.
    """
    runner, engine = _prepare(resolve(settings, config), verbose, quiet)
    return runner.start(engine)


def resume(
    path: str | Path, /, *, verbose: bool = False, quiet: bool = False, **changes: object
) -> Run:
    """Continue the run in a folder from its latest checkpoint, and return it finished.

    ``changes`` may set ``rounds``, ``engine``, ``workers``, ``ray_address``, ``threads``,
    ``device``, ``precision``, ``deadline``, and ``data_dir`` or ``dataset`` if the data has moved.
    A deployed run listens for its nodes again.
    The other arguments and the errors are those of ``run``.
    """
    folder = absolute(path)
    settings = resumed_settings(folder, changes)
    if deployment := Deployment.load(folder):
        if deployment.listen is None:
            raise InputError(f"{folder} ran on a SuperLink. To go on, repeat its flwr run command.")
        given = changes | {"out": folder}
        return deploy(given, None, deployment.listen, deployment.certs, quiet=quiet)
    runner, engine = _prepare(settings, verbose, quiet)
    return runner.resume(engine, folder)


def deploy(
    given: Mapping[str, object],
    config: str | Path | None,
    listen: str,
    certs: str | None,
    *,
    quiet: bool,
) -> Run:
    """Be the cloud of a deployment over gRPC. This serves the commands, and is not public."""
    resolve(given, config)  # so that a wrong key is refused at once
    telemetry.switch_off_reporting()
    from fedflower.callbacks.console import Display
    from fedflower.deployment.cloud import Cloud
    from fedflower.deployment.grpc_cloud import serve_cloud

    display = Display(engine="deployed", quiet=quiet)
    return serve_cloud(Cloud(given, config, display), listen, certs, display.say)


def _prepare(settings: Settings, verbose: bool, quiet: bool) -> tuple["Runner", "Engine"]:
    telemetry.switch_off_reporting()
    # Imported late, so that a wrong key is refused at once: Flower and torch take seconds.
    from fedflower.callbacks.console import Display
    from fedflower.engines.launch import launch
    from fedflower.server.loop import Runner

    display = Display(engine=settings.engine, quiet=quiet)
    runner = Runner(settings, display)
    return runner, launch(
        runner.settings, runner.experiment.device, verbose=verbose, warn=display.warn
    )

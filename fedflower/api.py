"""Starting and resuming a run from Python. The commands are thin layers over these."""

from collections.abc import Collection, Mapping
from pathlib import Path

from fedflower.config.resolution import normalise, refuse_recorded, resolve
from fedflower.config.settings import Settings
from fedflower.core.files import absolute
from fedflower.core.memo import remembering
from fedflower.engines.fallback import with_available_engine
from fedflower.engines.internals import telemetry
from fedflower.errors import InputError
from fedflower.experiment.decoding_ahead import decoding_ahead
from fedflower.runs.deployment import Deployment
from fedflower.runs.result import Run
from fedflower.runs.settings import resumed_settings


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
    refuse_recorded(settings)
    return _simulate(resolve(settings, config), None, verbose, quiet)


def resume(
    path: str | Path, /, *, verbose: bool = False, quiet: bool = False, **changes: object
) -> Run:
    """Continue the run in a folder from its latest checkpoint, and return it finished.

    ``changes`` may set ``rounds``, ``engine``, ``workers``, ``ray_address``, ``threads``,
    ``device``, ``precision``, ``deadline``, ``baseline``, ``report``, ``whole_model``,
    ``callbacks``, and ``data_dir`` or ``dataset`` if the data has moved. A deployed run listens
    for its nodes again. The other arguments and errors are those of ``run``.
    """
    folder = absolute(path)
    settings = resumed_settings(folder, changes)
    if deployment := Deployment.load(folder):
        if deployment.listen is None:
            raise InputError(f"{folder} ran on a SuperLink. To go on, repeat its flwr run command.")
        return _serve(settings, folder, deployment.listen, deployment.certs, quiet)
    return _simulate(settings, folder, verbose, quiet, normalise(changes))


def deploy(
    given: Mapping[str, object],
    config: str | Path | None,
    listen: str,
    certs: str | None,
    *,
    quiet: bool,
) -> Run:
    """Be the cloud of a deployment over gRPC. This serves the commands, and is not public."""
    settings = resolve(given, config)  # first, so that a wrong key is refused at once
    telemetry.switch_off_reporting()
    from fedflower.deployment.cloud import cloud_settings

    return _serve(*cloud_settings(settings), listen, certs, quiet)


def _serve(
    settings: Settings, resumed: Path | None, listen: str, certs: str | None, quiet: bool
) -> Run:
    telemetry.switch_off_reporting()
    from fedflower import launch
    from fedflower.callbacks.terminal import Terminal

    terminal = Terminal(quiet=quiet, is_log=True)

    def say(text: str) -> None:
        warning = text.removeprefix("Warning: ")
        (terminal.say if warning == text else terminal.warn)(warning)

    return launch.cloud(settings, resumed, terminal).serve(listen, certs, say)


@remembering()  # the server, the clients and the baseline read the same files
def _simulate(
    settings: Settings,
    folder: Path | None,
    verbose: bool,
    quiet: bool,
    stated: Collection[str] | None = None,
) -> Run:
    telemetry.switch_off_reporting()
    with decoding_ahead(settings):
        # Imported late, so that a wrong key is refused at once: Flower and torch take seconds.
        from fedflower.callbacks.terminal import Terminal
        from fedflower.launch import Launcher

        terminal = Terminal(quiet=quiet)
        settings = with_available_engine(settings, terminal.warn, stated)
        launcher = Launcher(settings, terminal, settings.engine, folder)
    return launcher.run(launcher.engine(verbose=verbose))

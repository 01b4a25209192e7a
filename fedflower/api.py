"""Starting and resuming a run from Python. The commands are thin layers over these."""

from pathlib import Path
from typing import TYPE_CHECKING

from fedflower import privacy
from fedflower.errors import wrong
from fedflower.runs.files import absolute
from fedflower.runs.result import PARTITION, Run, saved_settings
from fedflower.settings import RESUMABLE, Settings
from fedflower.sources import normalise, resolve

if TYPE_CHECKING:
    from fedflower.runner import Engine, Runner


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
    ``device``, ``deadline``, and ``data_dir`` or ``dataset`` if the data has moved.
    The other arguments and the errors are those of ``run``.
    """
    folder = absolute(path)
    for key, value in normalise(changes).items():
        if key not in RESUMABLE:
            raise wrong(key, value, f"a resume can change only {', '.join(RESUMABLE)}.")
    settings = resolve(changes, saved_settings(folder))
    if settings.saved_partition and (folder / PARTITION).exists():
        # The run has its own copy of a saved partition, so the original may have gone.
        settings = settings.model_copy(update={"partition": str(folder / PARTITION)})
    runner, engine = _prepare(settings, verbose, quiet)
    return runner.resume(engine, folder)


def _prepare(settings: Settings, verbose: bool, quiet: bool) -> tuple["Runner", "Engine"]:
    privacy.switch_off_reporting()
    # Imported late, so that a wrong key is refused at once: Flower and torch take seconds.
    from fedflower.display import Display
    from fedflower.engines.launch import launch
    from fedflower.runner import Runner

    display = Display(engine=settings.engine, quiet=quiet)
    runner = Runner(settings, display)
    return runner, launch(
        runner.settings, runner.experiment.device, verbose=verbose, warn=display.warn
    )

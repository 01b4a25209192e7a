"""Telling whether a cell's earlier run learnt from the same files and data as a new one would."""

import contextlib
import hashlib
import modulefinder
from collections.abc import Iterator
from pathlib import Path

from fedflower.config.paths import split_weights
from fedflower.config.settings import DataSettings, Layer, Settings
from fedflower.core.import_paths import is_plugin
from fedflower.core.specs import name_of, steps_of
from fedflower.errors import InputError
from fedflower.runs.contents import CHECKPOINTS, MODEL, PARTITION
from fedflower.runs.folder import RunFolder
from fedflower.runs.result import Run
from fedflower.runs.settings import resumed_settings


def digests(settings: Settings, values: Layer) -> dict[str, object]:
    """Return a digest of each file that the settings name, apart from the data's."""
    steps = (step for value in values.values() for step in steps_of(str(value)))
    plugins = {Path(name_of(step).rpartition(":")[0]) for step in steps if is_plugin(step)}
    files = [file for plugin in plugins if plugin.is_file() for file in _with_imports(plugin)]
    for named, inside in (
        (settings.init, MODEL),
        (settings.saved_partition, PARTITION),
        (split_weights(settings.model)[1], MODEL),
    ):
        if named:
            files.append(Path(named, inside) if Path(named).is_dir() else Path(named))
    if settings.init and not Path(settings.init, MODEL).exists():  # its model is in these
        files += Path(settings.init, CHECKPOINTS).glob("round-*")
    found: dict[str, object] = (
        {"data-reader": settings.data_reader} if settings.has_user_data else {}
    )
    for file in files:
        with contextlib.suppress(OSError), file.open("rb") as opened:  # the run says why not
            found[str(file)] = hashlib.file_digest(opened, "sha256").hexdigest()
    return found


def _with_imports(plugin: Path) -> Iterator[Path]:
    """Yield a plug-in's file, and those beside it or in its package that it imports."""
    yield plugin
    top = plugin.parent
    while (top / "__init__.py").is_file() and top.parent != top:
        top = top.parent
    finder = modulefinder.ModuleFinder([str(top)])
    with contextlib.suppress(ImportError, SyntaxError, ValueError, OSError):  # the run says why
        finder.import_hook(".".join(plugin.with_suffix("").relative_to(top).parts))
    files = (vars(module)["__file__"] for module in finder.modules.values())
    yield from (Path(file) for file in files if file)


def has_same_data(folder: Path, settings: DataSettings) -> bool:
    """Tell whether a run's images, labels, classes and partition are still what they were."""
    summary = {}
    with contextlib.suppress(InputError):
        summary = Run.load(folder).summary
    if "data" not in summary:
        return True  # it has not finished, and a resume compares the data itself
    from fedflower.experiment.components import Experiment  # torch takes seconds

    changes = {"data-dir": settings.data_dir, "damaged": settings.damaged, "device": "cpu"}
    try:
        experiment = Experiment(resumed_settings(folder, changes))
    except InputError:  # such as a client folder more than the run had
        return False
    data = experiment.dataset
    now = data.fingerprint, list(data.classes), list(data.client_names)
    then = summary["data"], summary["classes"], summary["client_folders"]
    return now == then and RunFolder(folder).has_partition(experiment.partition.to_npz(data))

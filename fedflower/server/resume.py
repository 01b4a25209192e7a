"""Checking that a resume continues the run that a checkpoint belongs to."""

from collections.abc import Callable

from fedflower.config.settings import Tag, tagged
from fedflower.core.files import Record
from fedflower.errors import InputError, first_few, setting_error
from fedflower.experiment.components import Experiment
from fedflower.runs.checkpoints import Checkpoint
from fedflower.runs.contents import METRICS
from fedflower.runs.folder import RunFolder
from fedflower.server.records import missing_rounds


def require_same_run(
    experiment: Experiment, folder: RunFolder, checkpoint: Checkpoint, warn: Callable[[str], None]
) -> None:
    """Refuse to go on with other data, other settings or another partition."""
    settings = experiment.settings
    if checkpoint.data != experiment.dataset.fingerprint:
        raise InputError(
            f"dataset = {settings.dataset!r} is not the data that {folder.path} was "
            "trained on. Restore it, or start a new run."
        )
    now = settings.as_config()
    for key, value in checkpoint.settings.items():
        # A saved partition and init have copies in the folder. The first is compared next.
        if key not in (*tagged(Tag.RESUMABLE), "partition", "init") and now.get(key) != value:
            advice = f"the run was trained with {value!r}; undo the change to its config.toml."
            raise setting_error(key, now.get(key), advice)
    if not folder.has_partition(experiment.partition.to_npz(experiment.dataset)):
        raise InputError(
            f"{folder.path}: config.toml no longer gives the partition in partition.npz. "
            "Undo the change to it, or start a new run."
        )
    if checkpoint.round > settings.rounds:
        raise InputError(
            f"rounds = {settings.rounds}: the run is already at round "
            f"{checkpoint.round}; use that or more."
        )
    if checkpoint.settings["rounds"] != now["rounds"] and "cosine" in settings.lr_schedule:
        warn(
            "the new rounds stretch the cosine schedule from here on, so config.toml alone "
            "no longer repeats this run"
        )


def warn_of_gaps(
    folder: RunFolder, lines: list[Record], last: int, warn: Callable[[str], None]
) -> None:
    """Say which rounds have lost their line of metrics. The model does not depend on them."""
    if missing := missing_rounds(lines, last):
        rounds = first_few(missing, 10)
        warn(
            f"{folder.path / METRICS} is truncated or damaged: it lacks round(s) {rounds}. The "
            "checkpoint is whole, but the report and the totals will miss those rounds"
        )

"""Bringing what an earlier release stored up to today's format, as it is read.

``config.toml``, ``summary.json`` and each checkpoint state their own format, and 1 where they state
none. Reading changes no file; a resume writes today's format from then on.
"""

import contextlib
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedflower.core.class_metrics import class_metrics
from fedflower.core.files import Record
from fedflower.core.import_paths import is_plugin
from fedflower.errors import InputError
from fedflower.runs.deployment import DEPLOYMENT

FORMAT = 2

# What held for a format 1 run whose files do not say, since its release lacked the choice.
UNSTATED_SETTINGS: Record = {"data-reader": 1, "resize": "stretch", "baseline": "no"}
# Today's limits, on settings for which people wrote a huge number to mean "never".
MOST = {"deadline": 1e9, "keep-checkpoints": 10**6, "workers": 1024}
MOST |= {"early-stop": 10**12, "diagnose-every": 10**12}
UNSTATED_RESULTS: Record = {
    **dict.fromkeys(("best_round", "baseline_accuracy", "test", "tolerated", "init")),
    **dict.fromkeys(("epsilon", "delta", "model_sha256", "examples", "calibration_error")),
    **{key: [] for key in ("missing_rounds", "attackers", "damaged")},
    "stopped_early": False,
    "suspects": None,
}


def format_of(record: Mapping[str, Any], path: Path) -> int:
    """Return the format that a file states, or refuse one from a later release."""
    stated = str(record.get("format", 1))
    if stated not in map(str, range(1, FORMAT + 1)):
        raise InputError(
            f"{path} has format {stated}, and this fedflower reads up to {FORMAT}. Upgrade it."
        )
    return int(stated)


def settings(stored: Record, written: int, folder: Path) -> Record:
    """Return the settings of a ``config.toml`` or a checkpoint, as they would be written today."""
    if written == FORMAT:
        return stored
    unstated = dict(UNSTATED_SETTINGS)
    if is_plugin(str(stored.get("model"))):
        unstated["send-frozen"] = "yes"  # it has sent whole models, which its momentum spans
    if stored.get("privacy", "none") != "none" and not (folder / DEPLOYMENT).exists():
        stored = stored | {"privacy": f"{stored['privacy']},repeatable=yes"}  # its noise was seeded
    numbers = (key for key in MOST if isinstance(stored.get(key), int | float))
    return unstated | stored | {key: min(stored[key], MOST[key]) for key in numbers}


def summary(stored: Record, written: int) -> Record:
    """Return a ``summary.json`` with every key that today's has a plain value for."""
    if written == FORMAT or "input" not in stored:
        return stored
    derived = class_metrics(stored["confusion"]) if stored.get("confusion") else {}
    derived["baseline_method"] = None if stored.get("baseline_accuracy") is None else "labels-only"
    return UNSTATED_RESULTS | derived | stored | {"input": {"range": None} | stored["input"]}


def settings_of_partition(path: Path) -> Record:
    """Return the reader of a partition of a user's files that was saved outside a run folder."""
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as saved:
        if saved.comment.startswith(b"labels "):  # today's begins with "data"
            return {"data-reader": 2}
    return {}

"""Bringing what an earlier release stored up to today's format, as it is read.

``config.toml``, ``summary.json`` and each checkpoint state their own format, and 1 where they state
none. Reading changes no file; a resume writes today's format from then on.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedflower.core.files import Record
from fedflower.core.import_paths import is_plugin
from fedflower.errors import InputError

FORMAT = 2

# What held for a format 1 run whose files do not say, since its release lacked the choice.
UNSTATED_SETTINGS: Record = {"data-reader": 1, "resize": "stretch", "baseline": "no"}
UNSTATED_RESULTS: Record = {
    **dict.fromkeys(("best_round", "baseline_accuracy", "test", "tolerated", "init")),
    **dict.fromkeys(("epsilon", "delta", "model_sha256")),
    **{key: [] for key in ("missing_rounds", "attackers", "damaged")},
    "stopped_early": False,
}


def format_of(record: Mapping[str, Any], path: Path) -> int:
    """Return the format that a file states, or refuse one from a later release."""
    stated = str(record.get("format", 1))
    if stated not in map(str, range(1, FORMAT + 1)):
        raise InputError(
            f"{path} has format {stated}, and this fedflower reads up to {FORMAT}. Upgrade it."
        )
    return int(stated)


def settings(stored: Record, written: int) -> Record:
    """Return the settings of a ``config.toml`` or a checkpoint, as they would be written today."""
    if written == FORMAT:
        return stored
    unstated = dict(UNSTATED_SETTINGS)
    if is_plugin(str(stored.get("model"))):
        unstated["send-frozen"] = "yes"  # it has sent whole models, which its momentum spans
    return unstated | stored


def summary(stored: Record, written: int) -> Record:
    """Return a ``summary.json`` with every key that today's has a plain value for."""
    if written == FORMAT or "input" not in stored:
        return stored
    return UNSTATED_RESULTS | stored | {"input": {"range": None} | stored["input"]}

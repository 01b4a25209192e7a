"""The names of a run folder's files, and reading its summary and metrics."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from fedflower.core.files import Record, absolute, read_lines
from fedflower.errors import InputError
from fedflower.runs import migrate

CONFIG, METRICS, SUMMARY = "config.toml", "metrics.jsonl", "summary.json"
MODEL, PARTITION, CHECKPOINTS = "model.safetensors", "partition.npz", "checkpoints"
REPORT, BASELINE, INIT = "report.html", "labels-only", "init.safetensors"
STATUS = "status.json"


class Prediction(NamedTuple):
    """An image's likeliest class, that class's probability, and each class's by name."""

    path: Path
    label: str
    confidence: float
    probabilities: dict[str, float]


@dataclass(frozen=True)
class Contents:
    """What a run folder said when it was read. ``Run`` describes the fields, and adds the model."""

    path: Path
    accuracy: float | None
    summary: Record = field(repr=False)
    metrics: list[Record] = field(repr=False)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read the run in a folder, finished or not."""
        folder = absolute(path)
        require_run(folder)
        metrics = read_lines(folder / METRICS)
        summary = _summary(folder)
        has_ended = summary.get("status", "running") != "running" or not metrics
        return cls(
            folder, (summary if has_ended else metrics[-1]).get("accuracy"), summary, metrics
        )


def require_run(folder: Path) -> None:
    """Refuse a folder that holds no run, or one of a later format."""
    if (folder / STATUS).is_file() and not (folder / CONFIG).is_file():
        raise InputError(
            f"{folder} holds only a status: its run never began, or is a Flower app's, which "
            "keeps its own results. Repeat its command to start it again."
        )
    if not (folder / CONFIG).is_file():
        raise InputError(f"{folder} is not a run folder: it has no {CONFIG}.")
    _summary(folder)


def _summary(folder: Path) -> Record:
    """Return the summary, or nothing where it is absent or damaged: a resume writes it anew."""
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    if not isinstance(summary, dict):
        return {}
    return migrate.summary(summary, migrate.format_of(summary, folder))

"""The names of a run folder's files, and reading its summary and metrics."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import safetensors

from fedflower.core.files import Record, absolute, read_lines
from fedflower.errors import InputError
from fedflower.runs import migrate

CONFIG, METRICS, SUMMARY = "config.toml", "metrics.jsonl", "summary.json"
MODEL, PARTITION, CHECKPOINTS = "model.safetensors", "partition.npz", "checkpoints"
REPORT, BASELINE, INIT = "report.html", "labels-only", "init.safetensors"
STATUS, FROZEN = "status.json", "frozen.safetensors"
SITE_KEY = "fedflower-site"  # in the metadata of a site's model


class _PredictionFields(NamedTuple):
    path: Path
    label: str
    confidence: float
    probabilities: dict[str, float]


class Prediction(_PredictionFields):
    """An image's likeliest class, that class's probability, and each class's by name.

    Above a ``novelty`` of 1, it fits no class. That is no part of the tuple, which unpacks as four.
    """

    novelty: float | None = None

    @classmethod
    def of(
        cls, path: Path, classes: Sequence[str], row: Sequence[float], novelty: float | None
    ) -> Self:
        """Return the prediction with these probabilities."""
        each = dict(zip(classes, row, strict=True))
        prediction = cls(path, max(each, key=each.__getitem__), max(row), each)
        prediction.novelty = novelty
        return prediction

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, novelty={self.novelty!r})"


@dataclass(frozen=True)
class Contents:
    """What a run folder said when it was read. ``Run`` describes the fields, and adds the model."""

    path: Path
    accuracy: float | None
    summary: Record = field(repr=False)
    metrics: list[Record] = field(repr=False)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read the run in a folder, finished or not; or the model in a site's folder."""
        folder = absolute(path)
        if summary := site_summary(folder):
            return cls(folder, None, summary, [])
        require_run(folder)
        metrics = read_lines(folder / METRICS)
        summary = _summary(folder)
        has_ended = summary.get("status", "running") != "running" or not metrics
        return cls(
            folder, (summary if has_ended else metrics[-1]).get("accuracy"), summary, metrics
        )


def require_run(folder: Path) -> None:
    """Refuse a folder that holds no run, or one of a later format."""
    if site_summary(folder):
        raise InputError(
            f"{folder} is a site's folder, whose model serves predict and export. The run folder "
            "is at the cloud."
        )
    if (folder / "to-label.csv").is_file() and not (folder / CONFIG).is_file():
        raise InputError(
            f"{folder} holds images to label, and no model yet. Label them in to-label.html, and "
            "give the saved table to a new run as --labels."
        )
    if (folder / STATUS).is_file() and not (folder / CONFIG).is_file():
        raise InputError(
            f"{folder} holds only a status: its run never began, only proposed images to label, or "
            "is a Flower app's, which keeps its own results. Repeat its command to start it again."
        )
    if not (folder / CONFIG).is_file():
        raise InputError(f"{folder} is not a run folder: it has no {CONFIG}.")
    _summary(folder)


def site_summary(folder: Path) -> Record:
    """Return what the model in a site's folder says of itself. Any other folder gives nothing."""
    if (folder / CONFIG).exists():
        return {}
    try:
        with safetensors.safe_open(folder / MODEL, "numpy") as file:
            summary: Record = json.loads((file.metadata() or {})[SITE_KEY])
    except (OSError, KeyError, ValueError, safetensors.SafetensorError):
        return {}
    migrate.format_of(summary, folder)
    return summary


def _summary(folder: Path) -> Record:
    """Return the summary, or nothing where it is absent or damaged: a resume writes it anew."""
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    if not isinstance(summary, dict):
        return {}
    return migrate.summary(summary, migrate.format_of(summary, folder))

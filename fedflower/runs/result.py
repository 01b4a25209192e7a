"""Reading a run folder."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fedflower.core.files import Record, absolute, read_lines
from fedflower.errors import InputError, listed
from fedflower.runs import migrate

if TYPE_CHECKING:
    import torch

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
class Run:
    """A run folder as it was when read.

    Attributes
    ----------
    path
        The folder.
    accuracy
        The last round's accuracy, from 0 to 1, or ``None`` before the first round has ended.
        With ``early-stop``, that of the round whose model is kept.
    summary
        The content of ``summary.json``.
    metrics
        The lines of ``metrics.jsonl``, one for each cloud round.
    """

    path: Path
    accuracy: float | None
    summary: Record = field(repr=False)
    metrics: list[Record] = field(repr=False)

    @classmethod
    def load(cls, path: str | Path) -> "Run":
        """Read the run in a folder, finished or not."""
        folder = absolute(path)
        require_run(folder)
        metrics = read_lines(folder / METRICS)
        summary = _summary(folder)
        has_ended = summary.get("status", "running") != "running" or not metrics
        return cls(
            folder, (summary if has_ended else metrics[-1]).get("accuracy"), summary, metrics
        )

    def model(self) -> "torch.nn.Module":
        """Return the trained model on the CPU, in evaluation mode.

        It takes float32 images from 0 to 1, of shape (N, *summary["input"]["shape"]), and
        normalises them itself. It returns the probabilities of ``summary["classes"]``.
        """
        from fedflower.runs.model import SavedModel  # late, since it imports torch

        return SavedModel(self.path, None, "cpu").classifier()

    def predict(
        self, paths: str | Path | Iterable[str | Path], *, pixel_range: str | None = None
    ) -> list[Prediction]:
        """Classify image files, and all the images in any folders among them.

        Each result has ``path``, ``label``, ``confidence`` and ``probabilities``. A file that
        cannot be read raises ``InputError``. ``pixel_range`` is the setting of that name.
        """
        from fedflower.data.files.walk import images_at
        from fedflower.runs.model import SavedModel

        given = [paths] if isinstance(paths, str | os.PathLike) else paths
        files, _ = images_at([Path(path) for path in given])
        results = list(SavedModel(self.path, None, "auto").predict(files, pixel_range))
        if faults := [str(each) for each in results if isinstance(each, InputError)]:
            raise InputError(f"{len(faults):,} image(s) cannot be read:{listed(faults)}")
        return [each for each in results if isinstance(each, Prediction)]


def client_mean(line: Record, metric: str) -> float | None:
    """Return the mean of a metric over the clients that reported it in a round."""
    replies = (each for each in line["participants"] + line["abstained"] if each["edge_round"])
    values = (each["metrics"].get(metric) for each in replies)
    numbers = [value for value in values if isinstance(value, int | float)]
    return sum(each / len(numbers) for each in numbers) if numbers else None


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

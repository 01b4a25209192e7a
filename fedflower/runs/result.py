"""Reading a run folder."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from fedflower.core.files import Record, absolute, read_lines
from fedflower.errors import InputError

FORMAT = 1
CONFIG, METRICS, SUMMARY = "config.toml", "metrics.jsonl", "summary.json"
MODEL, PARTITION, CHECKPOINTS = "model.safetensors", "partition.npz", "checkpoints"
REPORT, BASELINE = "report.html", "labels-only"


@dataclass(frozen=True)
class Run:
    """A run folder as it was when read.

    Attributes
    ----------
    path
        The folder.
    accuracy
        The last round's accuracy, from 0 to 1, or ``None`` before the first round has ended.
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
        saved_settings(folder)
        metrics = read_lines(folder / METRICS)
        summary = _summary(folder)
        return cls(folder, (metrics[-1] if metrics else summary).get("accuracy"), summary, metrics)


def client_mean(line: Record, metric: str) -> float | None:
    """Return the mean of a metric over the clients that reported it in a round."""
    replies = (each for each in line["participants"] + line["abstained"] if each["edge_round"])
    values = (each["metrics"].get(metric) for each in replies)
    numbers = [value for value in values if isinstance(value, int | float)]
    return sum(each / len(numbers) for each in numbers) if numbers else None


def saved_settings(folder: Path) -> Path:
    """Return a run's settings file, after checking that this version can open the run."""
    if not (folder / CONFIG).is_file():
        raise InputError(f"{folder} is not a run folder: it has no {CONFIG}.")
    written = _summary(folder).get("format", FORMAT)
    if written != FORMAT:
        raise InputError(
            f"{folder} has format {written}, and this fedflower reads format {FORMAT}. Upgrade it."
        )
    return folder / CONFIG


def _summary(folder: Path) -> Record:
    """Return the summary, or nothing where it is absent or damaged: a resume writes it anew."""
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return summary if isinstance(summary, dict) else {}

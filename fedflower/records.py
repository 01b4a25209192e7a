"""What ``metrics.jsonl`` and ``summary.json`` say."""

import platform
from importlib.metadata import version

from fedflower import __version__
from fedflower.experiment import Experiment
from fedflower.learning.evaluation import Score
from fedflower.runs.files import Record
from fedflower.runs.result import FORMAT
from fedflower.strategies import rounds

LINKS = ("client_to_edge", "edge_to_cloud", "cloud_to_edge", "edge_to_client")


def line(
    number: int,
    score: Score,
    trained: rounds.RoundReport,
    scored: rounds.RoundReport,
    server: dict[str, float] | None,
    seconds: float,
) -> Record:
    """Return the line for one cloud round."""
    record = {
        "round": number,
        "accuracy": score.accuracy,
        "loss": score.loss,
        "seconds": round(seconds, 3),
        "lost": trained.lost,
        "bytes": {link: trained.traffic[link] for link in LINKS},
        "server": server,
        "participants": [_placed(answer) for answer in trained.answers if answer.examples],
        "abstained": [_placed(answer) for answer in trained.answers if not answer.examples],
        "dropped": [_placed(drop) for drop in trained.dropped + scored.dropped],
        "aggregations": [_placed(step) for step in trained.aggregations],
        "notes": trained.notes,
    }
    if scored.metrics is not None:
        each = {answer.party: answer.metrics for answer in scored.answers}
        record["client_evaluation"] = {**scored.metrics, "clients": each}
    return record


def summary(
    experiment: Experiment,
    lines: list[Record],
    status: str,
    *,
    score: Score | None = None,
    error: str | None = None,
) -> Record:
    """Return the summary of a run. Its figures are the last round's, never the best one's."""
    data, last = experiment.dataset, lines[-1] if lines else {}
    return {
        "format": FORMAT,
        "status": status,
        "error": error,
        "round": last.get("round", 0),
        "accuracy": score.accuracy if score else last.get("accuracy"),
        "loss": score.loss if score else last.get("loss"),
        "per_class_accuracy": score.per_class if score else None,
        "confusion": score.confusion.tolist() if score else None,
        "split": "validation" if len(experiment.holdings.validation) else "test",
        "classes": data.classes,
        "input": {"shape": data.shape, "mean": data.mean, "std": data.std},
        "seconds": round(sum(each["seconds"] for each in lines), 3),
        "device": experiment.device.type,
        "versions": {"fedflower": __version__, "python": platform.python_version()}
        | {name: version(name) for name in ("flwr", "torch", "numpy")},
    }


def _placed(event: rounds.Answer | rounds.Drop | rounds.Aggregation) -> Record:
    fields: Record = event._asdict()
    return {**fields.pop("place")._asdict(), **fields}

"""What ``metrics.jsonl`` and ``summary.json`` say."""

import functools
import platform
from importlib.metadata import version
from typing import Any

from fedflower.core import class_metrics
from fedflower.core.files import Record
from fedflower.core.version import __version__
from fedflower.experiment.components import Experiment
from fedflower.learning.evaluation import Evaluation
from fedflower.runs.checkpoints import model_checksum
from fedflower.runs.figures import suspects
from fedflower.runs.migrate import FORMAT
from fedflower.runs.weights import CHECKSUM
from fedflower.server.setup import Server
from fedflower.strategies import tier

LINKS = ("client_to_edge", "edge_to_cloud", "cloud_to_edge", "edge_to_client")
MAX_CLASSES_IN_A_MATRIX = 100  # a confusion matrix grows with the square of the classes


def line(
    server: Server,
    evaluation: Evaluation | None,
    trained: tier.RoundReport,
    evaluated: tier.RoundReport,
) -> Record:
    """Return the line for one cloud round. Without test images, use the clients' metrics."""
    pooled: Record = dict(evaluated.metrics or {})
    examples = round(sum(result.examples for result in evaluated.results))
    record: Record = {
        "round": server.state.round,
        "accuracy": evaluation.accuracy if evaluation else _number(pooled.get("accuracy")),
        "examples": evaluation.class_metrics["examples"] if evaluation else examples,
        "loss": evaluation.loss if evaluation else _number(pooled.get("loss")),
        "per_class_accuracy": evaluation.per_class if evaluation else None,
        **_class_metrics(evaluation, class_metrics.MEANS),
        "pseudo_label_accuracy": server.driver.pseudo_label_accuracy,
        "simulated_time": server.driver.timing.of_round,
        "lost": trained.lost,
        "bytes": {link: trained.traffic[link] for link in LINKS},
        "participants": [_placed(result) for result in trained.results if result.examples],
        "abstained": [_placed(result) for result in trained.results if not result.examples],
        "dropped": [_placed(drop) for drop in trained.failures + evaluated.failures],
        "suspects": [_placed(suspect) for suspect in trained.suspects],
        "aggregations": [_placed(step) for step in trained.aggregations],
        "notes": trained.notes,
        "server": server.driver.server_metrics,
        "diagnostics": {},  # for a callback to fill in
    }
    if server.driver.privacy:
        record["epsilon"] = server.driver.privacy.claimed_epsilon
    if evaluated.metrics is not None:
        each = {result.party: result.metrics for result in evaluated.results}
        record["client_evaluation"] = {**evaluated.metrics, "clients": each}
    return record


def collapse_notes(evaluation: Evaluation | None, experiment: Experiment) -> list[str]:
    """Return a warning if the model has fallen to predicting one class."""
    if evaluation is None or evaluation.only_prediction is None:
        return []
    causes = f"lr = {experiment.settings.lr} too high, too little training so far, bad clients"
    if experiment.method.works_on_features:
        causes = "too few labels, a backbone that does not suit the images, or bad clients"
    elif experiment.method.uses_unlabelled:
        causes += ", or pseudo-labels that feed on themselves (raise threshold or server-steps)"
    name = experiment.dataset.classes[evaluation.only_prediction]
    return [
        f"the model predicts one class, {name!r}, for nearly all images. Likely causes: {causes}"
    ]


def summary(
    server: Server,
    lines: list[Record],
    status: str,
    *,
    evaluation: Evaluation | None = None,
    test: Evaluation | None = None,
    error: str | None = None,
    baseline: Record | None = None,
) -> Record:
    """Return the summary of a run. Its figures are those of the model that it keeps."""
    experiment, driver = server.experiment, server.driver
    data, last = experiment.dataset, lines[-1] if lines else {}
    done = server.state.round if status == "completed" else last.get("round", 0)
    best = server.early_stop.round if server.early_stop else None
    kept = next(line for line in lines if line["round"] == best) if best else last
    split = "test" if len(experiment.evaluation_split) else "clients"
    split = "validation" if len(experiment.partition.validation) else split
    accuracy = evaluation.accuracy if evaluation else kept.get("accuracy")
    examples = len(experiment.evaluation_split) or kept.get("examples")
    has_matrix = len(data.classes) <= MAX_CLASSES_IN_A_MATRIX
    return {
        "format": FORMAT,
        "status": status,
        "error": error,
        "round": done,
        "best_round": best,
        "stopped_early": server.is_finished and server.state.round < server.settings.rounds,
        "missing_rounds": missing_rounds(lines, done),
        "accuracy": accuracy,
        "baseline_accuracy": baseline and baseline["accuracy"],
        "baseline_method": baseline and baseline["method"],
        "loss": evaluation.loss if evaluation else kept.get("loss"),
        "calibration_error": evaluation and evaluation.calibration_error,
        "per_class_accuracy": evaluation.per_class if evaluation else None,
        **_class_metrics(evaluation, class_metrics.KEYS),
        "examples": examples,
        "accuracy_interval": class_metrics.interval(accuracy, examples),
        "test": test and {"accuracy": test.accuracy, "loss": test.loss, **test.class_metrics},
        "confusion": evaluation.confusion.tolist() if evaluation and has_matrix else None,
        "split": split,
        "data": data.fingerprint,
        "classes": data.classes,
        "client_folders": data.client_names,
        "topology": driver.kind,
        "attackers": driver.faults.attackers,
        "suspects": None if status == "running" else suspects(lines),  # too slow for every round
        "tolerated": _least_tolerated(lines, driver.bound.always),
        "epsilon": driver.privacy and driver.privacy.claimed_epsilon,
        "delta": driver.privacy and driver.privacy.mechanism.delta,
        "input": {
            "shape": data.shape,
            "mean": data.mean,
            "std": data.std,
            "range": data.pixel_range,
        },
        CHECKSUM: model_checksum(server.trainer.learner.whole(server.result))
        if status == "completed" and server.writes_model
        else None,
        "damaged": data.damaged,
        "init": experiment.start.taken if experiment.start else None,
        "seconds": round(sum(each["seconds"] for each in lines), 3),
        "simulated_time": sum(each["simulated_time"] for each in lines),
        "device": experiment.device.type,
        "versions": _versions(),
    }


def missing_rounds(lines: list[Record], last: int) -> list[int]:
    """Return the rounds up to ``last`` that have no line."""
    return [] if len(lines) == last else sorted({*range(1, last + 1)} - {x["round"] for x in lines})


def _least_tolerated(lines: list[Record], now: int | None) -> int | None:
    """Return the bound that has held in every round, as a deployment's changes with its members."""
    each = [line["membership"]["tolerated"] for line in lines if "membership" in line] or [now]
    return None if None in each else min(each)


def _class_metrics(evaluation: Evaluation | None, keys: tuple[str, ...]) -> Record:
    return {key: evaluation.class_metrics[key] if evaluation else None for key in keys}


@functools.cache
def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("flwr", "torch", "numpy")}
    return {"fedflower": __version__, "python": platform.python_version(), **libraries}


def _number(metric: object) -> float | None:
    return float(metric) if isinstance(metric, int | float) else None


def _placed(event: Any) -> Record:
    fields: Record = event._asdict()
    return {**fields.pop("place")._asdict(), **fields}

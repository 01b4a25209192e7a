"""What ``metrics.jsonl`` and ``summary.json`` say."""

import platform
from importlib.metadata import version

from fedflower import __version__
from fedflower.config.settings import Settings
from fedflower.core.files import Record
from fedflower.experiment.components import Experiment
from fedflower.faults.injector import STRAGGLED
from fedflower.learning.evaluation import Score
from fedflower.runs.result import FORMAT
from fedflower.server.driver import Federation
from fedflower.strategies import replies, rounds

LINKS = ("client_to_edge", "edge_to_cloud", "cloud_to_edge", "edge_to_client")


def line(
    settings: Settings,
    topology: str,
    number: int,
    score: Score | None,
    trained: rounds.RoundReport,
    scored: rounds.RoundReport,
) -> Record:
    """Return the line for one cloud round. A cloud that cannot score takes the clients' word."""
    pooled: Record = dict(scored.metrics or {})
    record: Record = {
        "round": number,
        "accuracy": score.accuracy if score else _number(pooled.get("accuracy")),
        "loss": score.loss if score else _number(pooled.get("loss")),
        "per_class_accuracy": score.per_class if score else None,
        "simulated_time": simulated_time(settings, topology, trained),
        "lost": trained.lost,
        "bytes": {link: trained.traffic[link] for link in LINKS},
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


def simulated_time(settings: Settings, topology: str, report: rounds.RoundReport) -> float:
    """Return the round's time under the step and link delays.

    An edge round waits for its slowest client, or for a straggler until the deadline, and the
    cloud for its slowest edge. Without edges, clients meet at the cloud in every exchange.
    """
    waits = [(drop.place, settings.deadline) for drop in report.dropped if drop.reason == STRAGGLED]
    for answer in report.answers:
        steps = answer.metrics.get("steps", 0)
        if answer.place.edge_round and not isinstance(steps, list):
            steps = min(max(steps, 0), replies.MAX_COUNT)  # it is only the client's word
            waits.append((answer.place, steps * settings.step_delay + settings.edge_delay))
    longest: dict[rounds.Place, float] = {}
    for place, wait in waits:
        place = place if topology == "hierarchical" else place._replace(tier="all")
        longest[place] = max(longest.get(place, 0), wait)
    edges: dict[str, float] = {}
    for place, wait in longest.items():
        edges[place.tier] = edges.get(place.tier, 0) + wait
    meetings = 1 if topology == "hierarchical" else settings.edge_rounds
    return max(edges.values()) + meetings * settings.cloud_delay if edges else 0.0


def collapse_notes(score: Score, experiment: Experiment) -> list[str]:
    """Return a warning if the model has fallen to predicting one class."""
    if score.only_prediction is None:
        return []
    causes = f"lr = {experiment.settings.lr} too high, too little training so far, bad clients"
    if experiment.method.uses_unlabelled:
        causes += ", or pseudo-labels that feed on themselves (raise threshold or server-steps)"
    name = experiment.dataset.classes[score.only_prediction]
    return [
        f"the model predicts one class, {name!r}, for nearly all images. Likely causes: {causes}"
    ]


def summary(
    experiment: Experiment,
    federation: Federation,
    lines: list[Record],
    status: str,
    *,
    score: Score | None = None,
    error: str | None = None,
    baseline: float | None = None,
) -> Record:
    """Return the summary of a run. Its figures are the last round's, never the best one's."""
    data, last = experiment.dataset, lines[-1] if lines else {}
    split = "test" if len(experiment.scoring) else "clients"
    split = "validation" if len(experiment.holdings.validation) else split
    return {
        "format": FORMAT,
        "status": status,
        "error": error,
        "round": last.get("round", 0),
        "accuracy": score.accuracy if score else last.get("accuracy"),
        "baseline_accuracy": baseline,
        "loss": score.loss if score else last.get("loss"),
        "per_class_accuracy": score.per_class if score else None,
        "confusion": score.confusion.tolist() if score else None,
        "split": split,
        "data": data.fingerprint,
        "classes": data.classes,
        "client_folders": data.client_names,
        "topology": federation.topology,
        "attackers": federation.adversary.parties,
        "tolerated": federation.bound.always,
        "input": {"shape": data.shape, "mean": data.mean, "std": data.std},
        "seconds": round(sum(each["seconds"] for each in lines), 3),
        "simulated_time": sum(each["simulated_time"] for each in lines),
        "device": experiment.device.type,
        "versions": {"fedflower": __version__, "python": platform.python_version()}
        | {name: version(name) for name in ("flwr", "torch", "numpy")},
    }


def _number(metric: object) -> float | None:
    return float(metric) if isinstance(metric, int | float) else None


def _placed(event: rounds.Answer | rounds.Drop | rounds.Aggregation) -> Record:
    fields: Record = event._asdict()
    return {**fields.pop("place")._asdict(), **fields}

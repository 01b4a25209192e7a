"""The panels that follow runs from round to round."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from fedflower.core.files import Record
from fedflower.runs.figures import client_mean
from fedflower.runs.report import charts
from fedflower.runs.result import Run

Reading = Callable[[Record], float | None]
UPLINKS = ("client_to_edge", "edge_to_cloud")


class Picture(NamedTuple):
    """A chart, and what it shows."""

    address: str
    caption: str


def learning_curves(runs: Mapping[str, Run]) -> list[Picture]:
    """Return accuracy and loss against rounds, time and bytes."""
    axes: dict[str, Reading] = {
        "cloud round": lambda line: 1,
        "seconds": lambda line: line["seconds"],
        "MB sent up, all links": lambda line: sum(line["bytes"][link] for link in UPLINKS) / 1e6,
    }
    pictures: list[Picture] = []
    for y, (x, step) in itertools.product(("accuracy", "loss"), axes.items()):
        curves = {
            name: charts.Curve(
                list(itertools.accumulate(step(line) or 0 for line in run.metrics)),
                [line[y] for line in run.metrics],
            )
            for name, run in runs.items()
        }
        pictures += _chart(curves, x, y, percent=y == "accuracy")
    return pictures


def pseudo_label_curves(runs: Mapping[str, Run]) -> list[Picture]:
    """Return the share of pseudo-labels that clients accepted, and how many of those are right."""
    readings: dict[str, Reading] = {
        "pseudo-labels accepted": lambda line: client_mean(line, "accepted"),
        "pseudo-label accuracy": lambda line: line.get("pseudo_label_accuracy"),
    }
    return [each for y in readings for each in _by_round(runs, y, readings[y], percent=True)]


def membership_curves(runs: Mapping[str, Run]) -> list[Picture]:
    """Return a deployment's clients in each round, and how many bad ones it tolerated."""
    readings: dict[str, Reading] = {
        "clients present": lambda line: line.get("membership", {}).get("clients"),
        "bad clients tolerated": lambda line: line.get("membership", {}).get("tolerated"),
    }
    return [each for y in readings for each in _by_round(runs, y, readings[y], percent=False)]


def risk_curves(runs: Mapping[str, Run]) -> list[Picture]:
    """Return the privacy spent and a backdoor's success, in the runs that have them."""
    return [
        *_by_round(runs, "epsilon", lambda line: line.get("epsilon"), percent=False),
        *_by_round(runs, "backdoor success", lambda x: x.get("backdoor_success"), percent=True),
    ]


def diversity_curves(runs: Mapping[str, Run]) -> list[Picture]:
    """Return the diversity of updates and of gradients, where they were recorded."""
    pictures = []
    for kind in ("update", "gradient"):

        def reading(line: Record, key: str = f"{kind}_diversity") -> float | None:
            value: float | None = (
                line["diagnostics"].get(key, {}).get("clients", {}).get("l2_squared")
            )
            return value

        pictures += _by_round(runs, f"{kind} diversity", reading, percent=False)
    return pictures


def _by_round(runs: Mapping[str, Run], y: str, reading: Reading, percent: bool) -> list[Picture]:
    curves = {}
    for name, run in runs.items():
        values = {line["round"]: reading(line) for line in run.metrics}
        known = {server_round: value for server_round, value in values.items() if value is not None}
        curves[name] = charts.Curve(list(known), list(known.values()))
    return list(_chart(curves, "cloud round", y, percent))


def _chart(curves: dict[str, charts.Curve], x: str, y: str, percent: bool) -> Iterator[Picture]:
    # A run that sent nothing keeps its colour, but has no line against bytes.
    curves = {name: c if any(c.x) else charts.Curve([], []) for name, c in curves.items()}
    if any(value is not None for curve in curves.values() for value in curve.y):
        figure = charts.lines(curves, x, y, percent=percent)
        yield Picture(charts.address_of(figure), f"{y} against {x}")

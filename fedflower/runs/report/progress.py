"""The panels that follow runs from round to round."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from fedflower.core.files import Record
from fedflower.runs.figures import client_mean
from fedflower.runs.report import charts
from fedflower.runs.result import Run

Reading = Callable[[Record], float | None]
UPLINKS = ("client_to_edge", "edge_to_cloud")
USUAL_VARIANT = ("clients", "l2_squared")  # of diversity


def _at(*keys: str) -> Reading:
    """Return what reads a nested value in a round's line, or ``None`` where there is none."""

    def read(value: Any) -> Any:
        for key in keys:
            value = (value or {}).get(key)
        return value

    return read


# For each series: its title, its value in a round's line, and whether that is a share.
PANELS: dict[str, list[tuple[str, Reading, bool]]] = {
    "membership": [
        ("clients present", _at("membership", "clients"), False),
        ("bad clients tolerated", _at("membership", "tolerated"), False),
    ],
    "risks": [
        ("epsilon", _at("epsilon"), False),
        ("backdoor success", _at("backdoor_success"), True),
    ],
    "inner": [
        ("pseudo-labels accepted", lambda line: client_mean(line, "accepted"), True),
        ("pseudo-label accuracy", _at("pseudo_label_accuracy"), True),
        ("update diversity", _at("diagnostics", "update_diversity", *USUAL_VARIANT), False),
        ("gradient diversity", _at("diagnostics", "gradient_diversity", *USUAL_VARIANT), False),
    ],
}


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


def curves_of(panel: str, runs: Mapping[str, Run]) -> list[Picture]:
    """Return a chart against rounds for each series of a panel that any run has recorded.

    Membership is charted only where it changed.
    """
    pictures: list[Picture] = []
    for title, read, is_share in PANELS[panel]:
        curves = {}
        for name, run in runs.items():
            lines = [line for line in run.metrics if read(line) is not None]
            curves[name] = charts.Curve([line["round"] for line in lines], [*map(read, lines)])
        if panel != "membership" or any(len(set(curve.y)) > 1 for curve in curves.values()):
            pictures += _chart(curves, "cloud round", title, is_share)
    return pictures


def _chart(curves: dict[str, charts.Curve], x: str, y: str, percent: bool) -> Iterator[Picture]:
    # A run that sent nothing keeps its colour, but has no line against bytes.
    curves = {name: c if any(c.x) else charts.Curve([], []) for name, c in curves.items()}
    if any(value is not None for curve in curves.values() for value in curve.y):
        figure = charts.lines(curves, x, y, percent=percent)
        yield Picture(charts.address_of(figure), f"{y} against {x}")

"""A sweep's results over its seeds: as a table, a CSV file and a plot."""

import csv
import io
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from fedflower.errors import plain
from fedflower.runs.result import Run
from fedflower.sweeps.grid import label_of
from fedflower.sweeps.running import Outcome

FORMULA_SIGNS = ("=", "+", "-", "@")


@dataclass
class Row:
    """The runs that differ only in their seed."""

    values: dict[str, object]
    runs: dict[object, Run] = field(default_factory=dict)
    failed: int = 0

    @property
    def accuracies(self) -> list[float]:
        """The last round's accuracy of each finished run."""
        return [run.accuracy for run in self.runs.values() if run.accuracy is not None]

    def text(self) -> str:
        """Return the mean ± the sample standard deviation, in percent."""
        mean, spread = _mean_and_spread(self.accuracies)
        if mean is None:
            return "-"
        return f"{100 * mean:.2f}" + ("" if spread is None else f" ± {100 * spread:.2f}")


def rows_of(outcomes: Sequence[Outcome]) -> list[Row]:
    """Group the cells by all but their seed."""
    rows: dict[str, Row] = {}
    for cell, run, _ in outcomes:
        row = rows.setdefault(repr(cell.row), Row(cell.row))
        if run:
            row.runs[cell.given.get("seed", 0)] = run
        row.failed += run is None
    return list(rows.values())


def table(rows: Sequence[Row]) -> tuple[list[str], list[list[object]]]:
    """Return the header and the lines for a terminal."""
    axes = _axes(rows)
    lines = [
        [*(row.values.get(axis, "") for axis in axes), row.text(), len(row.runs), row.failed or ""]
        for row in rows
    ]
    return [*axes, "accuracy %", "runs", "failed"], lines


def as_csv(rows: Sequence[Row]) -> bytes:
    """Return a line for each row, with accuracies from 0 to 1 and a column for each seed."""
    axes, file = _axes(rows), io.StringIO()
    seeds = list(dict.fromkeys(seed for row in rows for seed in row.runs))
    writer = csv.writer(file)
    writer.writerow([*axes, "mean", "std", "runs", "failed", *(f"seed-{seed}" for seed in seeds)])
    for row in rows:
        values = [_as_text(row.values.get(axis, "")) for axis in axes]
        each = [row.runs[seed].accuracy if seed in row.runs else None for seed in seeds]
        counts = len(row.runs), row.failed
        writer.writerow([*values, *_mean_and_spread(row.accuracies), *counts, *each])
    return file.getvalue().encode()


def as_plot(rows: Sequence[Row]) -> bytes:
    """Return a PNG of each row's mean accuracy by round, with a band of one standard deviation."""
    from fedflower.runs.report import charts  # matplotlib takes a second

    curves = {}
    for row in rows:
        by_round: dict[int, list[float]] = {}
        for line in (line for run in row.runs.values() for line in run.metrics):
            if line["accuracy"] is not None:
                by_round.setdefault(line["round"], []).append(line["accuracy"])
        points = [_mean_and_spread(each) for each in by_round.values()]
        curves[f"{label_of(row.values) or 'accuracy'}: {row.text()}"] = charts.Curve(
            list(by_round), [mean for mean, _ in points], [spread or 0 for _, spread in points]
        )
    figure = charts.lines(curves, "cloud round", "accuracy", percent=True, legend=True)
    return charts.encoded(figure, "png")


def _axes(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(axis for row in rows for axis in row.values))


def _mean_and_spread(values: Sequence[float]) -> tuple[float | None, float | None]:
    mean = statistics.fmean(values) if values else None
    return mean, statistics.stdev(values) if len(values) > 1 else None


def _as_text(value: object) -> object:
    """Keep a spreadsheet from running the user's text as a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(FORMULA_SIGNS) + plain(value)

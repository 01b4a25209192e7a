"""A sweep's results over its seeds: as a table, a CSV file and a plot."""

import csv
import io
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fedflower.core.class_metrics import shown_interval
from fedflower.core.files import as_text
from fedflower.runs.result import Run
from fedflower.sweeps.grid import label_of
from fedflower.sweeps.running import Outcome


class Measure(NamedTuple):
    """A measure of the last round's model: its key in ``summary.json``, and its name."""

    key: str
    name: str
    is_share: bool = True

    @property
    def heading(self) -> str:
        """Its name, with the unit that tables show it in."""
        return f"{self.name} %" if self.is_share else self.name

    def of(self, run: Run) -> float | None:
        """Return a run's value, which for a share is from 0 to 1, if it has one."""
        value = run.accuracy if self == ACCURACY else run.summary.get(self.key)
        return value if isinstance(value, int | float) else None


ACCURACY = Measure("accuracy", "accuracy")
BY_CLASS = Measure("macro_f1", "macro F1"), Measure("balanced_accuracy", "balanced accuracy")
WHERE_KNOWN = (
    Measure("baseline_accuracy", "labels alone"),
    Measure("calibration_error", "calibration error"),
    Measure("epsilon", "epsilon", is_share=False),
)


@dataclass
class Row:
    """The runs that differ only in their seed."""

    values: dict[str, object]
    runs: dict[object, Run] = field(default_factory=dict)
    failed: int = 0

    def measured(self, measure: Measure) -> list[float]:
        """Return the value of each finished run that has one."""
        return [value for value in map(measure.of, self.runs.values()) if value is not None]

    def interval(self, measure: Measure) -> tuple[list[float] | None, int | None]:
        """Return the mean of the runs' 95% intervals, and the fewest images that one rests on."""
        key = f"{measure.key}_interval"
        known = [run.summary for run in self.runs.values() if run.summary.get(key)]
        if not known:
            return None, None
        ends = [statistics.fmean(summary[key][end] for summary in known) for end in (0, 1)]
        return ends, min(summary["examples"] for summary in known)

    def text(self, measure: Measure = ACCURACY, seeds: int | None = None) -> str:
        """Return the mean ± the sample standard deviation, of a share in percent.

        An accuracy's interval follows, and the number of values if it is less than ``seeds``,
        which by default is the row's runs.
        """
        mean, spread = _mean_and_spread(values := self.measured(measure))
        if mean is None:
            return "-"
        scale = 100 if measure.is_share else 1
        text = f"{scale * mean:.2f}" + ("" if spread is None else f" ± {scale * spread:.2f}")
        notes = [shown_interval(*self.interval(measure))]
        if len(values) < (seeds or len(self.runs)):
            notes.append(f"{len(values)} of {seeds or len(self.runs)} runs")
        return f"{text} ({', '.join(filter(None, notes))})" if any(notes) else text


def rows_of(outcomes: Sequence[Outcome]) -> list[Row]:
    """Group the cells by all but their seed."""
    rows: dict[str, Row] = {}
    for cell, run, _ in outcomes:
        row = rows.setdefault(repr(cell.row), Row(cell.row))
        if run:
            row.runs[cell.given.get("seed", 0)] = run
        row.failed += run is None
    return list(rows.values())


def measures_of(rows: Sequence[Row]) -> list[Measure]:
    """Return the measures to show: three always, and the others if any run has them."""
    known = (each for each in WHERE_KNOWN if any(row.measured(each) for row in rows))
    return [ACCURACY, *BY_CLASS, *known]


def table(rows: Sequence[Row]) -> tuple[list[str], list[list[object]]]:
    """Return the header and the lines for a terminal."""
    axes, measures = axes_of(rows), measures_of(rows)
    lines = [
        [
            *(row.values.get(axis, "") for axis in axes),
            *map(row.text, measures),
            len(row.runs),
            row.failed or "",
        ]
        for row in rows
    ]
    return [*axes, *(measure.heading for measure in measures), "runs", "failed"], lines


def as_csv(rows: Sequence[Row]) -> bytes:
    """Return a line for each row, with shares from 0 to 1 and each seed's accuracy."""
    axes, file = axes_of(rows), io.StringIO()
    seeds = list(dict.fromkeys(seed for row in rows for seed in row.runs))
    header = [*axes, "mean", "std", "runs", "failed", *(f"seed-{seed}" for seed in seeds)]
    header += [*_headings(BY_CLASS), "examples", "ci-low", "ci-high", *_headings(WHERE_KNOWN)]
    writer = csv.writer(file)
    writer.writerow(header)
    for row in rows:
        line = [as_text(row.values.get(axis, "")) for axis in axes]
        line += [*_mean_and_spread(row.measured(ACCURACY)), len(row.runs), row.failed]
        line += [row.runs[seed].accuracy if seed in row.runs else None for seed in seeds]
        ends, examples = row.interval(ACCURACY)
        line += [*_columns(row, BY_CLASS), examples, *(ends or (None, None))]
        writer.writerow([*line, *_columns(row, WHERE_KNOWN)])
    return file.getvalue().encode()


def _headings(measures: Sequence[Measure]) -> list[str]:
    names = (measure.key.replace("_", "-") for measure in measures)
    return [f"{name}-{each}" for name in names for each in ("mean", "std", "runs")]


def _columns(row: Row, measures: Sequence[Measure]) -> list[float | None]:
    measured = map(row.measured, measures)
    return [each for values in measured for each in (*_mean_and_spread(values), len(values))]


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


def axes_of(rows: Sequence[Row]) -> list[str]:
    """Return the axes that any row has, in the order of the sweep file."""
    return list(dict.fromkeys(axis for row in rows for axis in row.values))


def _mean_and_spread(values: Sequence[float]) -> tuple[float | None, float | None]:
    mean = statistics.fmean(values) if values else None
    return mean, statistics.stdev(values) if len(values) > 1 else None

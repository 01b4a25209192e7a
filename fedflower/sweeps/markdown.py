"""A sweep's results as Markdown tables, with its axes as rows and columns."""

import html
import re
from collections.abc import Iterable, Sequence

from fedflower.errors import plain
from fedflower.sweeps.grid import CASE
from fedflower.sweeps.results import Measure, Row, axes_of, measures_of

# Inline markup, a table's bars, mathematics, and what would make an address a link.
MARKUP = re.compile(r"[\\`*_\[\]|~$]|:(?=//)|(?<=www)\.", re.IGNORECASE)


def as_markdown(rows: Sequence[Row]) -> bytes:
    """Return a page with a table for each measure."""
    seeds = max((len(row.runs) for row in rows), default=0)
    over = f"mean ± sample standard deviation over {seeds} seeds" if seeds > 1 else "one seed"
    lines = ["# Sweep results", "", f"The last round's model, with shares in percent: {over}."]
    for measure in measures_of(rows):
        title = measure.name[0].upper() + measure.name[1:]
        lines += ["", f"## {title}", "", *_table(rows, measure, seeds)]
    return "\n".join([*lines, ""]).encode()


def _table(rows: Sequence[Row], measure: Measure, seeds: int) -> list[str]:
    across = _column_axis(rows)
    down = [axis for axis in axes_of(rows) if axis != across]
    # Keyed by repr, as the rows are: 1 and "1" look alike, and are two values.
    headings: dict[str, str] = {}
    labels: dict[str, list[object]] = {}
    entries: dict[tuple[str, str], str] = {}
    for row in rows:
        label = [row.values.get(axis, "") for axis in down]
        line, column = repr(label), repr(row.values[across]) if across else ""
        labels[line] = label
        headings[column] = f"{across} = {row.values[across]}" if across else measure.heading
        failures = f" ({row.failed} failed)" if row.failed else ""
        entries[line, column] = row.text(measure, seeds) + failures
    return [
        _line([*down, *headings.values()]),
        "|" + "---|" * len(down) + "---:|" * len(headings),
        *(
            _line([*label, *(entries.get((line, column), "") for column in headings)])
            for line, label in labels.items()
        ),
    ]


def _column_axis(rows: Sequence[Row]) -> str | None:
    """Return the last axis that all cases have, provided that another is left for the rows."""
    axes = axes_of(rows)
    shared = [axis for axis in axes if axis != CASE and all(axis in row.values for row in rows)]
    return shared[-1] if shared and len(axes) > 1 else None


def _line(cells: Iterable[object]) -> str:
    texts = (html.escape(MARKUP.sub(r"\\\g<0>", plain(cell)), quote=False) for cell in cells)
    return f"| {' | '.join(texts)} |"

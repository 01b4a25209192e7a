"""Charts, as images that a page can hold. No label is read as markup or as mathematics."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray
from PIL import Image

from fedflower.errors import plain

# Okabe and Ito's colours, which most colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#999999")
DASHES = ("-", "--", ":", "-.")
MOST_TICKS, LONGEST_TICK, MOST_NUMBERED = 25, 18, 12
STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",  # the browser has fonts for more scripts than matplotlib does
    "svg.hashsalt": "fedflower",
    "font.size": 9,
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


class Curve(NamedTuple):
    """A line, with a band of ± ``spread`` if there is one. ``None`` leaves a gap."""

    x: Sequence[float]
    y: Sequence[float | None]
    spread: Sequence[float] | None = None


def style_of(place: int) -> tuple[str, str]:
    """Return the colour and the dashes of the line at this place."""
    return COLOURS[place % len(COLOURS)], DASHES[place // len(COLOURS) % len(DASHES)]


@matplotlib.rc_context(STYLE)
def lines(
    curves: Mapping[str, Curve], x: str, y: str, *, percent: bool = False, legend: bool = False
) -> Figure:
    """Return a chart of curves. With a ``legend``, it stands by itself and is larger."""
    figure = Figure((8, 4.5 + 0.18 * len(curves)) if legend else (3.7, 2.5))
    axes = figure.add_subplot()
    drawn = []
    for place, curve in enumerate(curves.values()):
        colour, dashes = style_of(place)
        values = np.array(curve.y, float)
        marker = "o" if len(values) <= MOST_NUMBERED else ""
        drawn += axes.plot(
            curve.x, values, dashes, color=colour, marker=marker, markersize=3, clip_on=False
        )
        if curve.spread is not None:
            band = values - curve.spread, values + curve.spread
            axes.fill_between(curve.x, *band, color=colour, alpha=0.15, linewidth=0)
    axes.set(xlabel=x, ylabel=y)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=x == "cloud round", min_n_ticks=1))
    axes.grid(axis="y", color="#e6e6e6")
    _keep_to_what_can_be(axes, [v for c in curves.values() for v in c.y if v is not None], percent)
    if legend:
        figure.set_layout_engine("constrained")
        figure.legend(drawn, map(plain, curves), loc="outside lower left", frameon=False)
    else:
        figure.subplots_adjust(0.2, 0.18, 0.96, 0.96)
    return figure


@matplotlib.rc_context(STYLE)
def heatmap(
    shares: NDArray[Any],
    rows: Mapping[float, str],
    columns: Mapping[float, str],
    titles: tuple[str, str, str],
    *,
    borders: Sequence[float] = (),
    numbers: NDArray[Any] | None = None,
) -> Figure:
    """Return a table of shares as shades. ``titles`` are of the rows, columns and shades."""
    figure = Figure((5.6, 4.4), layout="constrained")
    axes = figure.add_subplot()
    image = axes.imshow(shares, cmap="Blues", vmin=0, aspect="auto", interpolation="none")
    figure.colorbar(image, format=PercentFormatter(1, decimals=0), label=titles[2], shrink=0.8)
    axes.set(ylabel=titles[0], xlabel=titles[1])
    _ticks(axes, rows, columns)
    if len(borders) < MOST_TICKS:
        for border in borders:
            axes.axvline(border, color=COLOURS[1], linewidth=1.5)
    if numbers is not None and len(numbers) <= MOST_NUMBERED:
        for row, column in np.argwhere(numbers):
            colour = "white" if shares[row, column] > shares.max() / 2 else "black"
            axes.text(column, row, numbers[row, column], ha="center", va="center", color=colour)
    return figure


@matplotlib.rc_context(STYLE)
def encoded(figure: Figure, kind: Literal["svg", "png"]) -> bytes:
    """Return a chart as a file's content."""
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # of glyphs that only the browser has
        figure.savefig(file, format=kind, dpi=150, metadata={"Date": None} if kind == "svg" else {})
    return file.getvalue()


def address_of(picture: Figure | NDArray[Any]) -> str:
    """Return the ``data:`` address of a chart, or of an 8-bit image with its channels first."""
    if isinstance(picture, Figure):
        kind, content = "svg+xml", encoded(picture, "svg")
    else:
        pixels, file = picture.transpose(1, 2, 0), io.BytesIO()
        Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0]).save(file, "png")
        kind, content = "png", file.getvalue()
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _keep_to_what_can_be(axes: Axes, values: Sequence[float], percent: bool) -> None:
    """Show no share above 100%, nothing below 0 that cannot be, and no fraction of a count."""
    low, high = axes.get_ylim()
    if min(values, default=0) >= 0:
        low, high = max(low, 0), high if any(values) else 1
    if percent:
        high = min(high, 1)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif all(isinstance(value, int) for value in values):
        low, high = min(low, 0), max(high, 1)
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set(xlim=(max(axes.get_xlim()[0], 0), None), ylim=(low, high))


def _ticks(axes: Axes, rows: Mapping[float, str], columns: Mapping[float, str]) -> None:
    for axis, labels in ((axes.yaxis, rows), (axes.xaxis, columns)):
        shown = list(labels)[:: -(-len(labels) // MOST_TICKS)]
        texts = [plain(labels[place]) for place in shown]
        texts = [t if len(t) <= LONGEST_TICK else t[: LONGEST_TICK - 1] + "…" for t in texts]
        crowded = axis is axes.xaxis and len(texts) * (1 + max(map(len, texts))) > 50
        axis.set_ticks(shown, texts, rotation=90 if crowded else 0)

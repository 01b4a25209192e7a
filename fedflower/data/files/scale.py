"""Bringing pixels of more than 8 bits to 8, with one scale for a whole set."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedflower.data.dataset import Images, PixelRange

Scale = Callable[[NDArray[Any]], Images]
USUAL_WHITES = (1, 255, 65535)
OVERSHOOT = 1.25  # resizing leaves floats a little beyond their range


def extremes(values: NDArray[Any]) -> PixelRange:
    """Return the least and the greatest finite value. NaN marks a missing one."""
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


def joined(ranges: Iterable[PixelRange]) -> PixelRange:
    """Return the range that holds all of these."""
    lows, tops = zip(*ranges, strict=True)
    return min(lows), max(tops)


def range_for(low: float, top: float) -> PixelRange:
    """Return black and white for a set's extremes: a usual range if they fill half of it."""
    white = next((white for white in USUAL_WHITES if white / 2 <= top <= white), top)
    black = min(low, 0.0)
    return black, float(white) if white > black else black + 1


def usual_white(low: float, top: float, *, floats: bool, fractions: bool) -> int:
    """Return the first usual white that fits, or refuse values that look normalised."""
    slack = OVERSHOOT if floats else 1
    white = next((limit for limit in USUAL_WHITES if top <= limit * slack), None)
    too_coarse = white == 255 and top < 16 and fractions
    if white is None or too_coarse or not low >= (1 - slack) / 2 * top:
        raise ValueError(
            f"its pixels run from {low:g} to {top:g}; save them from 0 to 1, 255 or 65535, "
            "without normalising them, or set pixel-range"
        )
    return white


def scale_from(pixel_range: PixelRange | None) -> Scale:
    """Return the function that maps this range to 8 bits; without one, the type's own range."""
    return functools.partial(_scaled, pixel_range) if pixel_range else _by_type


def _scaled(pixel_range: PixelRange, values: NDArray[Any]) -> Images:
    black, white = pixel_range
    with np.errstate(over="ignore", invalid="ignore"):
        levels = np.round((values - float(black)) * np.float32(255 / (white - black)))
    scaled: Images = np.nan_to_num(levels, copy=False).clip(0, 255).astype(np.uint8)
    return scaled


def _by_type(values: NDArray[Any]) -> Images:
    if values.dtype.kind != "f":
        return _scaled((0, 65535), values)
    low, top = extremes(values)
    if low < 0 or top > 255:
        raise ValueError(f"its pixels run from {low:g} to {top:g}, and the model has seen 8 bits")
    return _scaled((0, 1 if top <= OVERSHOOT else 255), values)

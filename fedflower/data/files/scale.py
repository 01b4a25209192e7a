"""Bringing pixels of more than 8 bits to 8, with one scale for a whole set."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedflower.data.dataset import Images, PixelRange
from fedflower.errors import InputError

Levels = NDArray[np.float64]  # a few of an image's distinct values, with its extremes, in order
USUAL_WHITES, NOMINAL_WHITES = (1, 255, 65535), (255, 4095, 65535)
OVERSHOOT = 1.25  # resizing leaves floats a little beyond their range
LEVELS, PIXELS_SAMPLED = 17, 2**18
MOST_MARKERS, MARKER_DISTANCE = 2, 2  # at each end; in spans of all the other values
FLATTENED = 1 / 64  # of the range, for the middle half of the levels
SAY_THE_RANGE = (
    "Say which values are black and white, as in --pixel-range 0/4095; in a deployment, give that "
    "to the cloud."
)


def levels_of(values: NDArray[Any]) -> Levels:
    """Return an image's levels. NaN and infinity mark missing values."""
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values.ravel()
    if not finite.size:
        return np.empty(0)
    sample = finite[:: 1 + finite.size // PIXELS_SAMPLED]
    distinct = np.unique(np.append(sample, [finite.min(), finite.max()]))
    last, ends = len(distinct) - 1, np.arange(MOST_MARKERS + 1)
    ranks = np.concatenate([ends, last - ends, np.linspace(0, last, LEVELS).astype(int)])
    return np.array(distinct[np.unique(ranks.clip(0, last))], float)


def extremes(deep: Sequence[Levels]) -> PixelRange:
    """Return a set's least and greatest value, without markers of missing data such as -9999.

    A marker is one of the outermost distinct values that lies far from all the others.
    """
    values = np.unique(np.concatenate(deep))
    for below, above in itertools.product(range(MOST_MARKERS, -1, -1), repeat=2):
        inner = values[below : len(values) - above]
        if len(inner) >= LEVELS // 2:
            low, top = float(inner[0]), float(inner[-1])
            reach = MARKER_DISTANCE * (top - low)
            if np.sum((values >= low - reach) & (values <= top + reach)) == len(inner):
                return low, top
    return (float(values[0]), float(values[-1])) if len(values) else (0.0, 0.0)


def fitted_range(deep: Sequence[Levels]) -> PixelRange:
    """Return black and white for a set: 0 and a usual white, where it fills half of that range."""
    low, top = extremes(deep)
    black = 0.0 if 0 <= low <= top / 2 or low == top > 0 else low
    white = next((w for w in USUAL_WHITES if (black + w) / 2 <= top <= w), top)
    levels = np.concatenate(deep)
    first, third = np.quantile(levels, [0.25, 0.75]) if len(levels) else (low, top)
    middle = np.unique(levels[(first <= levels) & (levels <= third)])
    if len(middle) >= LEVELS // 2 and third - first < FLATTENED * (top - low):
        raise InputError(
            f"the images' values run from {low:g} to {top:g}, but most lie near {first:g} to "
            f"{third:g}, which would leave those a few grey levels. Say which values are black "
            f"and white, as in --pixel-range={low:g}/{top:g} to keep them all."
        )
    return black, float(white) if white > black else black + 1


def would_flatten(deep: Sequence[Levels], white: float) -> bool:
    """Tell whether 8 bits from 0 to ``white`` would merge a set's values into a few levels."""
    (low, top), levels = extremes(deep), np.concatenate(deep) * 255 / white
    return top - low < white / 8 and not np.allclose(levels, levels.round(), atol=0.01)


def nominal_range(deep: Sequence[Levels]) -> PixelRange:
    """Return the range of floats, or of 8, 12 or 16 bits, of which the images fill a quarter.

    A set is refused if one image fills a quarter of one range, and another of another.
    """
    low, top = extremes(deep)
    if (white := _nominal_white(low, top)) is None:
        raise InputError(
            f"these images have values from {low:g} to {top:g}, and the run has no scale for "
            f"images of more than 8 bits. {SAY_THE_RANGE}"
        )
    own = (_nominal_white(*extremes([levels])) for levels in deep if len(levels) > 1)
    if other := next((each for each in own if each not in (None, white)), None):
        raise InputError(
            f"white seems to be {white} in some of these images and {other} in others, and the run "
            f"has no scale for images of more than 8 bits. {SAY_THE_RANGE} Keep files of different "
            "depths apart."
        )
    return 0.0, float(white)


def _nominal_white(low: float, top: float) -> int | None:
    white = 1 if top <= OVERSHOOT else next((w for w in NOMINAL_WHITES if w / 4 < top <= w), None)
    is_offset = white is not None and low > white / 4 and 0 < top - low <= white / 16
    if white is None or low < (1 - OVERSHOOT) * white or (is_offset and white > 255):
        return None
    return white


def scaled(values: NDArray[Any], pixel_range: PixelRange) -> Images:
    """Map a range to 8 bits. What lies beyond it is clipped, and NaN is black."""
    black, white = pixel_range
    with np.errstate(over="ignore", invalid="ignore"):
        levels = np.round((values - float(black)) * np.float32(255 / (white - black)))
    pixels: Images = np.nan_to_num(levels, copy=False).clip(0, 255).astype(np.uint8)
    return pixels

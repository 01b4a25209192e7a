"""Telling whether an array holds images, and on which scale."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedflower.data.dataset import PixelRange
from fedflower.data.files.images import MAX_PIXELS
from fedflower.data.files.scale import OVERSHOOT, USUAL_WHITES, Levels, levels_of
from fedflower.data.stored import chunks

LEAST_SIDE, MOST_STRETCH, IMAGES_SAMPLED = 4, 4, 2000
OWN_APP = (
    "fedflower's own clients take only images. For tables, text or series, run your own Flower "
    "app with fedflower's strategies (docs/strategies.md)"
)


def channels_last(key: str, images: NDArray[Any]) -> NDArray[Any]:
    """Return a view of shape (count, height, width, channels)."""
    shape = images.shape
    if images.ndim == 2 and (side := math.isqrt(shape[1])) ** 2 == shape[1]:
        images = images.reshape(-1, side, side)
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim == 4 and images.shape[3] > 4 >= images.shape[1]:
        images = images.transpose(0, 2, 3, 1)
    has_shape = images.ndim == 4 and images.shape[3] <= 4 and images.size
    if not has_shape or images.dtype.kind not in "buif":
        raise ValueError(
            f"{key} is {images.dtype} of shape {shape}; images are numbers of shape (count, "
            f"height, width), with 1 to 4 channels as a second or last axis. {OWN_APP}"
        )
    if images.shape[1] * images.shape[2] > MAX_PIXELS:
        raise ValueError(f"{key} has images of over {MAX_PIXELS:,} pixels")
    return images


def require_images(
    given: Mapping[str, NDArray[Any]], stacks: Sequence[NDArray[Any]], stated: PixelRange | None
) -> list[str]:
    """Refuse what looks like a table, token ids or a series, and return a note on any doubt.

    Who has ``stated`` a range of pixels has said that these are images.
    """
    notes = []
    for (key, array), stack in zip(given.items(), stacks, strict=True):
        short, long = sorted(stack.shape[1:3])
        is_plain = array.ndim == 4 and array.dtype == np.uint8
        is_strip = short < LEAST_SIDE or long > MOST_STRETCH * short
        is_wide = array.dtype.kind in "iu" and array.dtype.itemsize > 2
        has_ids = (is_wide or array.ndim == 2) and summary_of([stack])[1] >= 256
        if (has_ids or (is_strip and not is_plain)) and not stated:
            raise ValueError(
                f"{key} is {array.dtype} of shape {array.shape}, which does not look like images. "
                f"If it holds some, give their black and white with pixel-range. {OWN_APP}"
            )
        if array.ndim == 2 and not stated:
            notes.append(f"each row of {key} is read as an image of {short}x{short}. {OWN_APP}")
    return notes[:1]


def ranges_of(
    stacks: Sequence[NDArray[Any]],
    stated: PixelRange | None,
    range_of: Callable[[Sequence[NDArray[Any]]], PixelRange],
) -> list[PixelRange | None]:
    """Return each array's range, which those of one type share. ``None`` leaves 8 bits alone."""
    ranges: list[PixelRange | None] = [None] * len(stacks)
    # Splits that were saved with different types have different whites.
    kinds = [(each.dtype.kind == "f", each.dtype == np.uint8) for each in stacks]
    for kind in set(kinds):
        alike, is_8_bit = [k for k, each in enumerate(kinds) if each == kind], kind[1]
        if stated and is_8_bit:
            continue
        shared = stated or range_of([stacks[k] for k in alike])
        for k in alike:
            ranges[k] = None if is_8_bit and shared == (0, 255) else shared
    return ranges


def white_of(stacks: Sequence[NDArray[Any]], low: float, top: float, fractions: bool) -> int:
    """Return the first usual white that fits, or refuse values that look normalised."""
    slack = OVERSHOOT if stacks[0].dtype.kind == "f" else 1
    white = next((limit for limit in USUAL_WHITES if top <= limit * slack), None)
    too_coarse = white == 255 and top < 16 and fractions
    if white is None or too_coarse or not low >= (1 - slack) / 2 * top:
        raise ValueError(
            f"its pixels run from {low:g} to {top:g}; save them from 0 to 1, 255 or 65535, "
            f"without normalising them, or set pixel-range. {OWN_APP}"
        )
    return white


def levels_of_each(stacks: Sequence[NDArray[Any]]) -> list[Levels]:
    """Return the levels of images from all over the arrays, and the arrays' extremes."""
    some = (image for stack in stacks for image in stack[:: 1 + len(stack) // IMAGES_SAMPLED])
    return [*map(levels_of, some), np.array(summary_of(stacks)[:2])]


def summary_of(stacks: Sequence[NDArray[Any]]) -> tuple[float, float, bool]:
    """Return the least and the greatest value, and whether any is a fraction."""
    ranges, fractions = [], False
    for chunk in (chunk for stack in stacks for chunk in chunks(stack)):
        ranges.append((float(chunk.min()), float(chunk.max())))
        if not np.isfinite(ranges[-1]).all():
            raise ValueError("its pixels include NaN or infinity")
        fractions = fractions or (chunk.dtype.kind == "f" and bool((chunk % 1).any()))
    return float(np.min(ranges)), float(np.max(ranges)), fractions

"""Telling whether an array holds images, and on which scale."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedflower.data.dataset import PixelRange
from fedflower.data.files.images import MAX_PIXELS
from fedflower.data.files.scale import joined, range_for, usual_white
from fedflower.data.stored import chunks

LEAST_SIDE, MOST_STRETCH = 4, 4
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


def ranges_of(stacks: Sequence[NDArray[Any]], stated: PixelRange | None) -> list[PixelRange | None]:
    """Return the one range that all the arrays share. ``None`` leaves 8 bits as they are."""
    if stated:
        return [None if each.dtype == np.uint8 else stated for each in stacks]
    own: list[PixelRange | None] = [None] * len(stacks)
    # Splits that were saved with different types have different whites.
    for kind in {(each.dtype.kind == "f", each.dtype == np.uint8) for each in stacks}:
        alike = [
            k for k, s in enumerate(stacks) if (s.dtype.kind == "f", s.dtype == np.uint8) == kind
        ]
        low, top, fractions = summary_of([stacks[k] for k in alike])
        try:
            white = usual_white(low, top, floats=kind[0], fractions=fractions)
        except ValueError as error:
            raise ValueError(f"{error}. {OWN_APP}") from None
        for k in alike:
            own[k] = range_for(0, min(top, white)) if white > 255 else (0, white)
    return [
        None if r == (0, 255) and s.dtype == np.uint8 else r
        for r, s in zip(own, stacks, strict=True)
    ]


def summary_of(stacks: Sequence[NDArray[Any]]) -> tuple[float, float, bool]:
    """Return the least and the greatest value, and whether any is a fraction."""
    ranges, fractions = [], False
    for chunk in (chunk for stack in stacks for chunk in chunks(stack)):
        ranges.append((float(chunk.min()), float(chunk.max())))
        if not np.isfinite(ranges[-1]).all():
            raise ValueError("its pixels include NaN or infinity")
        fractions = fractions or (chunk.dtype.kind == "f" and bool((chunk % 1).any()))
    return *joined(ranges), fractions

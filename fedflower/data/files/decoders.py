"""Decoding a folder's files or an ``.npz``'s arrays, to one shape and on one scale."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedflower.data.dataset import PixelRange, Shape
from fedflower.data.files import image_arrays, images
from fedflower.data.files.arrays import unpacked, wrap_errors
from fedflower.data.files.cache import Decoding, Earlier
from fedflower.data.files.images import Picture
from fedflower.data.files.parallel import each_of
from fedflower.data.files.reader import Reader
from fedflower.data.files.reading import Reading
from fedflower.data.files.scale import Levels, scaled
from fedflower.errors import InputError

DEFAULT_SIDE, LARGEST_KEPT_SIDE = 32, 64


@dataclass(frozen=True)
class FileDecoder:
    """Decodes image files on all cores."""

    paths: Sequence[Path]
    reading: Reading
    reader: Reader

    def files(self) -> Sequence[Path]:
        """Return the images."""
        return self.paths

    def decoding(self, scratch: Path, earlier: Earlier) -> Decoding:
        """Find the shape and the scale that suit all the files, and then decode them."""
        reading, reader = self.reading, self.reader
        shapes, deep = survey(self.paths, reader)
        shape = _common_shape(shapes, reading)
        pixel_range = reading.pixel_range or (reader.range_of(deep, reading) if deep else None)

        def decode(row: int) -> Picture:
            known = earlier(row, shape, pixel_range)
            return known or reader.read(self.paths[row], shape, reading.resize, pixel_range)

        decoded = each_of(decode, range(len(self.paths)), "Decoding")
        return Decoding(len(self.paths), shape, decoded, pixel_range, _clipped(deep, pixel_range))

    def is_readable(self, row: int) -> bool:
        """Tell whether a file that could not be read now can."""
        [result] = each_of(
            lambda path: self.reader.read(path, (1, 1, 1), pixel_range=(0, 1)), [self.paths[row]]
        )
        return not isinstance(result, InputError)


@dataclass(frozen=True)
class ArrayDecoder:
    """Decodes the arrays ``keys`` of an ``.npz``. They are unpacked to disk, not into memory."""

    path: Path
    keys: Sequence[str]
    reading: Reading
    reader: Reader

    def files(self) -> Sequence[Path]:
        """Return the archive."""
        return [self.path]

    def decoding(self, scratch: Path, earlier: Earlier) -> Decoding:
        """Check that the arrays hold images, and decode them."""
        reading = self.reading
        with wrap_errors(self.path):
            given = unpacked(self.path, self.keys, scratch)
            stacks = [image_arrays.channels_last(key, array) for key, array in given.items()]
            ranges, notes = self.reader.ranges_of_arrays(given, stacks, reading)
        shapes = {(3 if each.shape[3] > 2 else 1, each.shape[1], each.shape[2]) for each in stacks}
        shape, total = _common_shape(shapes, reading), sum(map(len, stacks))
        decoded = self._each(zip(stacks, ranges, strict=True), shape)
        # Files are often 8-bit where an array of the same images is not.
        deep = reading.pixel_range or next(
            (each for each in ranges if each not in (None, (0, 1), (0, 255))), None
        )
        return Decoding(total, shape, decoded, deep, notes)

    def is_readable(self, row: int) -> bool:
        """Return true: an array is read whole or not at all."""
        return True

    def _each(
        self, stacks: Iterable[tuple[NDArray[Any], PixelRange | None]], shape: Shape
    ) -> Iterator[Picture]:
        for stack, pixel_range in stacks:
            for values in stack:
                key = images.content_key(values)
                pixels = scaled(values, pixel_range) if pixel_range else values
                if pixels.shape == (*shape[1:], shape[0]):
                    yield Picture(pixels.transpose(2, 0, 1), key)  # ten times as fast as Pillow
                    continue
                image = Image.fromarray(pixels if pixels.shape[2] > 1 else pixels[..., 0])
                yield Picture(images.fit(image, shape, self.reading.resize), key)


def survey(paths: Sequence[Path], reader: Reader) -> tuple[set[Shape], list[Levels]]:
    """Return the shapes of the readable files, and the levels of those with more than 8 bits."""
    shapes, deep = set(), []
    for probe in each_of(reader.probe, paths, "Checking"):
        if isinstance(probe, images.Probe):
            shapes.add(probe.shape)
            if probe.levels is not None:
                deep.append(probe.levels)
    return shapes, deep


def _common_shape(shapes: set[Shape], reading: Reading) -> Shape:
    """Return colour if any image has it, and the images' own size if it is one and small."""
    if reading.shape:
        return reading.shape
    channels, sizes = max((each[0] for each in shapes), default=1), {each[1:] for each in shapes}
    side = reading.image_size
    if side is None and len(sizes) == 1 and max(size := sizes.pop()) <= LARGEST_KEPT_SIDE:
        return channels, *size
    return channels, side or DEFAULT_SIDE, side or DEFAULT_SIDE


def _clipped(deep: list[Levels], used: PixelRange | None) -> list[str]:
    found = np.concatenate([[], *deep])
    if not (len(found) and used) or used[0] <= found.min() <= found.max() <= used[1]:
        return []
    return [
        f"pixels from {found.min():g} to {found.max():g} are clipped to {used[0]:g} and {used[1]:g}"
    ]

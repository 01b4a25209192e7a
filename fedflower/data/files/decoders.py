"""Decoding a folder's files or an ``.npz``'s arrays, to one shape and on one scale."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedflower.data.dataset import Images, PixelRange, Shape
from fedflower.data.files import image_arrays, images, reader_1
from fedflower.data.files.arrays import unpacked, wrap_errors
from fedflower.data.files.cache import Decoding, Earlier
from fedflower.data.files.parallel import each_of
from fedflower.data.files.reading import Reading
from fedflower.data.files.scale import Scale, joined, range_for, scale_from
from fedflower.errors import InputError

DEFAULT_SIDE, LARGEST_KEPT_SIDE = 32, 64


def file_scale(pixel_range: PixelRange | None, data_reader: int) -> Scale:
    """Return what brings an image file of more than 8 bits to 8."""
    return reader_1.scale_alone if data_reader == 1 else scale_from(pixel_range)


@dataclass(frozen=True)
class FileDecoder:
    """Decodes image files on all cores."""

    paths: Sequence[Path]
    reading: Reading

    def files(self) -> Sequence[Path]:
        """Return the images."""
        return self.paths

    def decoding(self, scratch: Path, earlier: Earlier) -> Decoding:
        """Find the shape and the scale that suit all the files, and then decode them."""
        reading, is_first = self.reading, self.reading.data_reader == 1
        turned = reader_1.is_on_its_side if is_first else images.is_on_its_side
        probes = each_of(functools.partial(images.probe, turned=turned), self.paths, "Checking")
        found = {each for each in probes if isinstance(each, images.Probe)}
        shape = _common_shape({each.shape for each in found}, reading)
        deep = [each.extremes for each in found if each.extremes and not is_first]
        pixel_range = reading.pixel_range or (range_for(*joined(deep)) if deep else None)
        scale = file_scale(pixel_range, reading.data_reader)

        def decode(row: int) -> Images:
            if (known := earlier(row, shape, pixel_range)) is not None:
                return known
            return images.read(self.paths[row], shape, reading.resize, scale, mapped=is_first)

        decoded = each_of(decode, range(len(self.paths)), "Decoding")
        return Decoding(len(self.paths), shape, decoded, pixel_range, _clipped(deep, pixel_range))

    def is_readable(self, row: int) -> bool:
        """Tell whether a file that could not be read now can."""
        scale = file_scale(self.reading.pixel_range or (0, 1), self.reading.data_reader)
        [result] = each_of(lambda p: images.read(p, (1, 1, 1), scale=scale), [self.paths[row]], "")
        return not isinstance(result, InputError)


@dataclass(frozen=True)
class ArrayDecoder:
    """Decodes the arrays ``keys`` of an ``.npz``. They are unpacked to disk, not into memory."""

    path: Path
    keys: Sequence[str]
    reading: Reading

    def files(self) -> Sequence[Path]:
        """Return the archive."""
        return [self.path]

    def decoding(self, scratch: Path, earlier: Earlier) -> Decoding:
        """Check that the arrays hold images, and decode them."""
        reading, ranges = self.reading, list[PixelRange | None]()
        with wrap_errors(self.path):
            given = unpacked(self.path, self.keys, scratch)
            stacks = [image_arrays.channels_last(key, array) for key, array in given.items()]
            if reading.data_reader == 1:
                ranges, notes = [*map(reader_1.range_of_array, stacks)], []
            else:
                notes = image_arrays.require_images(given, stacks, reading.pixel_range)
                ranges = image_arrays.ranges_of(stacks, reading.pixel_range)
        shapes = {(3 if each.shape[3] > 2 else 1, each.shape[1], each.shape[2]) for each in stacks}
        shape, total = _common_shape(shapes, reading), sum(map(len, stacks))
        decoded = self._each(zip(stacks, ranges, strict=True), shape)
        # Files are often 8-bit where an array of the same images is not.
        deep = reading.pixel_range or next(
            (each for each in ranges if each and each[1] > 255), None
        )
        return Decoding(total, shape, decoded, deep, notes)

    def is_readable(self, row: int) -> bool:
        """Return true: an array is read whole or not at all."""
        return True

    def _each(
        self, stacks: Iterable[tuple[NDArray[Any], PixelRange | None]], shape: Shape
    ) -> Iterator[Images]:
        for stack, pixel_range in stacks:
            for pixels in map(scale_from(pixel_range), stack) if pixel_range else stack:
                if pixels.dtype == np.uint8 and pixels.shape == (*shape[1:], shape[0]):
                    yield pixels.transpose(2, 0, 1)  # as Pillow would, in a tenth of the time
                    continue
                image = Image.fromarray(pixels if pixels.shape[2] > 1 else pixels[..., 0])
                yield images.fit(image, shape, self.reading.resize)


def _common_shape(shapes: set[Shape], reading: Reading) -> Shape:
    """Return colour if any image has it, and the images' own size if it is one and small."""
    if reading.shape:
        return reading.shape
    channels, sizes = max((each[0] for each in shapes), default=1), {each[1:] for each in shapes}
    side = reading.image_size
    if side is None and len(sizes) == 1 and max(size := sizes.pop()) <= LARGEST_KEPT_SIDE:
        return channels, *size
    return channels, side or DEFAULT_SIDE, side or DEFAULT_SIDE


def _clipped(found: list[PixelRange], used: PixelRange | None) -> list[str]:
    if not (found and used) or joined([*found, used]) == used:
        return []
    return ["pixels from {:g} to {:g} are clipped to {:g} and {:g}".format(*joined(found), *used)]

"""Turning an image file, as people save them, into 8-bit pixels of one shape."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fedflower.data.dataset import Images, Shape
from fedflower.errors import InputError

# Formats that Pillow decodes by itself. Some others would start an outside program.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
    | {".ppm", ".pgm", ".pbm", ".pnm"}
)
Resize = Literal["stretch", "crop", "pad"]
RESIZERS: dict[Resize, Callable[..., Image.Image]] = {
    "stretch": Image.Image.resize,
    "crop": ImageOps.fit,
    "pad": ImageOps.pad,
}
MAX_PIXELS = 80_000_000
GREY_MODES = ("1", "L", "LA", "La", "I", "F", "I;16", "I;16B", "I;16L", "I;16N")


def probe(path: Path) -> Shape:
    """Return an image's channels (1 or 3) and upright size, from its header alone."""
    with _opened(path) as image:
        width, height = image.size
        if image.format != "PNG" and image.getexif().get(ExifTags.Base.Orientation) in range(5, 9):
            width, height = height, width
        return 1 if image.mode in GREY_MODES else 3, height, width


def read(path: Path, shape: Shape, resize: Resize = "stretch") -> Images:
    """Decode an image, turn it upright and bring it to the shape."""
    with _opened(path) as image:
        side = 2 * max(shape[1:])
        image.draft(None, (side, side))  # a large JPEG decodes several times faster at 1/8
        ImageOps.exif_transpose(image, in_place=True)
        return fit(image, shape, resize)


def fit(image: Image.Image, shape: Shape, resize: Resize = "stretch") -> Images:
    """Return (channels, height, width) pixels of 8 bits, with any transparency on white."""
    channels, height, width = shape
    if image.mode in ("F", "I"):
        image = Image.fromarray(to_bytes(np.asarray(image)))
    elif image.mode.startswith("I"):  # Pillow's own conversion would clip 16 bits to white
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    pixels = np.asarray(RESIZERS[resize](image, (width, height), Image.Resampling.BILINEAR))
    return pixels.reshape(height, width, channels).transpose(2, 0, 1)


def to_bytes(values: np.typing.NDArray[np.number]) -> Images:
    """Scale values to 8 bits, taking for white the first of 1, 255 and 65535 that fits.

    Resizing leaves floats a little beyond their range, so that much is clipped.
    """
    low, top = float(values.min()), float(values.max())
    slack = 1.25 if values.dtype.kind == "f" else 1
    white = next((limit for limit in (1, 255, 65535) if top <= limit * slack), None)
    too_coarse = white == 255 and top < 16 and (values % 1).any()
    if white is None or too_coarse or not low >= (1 - slack) / 2 * top:
        raise ValueError(
            f"its pixels run from {low:g} to {top:g}; save them from 0 to 1, 255 or 65535, "
            "without normalising them"
        )
    if white == 255 and values.dtype.kind != "f":
        return values.astype(np.uint8, copy=False)
    return np.round(values * np.float32(255 / white)).clip(0, 255).astype(np.uint8)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{path}: it has over {MAX_PIXELS:,} pixels; scale it down.") from None
    except UnidentifiedImageError:
        raise InputError(f"{path}: it is damaged, or none of {', '.join(FORMATS)}.") from None
    except Exception as error:  # decoders raise anything from OSError to SyntaxError
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}.") from None

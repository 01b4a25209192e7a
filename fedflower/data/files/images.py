"""Turning an image file, as people save them, into 8-bit pixels of one shape."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fedflower.data.dataset import Images, PixelRange, Shape
from fedflower.data.files.reading import Resize
from fedflower.data.files.scale import Scale, extremes, scale_from
from fedflower.errors import InputError

# Formats that Pillow and its plug-ins decode by themselves. Some others would start a program.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "HEIF")
HEIF_SUFFIXES = frozenset({".heic", ".heif", ".hif", ".avif"})
SUFFIXES = HEIF_SUFFIXES | {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp"}
SUFFIXES |= {".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"}
RESIZERS: dict[Resize, Callable[..., Image.Image]] = {
    "stretch": Image.Image.resize,
    "crop": ImageOps.fit,
    "pad": ImageOps.pad,
}
MAX_PIXELS = 80_000_000
DEEP_MODES = ("I", "F", "I;16", "I;16B", "I;16L", "I;16N")
GREY_MODES = ("1", "L", "LA", "La", *DEEP_MODES)

# However many cores decode, they hold one very large image at a time.
LARGE_PIXELS, _ONE_LARGE = 25_000_000, threading.Lock()


class Probe(NamedTuple):
    """An image's channels (1 or 3) and upright size; and its extremes, if it has over 8 bits."""

    shape: Shape
    extremes: PixelRange | None = None


def is_on_its_side(image: Image.Image) -> bool:
    """Tell whether ``image.size`` lists the upright height first. Pillow turns a TIFF itself."""
    if image.format == "TIFF" or (image.format == "PNG" and "exif" not in image.info):
        return False  # looking further into a PNG would decode it
    return image.getexif().get(ExifTags.Base.Orientation) in range(5, 9)


def probe(path: Path, turned: Callable[[Image.Image], bool] = is_on_its_side) -> Probe:
    """Read an image's header, and its pixels only if it has more than 8 bits."""
    with _opened(path) as image:
        width, height = image.size[::-1] if turned(image) else image.size
        shape = 1 if image.mode in GREY_MODES else 3, height, width
        if image.mode not in DEEP_MODES:
            return Probe(shape)
        with _room_for(image):
            return Probe(shape, extremes(np.asarray(image)))


def read(
    path: Path,
    shape: Shape,
    resize: Resize = "stretch",
    scale: Scale | None = None,
    *,
    mapped: bool = False,
) -> Images:
    """Decode an image, turn it upright and bring it to the shape.

    ``mapped`` lets Pillow map the file, by which it scrambles an uncompressed TIFF on its side.
    """
    with _opened(path, mapped) as image:
        if image.format != "HEIF":  # whose draft would be the thumbnail
            side = 2 * max(shape[1:])
            image.draft(None, (side, side))  # a large JPEG decodes several times faster at 1/8
        with _room_for(image):
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode in DEEP_MODES:  # Pillow's own conversion would clip them to white
                image = Image.fromarray((scale or scale_from(None))(np.asarray(image)))
            return fit(image, shape, resize)


def fit(image: Image.Image, shape: Shape, resize: Resize = "stretch") -> Images:
    """Return an 8-bit image as (channels, height, width), with any transparency on white."""
    channels, height, width = shape
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    pixels = np.asarray(RESIZERS[resize](image, (width, height), Image.Resampling.BILINEAR))
    return pixels.reshape(height, width, channels).transpose(2, 0, 1)


def _room_for(image: Image.Image) -> contextlib.AbstractContextManager[object]:
    return _ONE_LARGE if image.width * image.height > LARGE_PIXELS else contextlib.nullcontext()


@contextlib.contextmanager
def _opened(path: Path, mapped: bool = False) -> Iterator[Image.Image]:
    try:
        with (
            Path(path).open("rb") as file,
            Image.open(path if mapped else file, formats=_formats()) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{path}: it has over {MAX_PIXELS:,} pixels; scale it down.") from None
    except UnidentifiedImageError:
        raise InputError(f"{path}: it is damaged, or none of {', '.join(FORMATS)}.") from None
    except Exception as error:  # decoders raise anything from OSError to SyntaxError
        cause = " ".join(str(getattr(error, "strerror", None) or error).split()).rstrip(".")
        raise InputError(f"{path}: {cause}.") from None


@functools.cache
def _formats() -> tuple[str, ...]:
    """Load the plug-ins on first use: the named data sets do without them."""
    import pi_heif

    Image.init()
    if "HEIF" not in Image.OPEN:
        pi_heif.register_heif_opener()
    return tuple(name for name in FORMATS if name in Image.OPEN)

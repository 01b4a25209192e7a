"""Turning an image file, as people save them, into 8-bit pixels of one shape."""

import contextlib
import functools
import io
import re
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps, UnidentifiedImageError

from fedflower.data.dataset import Images, PixelRange, Shape, key_of
from fedflower.data.files.reading import Resize
from fedflower.data.files.scale import Levels, levels_of, nominal_range, scaled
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
DRAFT_FACTOR = 2  # a JPEG is decoded at no less than this many times the longer side wanted
START_OF_SCAN, END_OF_IMAGE = b"\xda", b"\xff\xd9"
DEEP_MODES = ("I", "F", "I;16", "I;16B", "I;16L", "I;16N")
DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")
GREY_MODES = ("1", "L", "LA", "La", *DEEP_MODES)

# However many cores decode, they hold one very large image at a time.
LARGE_PIXELS, _ONE_LARGE = 25_000_000, threading.Lock()


class Probe(NamedTuple):
    """An image's channels (1 or 3) and upright size; and its levels, if it has over 8 bits."""

    shape: Shape
    levels: Levels | None


class Picture(NamedTuple):
    """Decoded pixels, and a key of the image's content that no setting or metadata changes."""

    pixels: Images
    key: int


class ImageReader:
    """Decodes image files. The readers of released runs replace some of its steps."""

    maps_files, applies_profiles = False, True

    def probe(self, path: Path) -> Probe:
        """Read an image's header, and its pixels only if it has more than 8 bits."""
        with _opened(path) as image, _room_for(image, self.is_deep(image)):
            width, height = image.size[::-1] if self.is_on_its_side(image) else image.size
            shape = 1 if image.mode in GREY_MODES else 3, height, width
            return Probe(shape, levels_of(_values(image, path)) if self.is_deep(image) else None)

    def read(
        self,
        path: Path,
        shape: Shape,
        resize: Resize = "stretch",
        pixel_range: PixelRange | None = None,
    ) -> Picture:
        """Decode an image, turn it upright and bring it to the shape."""
        with _opened(path, self.maps_files) as image:
            is_jpeg, profile = image.format in ("JPEG", "MPO"), image.info.get("icc_profile")
            if is_jpeg:
                side = DRAFT_FACTOR * max(shape[1:])
                image.draft(None, (side, side))  # it decodes several times faster at 1/8
            with _room_for(image):
                if self.is_deep(image):  # Pillow's own conversion would clip it to white
                    values = _values(image, path)
                    shown = Image.fromarray(self.scaled(values, pixel_range))
                    if image.mode == "RGBA":
                        shown.putalpha(image.getchannel("A"))
                    key = content_key(values)
                else:
                    ImageOps.exif_transpose(image, in_place=True)
                    shown = image
                    key = _jpeg_key(path) if is_jpeg else content_key(_colours(image))
                if profile and self.applies_profiles:
                    shown = _in_srgb(shown, profile)
                return Picture(fit(shown, shape, resize), key)

    def is_on_its_side(self, image: Image.Image) -> bool:
        """Tell whether ``image.size`` lists the upright height first. Pillow turns a TIFF."""
        if image.format == "TIFF" or (image.format == "PNG" and "exif" not in image.info):
            return False  # looking further into a PNG would decode it
        return image.getexif().get(ExifTags.Base.Orientation) in range(5, 9)

    def is_deep(self, image: ImageFile.ImageFile) -> bool:
        """Tell whether an image that is not yet loaded has more than 8 bits."""
        return image.mode in DEEP_MODES or any(DEEP_COLOUR.search(str(t.args)) for t in image.tile)

    def scaled(self, values: NDArray[Any], pixel_range: PixelRange | None) -> Images:
        """Bring an image of more than 8 bits to 8."""
        return scaled(values, pixel_range or nominal_range([levels_of(values)]))


def content_key(values: NDArray[Any]) -> int:
    """Return the key of upright pixels of shape (height, width) or (height, width, channels)."""
    if values.dtype != np.uint8:
        with np.errstate(over="ignore"):
            values = values.astype("<f4")
    return key_of(str(values.shape[:2]).encode(), values.tobytes())


def fit(image: Image.Image, shape: Shape, resize: Resize = "stretch") -> Images:
    """Return an 8-bit image as (channels, height, width), with any transparency on white."""
    channels, height, width = shape
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    pixels = np.asarray(RESIZERS[resize](image, (width, height), Image.Resampling.BILINEAR))
    return pixels.reshape(height, width, channels).transpose(2, 0, 1)


def _colours(image: Image.Image) -> Images:
    return np.asarray(image if image.mode in ("L", "RGB", "RGBA") else image.convert("RGB"))


def _jpeg_key(path: Path) -> int:
    """Return the key of a JPEG's compressed pixels, since it is seldom decoded at full size."""
    content, start = Path(path).read_bytes(), 2
    while content[start : start + 1] == b"\xff" and content[start + 1 : start + 2] != START_OF_SCAN:
        start += 2 + int.from_bytes(content[start + 2 : start + 4])
    return key_of(content[start:].partition(END_OF_IMAGE)[0] or content)


def _values(image: ImageFile.ImageFile, path: Path) -> NDArray[Any]:
    """Return the upright values of an image of more than 8 bits, without any alpha channel."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode in DEEP_MODES:
        return np.asarray(image)
    # Of 16-bit colour, Pillow keeps the upper bytes. With the byte order swapped, it has the lower.
    with _opened(path) as lower:
        lower.tile = [tile._replace(args=_swapped(tile.args)) for tile in lower.tile]
        ImageOps.exif_transpose(lower, in_place=True)
        return np.asarray(np.asarray(image, np.uint16) << 8 | np.asarray(lower))[..., :3]


def _swapped(arguments: Any) -> Any:
    """Return a decoder's arguments, of which the first names the byte order, with the other one."""
    if not isinstance(arguments, str):
        return _swapped(arguments[0]), *arguments[1:]
    order = sys.byteorder[0].upper() if arguments[-1] == "N" else arguments[-1]
    return arguments[:-1] + ("L" if order == "B" else "B")


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """Apply an embedded colour profile. A damaged one is ignored, as viewers ignore it."""
    mode = image.mode if image.mode == "CMYK" else "L" if image.mode in GREY_MODES else "RGB"
    if not (transform := _to_srgb(profile, mode)):
        return image
    if image.has_transparency_data:
        image = image.convert("RGBA")
    converted = transform.apply(image.convert(mode))
    if image.mode == "RGBA":
        converted.putalpha(image.getchannel("A"))
    return converted


@functools.lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    with contextlib.suppress(OSError, ImageCms.PyCMSError):
        stated = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not (stated.profile.profile_description or "").startswith("sRGB IEC"):
            shared = ImageCms.Flags.NOCACHE  # by threads
            return ImageCms.buildTransform(
                stated, ImageCms.createProfile("sRGB"), mode, "RGB", flags=shared
            )
    return None


def _room_for(image: Image.Image, decoded: bool = True) -> contextlib.AbstractContextManager[Any]:
    is_large = decoded and image.width * image.height > LARGE_PIXELS
    return _ONE_LARGE if is_large else contextlib.nullcontext()


@contextlib.contextmanager
def _opened(path: Path, mapped: bool = False) -> Iterator[ImageFile.ImageFile]:
    try:
        if not stat.S_ISREG(Path(path).stat().st_mode):  # a pipe would be waited on for ever
            raise ValueError("it is no regular file")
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

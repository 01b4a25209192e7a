import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from fedflower import InputError
from fedflower.data.files.images import ImageReader

READER = ImageReader()


def read(*arguments):
    return READER.read(*arguments).pixels


def saved(image, path, **options):
    image.save(path, **options)
    return path


def palette_with_a_clear_colour():
    image = Image.new("P", (4, 4), 0)
    image.info["transparency"] = 0
    return image


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.png", Image.new("L", (5, 9), 77), (77, 77, 77)),
        ("bit.bmp", Image.new("1", (4, 4), 1), (255, 255, 255)),
        ("deep.png", Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)), (100, 100, 100)),
        ("deep.tif", Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)), (100, 100, 100)),
        ("float.tif", Image.new("F", (4, 4), 0.2), (51, 51, 51)),
        ("clear.png", Image.new("RGBA", (4, 4), (0, 0, 0, 0)), (255, 255, 255)),
        ("half.png", Image.new("RGBA", (4, 4), (255, 0, 0, 128)), (255, 127, 127)),
        ("grey-clear.png", Image.new("LA", (4, 4), (0, 0)), (255, 255, 255)),
        ("palette.png", palette_with_a_clear_colour(), (255, 255, 255)),
        ("print.jpg", Image.new("CMYK", (99, 99), (0, 255, 255, 0)), (255, 0, 0)),
        ("photo.webp", Image.new("RGB", (4, 4), (0, 0, 255)), (0, 0, 255)),
    ],
)
def test_every_mode_keeps_its_colour(tmp_path, name, image, colour):
    pixels = read(saved(image, tmp_path / name), (3, 8, 8))
    assert (pixels.shape, pixels.dtype) == ((3, 8, 8), np.uint8)
    np.testing.assert_allclose(pixels[:, 4, 4], colour, atol=2)


@pytest.mark.parametrize("name", ["a.jpg", "a.tif", "a.png", "a.webp", "a.avif", "a.heic"])
def test_a_photo_is_turned_upright(tmp_path, name):
    pillow_heif.register_heif_opener()
    upright = np.zeros((32, 16), np.uint8)
    upright[:16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    path = saved(Image.fromarray(np.rot90(upright)), tmp_path / name, exif=exif.tobytes())
    assert READER.probe(path).shape[1:] == (32, 16)
    np.testing.assert_allclose(read(path, (1, 32, 16))[0], upright, atol=12)


def test_content_decides_the_format(tmp_path):
    path = saved(Image.new("L", (4, 4), 9), tmp_path / "really-png.jpg", format="PNG")
    assert read(path, (1, 2, 2)).tolist() == [[[9, 9], [9, 9]]]


@pytest.mark.parametrize("side", [9_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    path = saved(Image.new("L", (1, 1)), tmp_path / "huge.png")
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"huge\.png: it has over 80,000,000 pixels"):
        READER.probe(path)

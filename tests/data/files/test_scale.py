"""Images of more than 8 bits, and colour profiles."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedflower import InputError
from fedflower.cli.main import main
from fedflower.data.files.images import ImageReader
from fedflower.data.files.reading import Reading
from fedflower.data.files.user_data import load_share, load_user_data
from tests.data.samples import display_p3, noise
from tests.helpers import tiny_run

RAMP = np.linspace(0, 1, 256).reshape(16, 16)
ALL = Reading(fraction_test=0)


def ramps(low, top, dtype):
    return np.stack([np.roll(low + RAMP * (top - low), k, axis=1) for k in range(8)]).astype(dtype)


def as_folder(stack, name="d"):
    for k, values in enumerate(stack):
        Path(name, "ab"[k % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(values).save(f"{name}/{'ab'[k % 2]}/{k}.tif")
    return Path(name).absolute()


def as_archive(stack):
    np.savez("d.npz", x=stack, y=np.arange(len(stack)) % 2)
    return Path("d.npz").absolute()


def fewest_levels(dataset):
    return min(len(np.unique(image)) for image in dataset.train.images)


@pytest.mark.parametrize("saved", [as_folder, as_archive])
@pytest.mark.parametrize(
    ("low", "top", "dtype", "markers", "expected"),
    [
        (0, 1, "float32", [-9999], (0, 1)),
        (0, 1, "float32", [9999], (0, 1)),
        (0, 100 * 9, "float32", [-3.4e38, -9999], (0, 900)),
        (0, 1, "float32", [-9999, 9.97e36], (0, 1)),
        (0, 4000, "uint16", [65535], (0, 4000)),
        (31768, 33768, "uint16", [], (31768, 33768)),
        (31768, 33768, "uint16", [0], (31768, 33768)),
        (330, 340, "float32", [], (330, 340)),
        (200, 210, "float32", [], (200, 210)),
        (0, 1 / 128, "float32", [], (0, 1 / 128)),
    ],
)
@pytest.mark.parametrize("area", [np.s_[0, 0, :], np.s_[:, :4, :]], ids=["rare", "everywhere"])
def test_markers_and_offsets_cost_no_contrast(saved, low, top, dtype, markers, expected, area):
    stack = ramps(low, top, dtype)
    for column, marker in enumerate(markers):
        stack[area][..., column] = marker
    dataset = load_user_data(saved(stack), ALL)
    assert fewest_levels(dataset) > 240
    assert dataset.pixel_range == (None if saved is as_archive and top == 1 else expected)


def test_dark_8_bit_images_that_were_saved_as_floats_stay_as_dark():
    dark = noise(8, 16, 16) // 10
    dataset = load_user_data(as_archive((dark / 255).astype("float32")), ALL)
    np.testing.assert_array_equal(dataset.train.images[:][:, 0], dark)


def test_a_tile_of_nothing_but_markers_is_black():
    stack = ramps(0, 1, "float32")
    stack[0] = -9999
    dataset = load_user_data(as_folder(stack), ALL)
    assert (dataset.pixel_range, dataset.train.images[0].max()) == ((0, 1), 0)


def test_many_far_values_are_asked_about():
    stack = ramps(100, 120, "float32")
    stack[:, 0, 0] = -9999 / np.arange(1, 9)  # as where a marker was interpolated
    with pytest.raises(InputError, match=r"few grey levels.*--pixel-range=-9999/120"):
        load_user_data(root := as_folder(stack), ALL)
    assert fewest_levels(load_user_data(root, Reading(pixel_range=(100, 120)))) > 240


def test_a_model_of_8_bit_images_reads_deeper_files_by_their_bit_depth(capsys):
    plain = noise(8, 16, 16)
    run = tiny_run(dataset=as_folder(plain), method="supervised", clients=2, rounds=1, out="a")
    expected = [each.probabilities for each in run.predict("d")]
    for white, dtype in ((4095, "uint16"), (65535, "uint16"), (255, "uint16"), (1, "float32")):
        values = plain / 255 * white
        root = as_folder((values if white == 1 else values.round()).astype(dtype), str(white))
        assert [each.probabilities for each in run.predict(root)] == expected
        share = load_share(root, Reading(classes=("a", "b"), shape=(1, 16, 16)), 0)
        assert share.pixel_range == (0, white)
    for name, values in (("ten", plain.astype("uint16") * 4), ("ct", plain + np.uint16(32768))):
        with pytest.raises(InputError, match="--pixel-range"):
            run.predict(as_folder(values, name))
    assert [each.probabilities for each in run.predict("ten", pixel_range="0/1020")] == expected
    main(["predict", "a", "ten", "--pixel-range", "0/1020"])
    assert len(capsys.readouterr().out.splitlines()) == 8


def png_of_16_bits(values):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def tiff_of_16_bits(values, order, packed):
    body = values.astype(f"{order}u2").tobytes()
    body = zlib.compress(body) if packed else body
    tags = {256: 16, 257: 16, 258: 16, 259: 8 if packed else 1, 262: 2, 273: 122, 277: 3, 278: 16}
    tags[279] = len(body)
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, v, 0) for tag, v in tags.items())
    return head + entries + bytes(4) + body


@pytest.mark.parametrize(
    "encoded",
    [
        png_of_16_bits,
        lambda values: png_of_16_bits(np.dstack([values, np.full((16, 16), 65535)])),
        lambda values: tiff_of_16_bits(values, "<", False),
        lambda values: tiff_of_16_bits(values, ">", False),
        lambda values: tiff_of_16_bits(values, ">", True),
    ],
)
def test_colour_of_12_bits_keeps_its_levels(encoded):
    plain = noise(16, 16, 3)
    Path("a.png").write_bytes(encoded((plain / 255 * 4095).round()))
    picture = ImageReader().read(Path("a.png"), (3, 16, 16))
    np.testing.assert_array_equal(picture.pixels, plain.transpose(2, 0, 1))


# Display P3's (200, 100, 50) is this in sRGB, by the two standards' matrices.
IN_P3, IN_SRGB = (200, 100, 50), (215, 93, 31)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((f"a.{x}", "RGB") for x in ("jpg", "tif", "webp", "avif")),
        ("a.png", "RGBA"),
        ("a.png", "P"),
    ],
)
def test_a_colour_profile_is_applied(name, mode):
    image = Image.new("RGB", (16, 16), IN_P3)
    image = image.quantize() if mode == "P" else image.convert(mode)
    image.save(name, icc_profile=display_p3(), quality=100)
    pixels = ImageReader().read(Path(name), (3, 4, 4)).pixels
    np.testing.assert_allclose(pixels[:, 2, 2], IN_SRGB, atol=3)


def test_a_profile_keeps_transparency_and_a_damaged_or_misplaced_one_is_ignored():
    for image, profile, colour in (
        (Image.new("RGBA", (4, 4), (*IN_P3, 0)), display_p3(), (255, 255, 255)),
        (Image.new("RGB", (4, 4), IN_P3), display_p3()[:90], IN_P3),
        (Image.new("L", (4, 4), 77), display_p3(), (77, 77, 77)),
    ):
        image.save("a.png", icc_profile=profile)
        assert tuple(ImageReader().read(Path("a.png"), (3, 1, 1)).pixels.ravel()) == colour

"""Formats, scales, copies and damaged files."""

import shutil
import tracemalloc

import numpy as np
import pillow_heif
import pytest
from PIL import Image

import fedflower
from fedflower import InputError
from fedflower.config.resolution import resolve
from fedflower.data.files import parallel
from fedflower.data.files.images import ImageReader
from fedflower.data.files.reading import Reading
from fedflower.data.files.user_data import load_user_data
from fedflower.experiment.allocation import allocate
from tests.data.samples import noise, write_tree
from tests.helpers import python, tiny_run

RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def everything(dataset):
    return np.concatenate([dataset.train.images[:], dataset.test.images[:]])


def write_ramps(root, ending, dtype, tops):
    for name, top in zip(("dim", "bright"), tops, strict=True):
        (root / name).mkdir(parents=True)
        for k in range(6):
            ramp = np.roll(RAMP, k, axis=1) * top
            Image.fromarray(ramp.astype(dtype)).save(root / name / f"{k}{ending}")
    return root


def test_heic_and_avif_are_read_without_an_encoder(tmp_path):
    pillow_heif.register_heif_opener()
    for name, colour in (("a.HEIC", "red"), ("b.avif", "blue")):
        Image.new("RGB", (64, 48), colour).save(name)
    code = """if True:
        from fedflower.data.files.images import ImageReader
        print([int(ImageReader().read(f, (3, 1, 1)).pixels.argmax()) for f in ("a.HEIC", "b.avif")])
    """
    assert python(code).strip() == "[0, 2]"
    for file in ("a.HEIC", "b.avif"):
        for k in range(2):
            (tmp_path / "d" / file[0]).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, tmp_path / "d" / file[0] / f"{k}{file}")
    assert load_user_data(tmp_path / "d").classes == ("a", "b")


@pytest.mark.parametrize(
    ("ending", "dtype", "tops"),
    [
        (".tif", "float32", (300, 340)),
        (".tif", "float32", (0.9, 3.0)),
        (".pgm", "uint16", (250, 340)),
        (".png", "uint16", (1600, 4000)),
        (".tif", "int32", (200, 100_000)),
    ],
)
def test_a_set_has_one_scale_that_keeps_its_contrast(tmp_path, ending, dtype, tops):
    dataset = load_user_data(write_ramps(tmp_path / "d", ending, dtype, tops))
    assert dataset.pixel_range == (0, tops[1])
    assert set(everything(dataset).max(axis=(1, 2, 3))) == {round(255 * tops[0] / tops[1]), 255}


def test_negative_and_missing_values_and_a_stated_range(tmp_path):
    root = write_ramps(tmp_path / "d", ".tif", "float32", (-1000, 3000))
    Image.fromarray(np.full((16, 16), np.nan, "float32")).save(root / "dim/gap.tif")
    assert load_user_data(root).pixel_range == (-1000, 3000)
    windowed = load_user_data(root, Reading(pixel_range=(0, 400)))
    assert windowed.notes == ("pixels from -1000 to 3000 are clipped to 0 and 400",)


def test_predict_uses_the_sets_scale(tmp_path):
    root = write_ramps(tmp_path / "d", ".tif", "float32", (170, 340))
    run = tiny_run(dataset=root, method="supervised", clients=2, rounds=1)
    assert run.summary["input"]["range"] == [0, 340]
    Image.fromarray((RAMP.astype("float32") * 127.5).round().astype("uint8")).save("same.png")
    deep, plain = run.predict([root / "dim/0.tif", "same.png"])
    assert deep.probabilities == pytest.approx(plain.probabilities, abs=1e-4)


def test_the_splits_that_we_make_keep_copies_together(tmp_path):
    root = write_tree(tmp_path / "d", "apple", "pear", count=10)
    shutil.copytree(root / "apple", root / "unlabeled")
    for file in [*root.glob("apple/*"), *root.glob("pear/*")]:
        Image.open(file).save(file.with_name(f"{file.stem} (1).bmp"))
    _, dataset, partition = allocate(resolve({"dataset": root, "fraction-validation": 0.25}))
    trained = np.concatenate([partition.server, *partition.clients])
    parts = [dataset.test, dataset.train.take(partition.validation), dataset.train.take(trained)]
    distinct = [{image.tobytes() for image in part.images} for part in parts]
    assert [len(part) for part in parts] == [2 * len(distinct[0]), 2 * len(distinct[1]), 28]
    assert sum(map(len, distinct)) == len(set.union(*distinct)) == 20


def test_damaged_files_are_listed_and_left_out(tmp_path, capsys):
    root = write_tree(tmp_path / "d", "apple", "pear", count=6)
    Image.fromarray(noise(64, 64, 3)).save(cut := root / "apple/cut.jpg")
    cut.write_bytes(cut.read_bytes()[:1500])
    (root / "pear/gone.png").symlink_to("nowhere")
    settings = {"dataset": root, "method": "supervised", "clients": 2, "rounds": 1}
    with pytest.raises(InputError, match=r"(?s)--damaged skip.*cut\.jpg.*gone\.png"):
        tiny_run(**settings)
    run = tiny_run(**settings, damaged="skip")
    assert [each.split(":")[0] for each in run.summary["damaged"]] == [
        str(cut),
        str(root / "pear/gone.png"),
    ]
    assert f"left out {cut}" in capsys.readouterr().err
    assert fedflower.resume(run.path, rounds=2, quiet=True).summary["round"] == 2


def test_a_file_that_could_not_be_read_once_is_tried_again(tmp_path, monkeypatch):
    root, read = write_tree(tmp_path / "d", "apple", "pear"), ImageReader.read

    def flaky(self, path, *more, **options):
        if path.name == "0.png":
            raise InputError(f"{path}: Input/output error.")
        return read(self, path, *more, **options)

    with monkeypatch.context() as patch:
        patch.setattr(ImageReader, "read", flaky)
        assert len(load_user_data(root, Reading(damaged="skip")).damaged) == 2
    assert load_user_data(root).damaged == ()


def test_decoding_is_in_order_and_shows_progress_for_many_files(capsys):
    assert list(parallel.each_of(str, range(99), "Decoding")) == [*map(str, range(99))]
    assert capsys.readouterr().err == ""
    assert list(parallel.each_of(str, range(999), "Decoding")) == [*map(str, range(999))]
    assert capsys.readouterr().err.startswith("Decoding 999 images")


Y, RNG = np.arange(10) % 2, np.random.default_rng(0)


@pytest.mark.parametrize(
    "array",
    [
        RNG.integers(30_000, size=(10, 64)),
        RNG.integers(30_000, size=(10, 64), dtype="uint16"),
        RNG.integers(30_000, size=(10, 16, 16)),
        RNG.integers(200, size=(10, 50)),
        RNG.random((10, 9, 128)),
        RNG.random((10, 128, 9, 1)),
        RNG.normal(size=(10, 20, 20)),
        RNG.random((10, 4)),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_an_array_that_is_no_images_is_refused(tmp_path, array):
    np.savez("a.npz", x=array, y=Y)
    with pytest.raises(InputError, match="run your own Flower app"):
        load_user_data(tmp_path / "a.npz")


def test_a_stated_range_says_that_an_array_holds_images(tmp_path):
    np.savez("a.npz", x=np.full((10, 9, 60), -1) * np.arange(10)[:, None, None], y=Y)
    pixels = everything(load_user_data(tmp_path / "a.npz", Reading(pixel_range=(-9, 0))))
    assert sorted(pixels[:, 0, 0, 0]) == [round(k * 255 / 9) for k in range(10)]


def test_an_npzs_splits_share_a_scale_and_digits_count_its_classes(tmp_path):
    x, labels = (
        np.arange(1, 11, dtype="uint16")[:, None, None] * np.ones((8, 8), "uint16"),
        Y.astype(str),
    )
    np.savez("a.npz", x=x * 100, y=labels, x_test=x * 9, y_test=labels, classes=["oak", "elm"])
    dataset = load_user_data(tmp_path / "a.npz")
    assert (dataset.train.images[1].max(), dataset.test.images[9].max()) == (51, 23)
    assert [dataset.classes[k] for k in dataset.train.labels[:2]] == ["oak", "elm"]


def test_an_npz_is_not_held_in_memory(tmp_path):
    x = np.zeros((1600, 256, 256), bool)  # 100 MiB
    x[np.arange(1600), np.arange(1600) % 256] = True
    np.savez_compressed("a.npz", x=x, y=np.arange(1600) % 2)
    tracemalloc.start()
    try:
        dataset = load_user_data(tmp_path / "a.npz")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (dataset.train.images[0].max() > 0, peak < 2**23) == (True, True)

"""The cache of decoded images: never stale, private, and gone with its source."""

import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedflower import InputError
from fedflower.data.files import cache
from fedflower.data.files.images import ImageReader
from fedflower.data.files.reading import Reading
from fedflower.data.files.user_data import load_share, load_user_data
from fedflower.data.loading import load_dataset
from fedflower.data.stored import StoredImages, digests_of
from fedflower.learning import features
from tests.data.samples import noise, write_tree
from tests.helpers import tiny_run


def stored():
    return sorted(file.stat().st_size // 768 for file in Path(".cache").rglob("images.bytes"))


def test_the_cache_stays_on_disk_and_notices_changed_files(tmp_path, monkeypatch):
    root, read, reads = write_tree(tmp_path / "d", "apple", "pear"), ImageReader.read, []
    monkeypatch.setattr(ImageReader, "read", lambda *a, **k: reads.append(a) or read(*a, **k))
    file = root / "apple/more.bmp"
    Image.new("RGB", (16, 16), "red").save(file)
    first, second = load_user_data(root), load_user_data(root)
    assert (len(reads), first.fingerprint) == (7, second.fingerprint)
    assert isinstance(second.train.images, StoredImages)

    dates = file.stat()
    Image.new("RGB", (16, 16), "maroon").save(file)
    os.utime(file, ns=(dates.st_atime_ns, dates.st_mtime_ns))  # the same size and date
    changed = load_user_data(root).fingerprint
    assert (len(reads), changed == first.fingerprint) == (8, False)
    [pixels] = (tmp_path / ".cache").rglob("images.bytes")
    pixels.write_bytes(b"cut short")
    assert load_user_data(root).fingerprint == changed


def swap(first, second):
    for old, new in ((first, "aside"), (second, first), ("aside", second)):
        Path(old).rename(new)


@pytest.mark.parametrize(
    "change",
    [
        lambda: swap("d/a", "d/b"),
        lambda: swap("d/a/0.bmp", "d/b/0.bmp"),
        lambda: swap("d", "other"),
        lambda: (shutil.rmtree("d/a"), Path("d/a").symlink_to("../other/b")),
    ],
    ids=["folders", "files", "roots", "a link"],
)
def test_files_of_one_size_and_date_that_swap_names_are_told_apart(monkeypatch, change):
    for number, folder in enumerate(("d/a", "d/b", "other/a", "other/b")):
        Path(folder).mkdir(parents=True)
        for k in range(3):
            Image.fromarray(noise(8, 8, seed=10 * number + k)).save(f"{folder}/{k}.bmp")
    real = Path.stat

    def within_one_tick(path, **options):
        return os.stat_result(real(path, **options)[:10], {"st_mtime_ns": 1, "st_ctime_ns": 1})

    with monkeypatch.context() as patch:
        patch.setattr(Path, "stat", within_one_tick)
        before = load_user_data(Path("d").absolute()).fingerprint
        change()
        cached = load_user_data(Path("d").absolute()).fingerprint
    shutil.rmtree(".cache")
    assert before != cached == load_user_data(Path("d").absolute()).fingerprint


def test_the_cache_and_the_run_folder_are_private_whatever_the_umask(tmp_path):
    root, umask = write_tree(tmp_path / "d", "apple", "pear"), os.umask(0)
    try:
        Path(".cache/fedflower/images").mkdir(parents=True)  # as an earlier release left it
        Path("a").mkdir()
        given = {"method": "supervised", "clients": 2, "rounds": 1, "report": "yes"}
        tiny_run(dataset=root, out="a", diagnostics="snapshots", **given)
    finally:
        os.umask(umask)
    tops = Path(".cache/fedflower/images"), Path("a")
    paths = [path for top in tops for path in (top, *top.rglob("*"))]
    assert len(paths) > 20
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


@pytest.mark.parametrize(
    ("change", "left"),
    [
        (lambda: shutil.rmtree("d"), []),
        (lambda: Path("d").rename("moved"), []),
        (lambda: Path("d/pear/1.png").unlink(), []),
        (lambda: shutil.rmtree("d/pear"), []),
        (lambda: shutil.copy("d/pear/1.png", "d/pear/more.png"), [6]),
    ],
    ids=["deleted", "moved", "an image", "a class", "added to"],
)
def test_any_later_run_deletes_the_pixels_of_files_that_have_gone(tmp_path, change, left):
    load_dataset(str(write_tree(tmp_path / "d", "apple", "pear")))
    assert stored() == [6]
    change()
    load_dataset("digits")
    assert stored() == left


def test_so_does_a_run_that_finds_its_files_gone(tmp_path):
    root = write_tree(tmp_path / "d", "apple", "pear")
    reading = Reading(classes=("apple", "pear"), shape=(3, 16, 16))
    load_dataset(str(root)), load_share(root, reading, 0)
    (root / "pear/0.png").unlink()
    load_share(root, reading, 0)
    assert stored() == [5]
    (cache.private_folder("features") / "a.sqlite").touch()
    shutil.rmtree(root)
    with pytest.raises(InputError, match="no such folder"):
        load_share(root, reading, 0)
    assert (stored(), list(Path(".cache").rglob("*.sqlite"))) == ([], [])


def test_what_is_long_unused_or_of_an_earlier_release_goes(tmp_path):
    np.savez("a.npz", x=noise(4, 16, 16, 3), y=[0, 1, 0, 1])
    load_dataset(str(tmp_path / "a.npz"))
    [home] = (images := cache.private_folder("images")).iterdir()
    (images / "released/entry").mkdir(parents=True)
    (images / "released/entry/images.bytes").write_bytes(bytes(768))
    load_dataset("digits")
    assert stored() == [4]
    os.utime(home, (0, 0))
    load_dataset("digits")
    assert stored() == []


def test_a_folder_that_goes_takes_its_features_along_and_no_others(tmp_path):
    digests = {}
    for name, count in (("goes", 4), ("stays", 5)):
        np.savez(name, x=noise(count, 16, 16, 3) // count, y=np.arange(count) % 2)
        digests[name] = digests_of(load_dataset(str(tmp_path / f"{name}.npz")).train.images)
    file, every = cache.private_folder("features") / "a.sqlite", digests["goes"] + digests["stays"]
    features._write(file, [(key, name.encode()) for name in digests for key in digests[name]])
    Path("goes.npz").unlink()
    load_dataset("digits")
    assert features._read(file, every).keys() == set(digests["stays"])
    assert b"goes" not in file.read_bytes()

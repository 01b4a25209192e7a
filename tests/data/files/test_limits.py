"""Folders and archives far beyond what users bring are refused before anything is decoded."""

import os
from pathlib import Path

import numpy as np
import pytest

from fedflower import InputError
from fedflower.data.files import arrays, walk
from fedflower.data.files.images import ImageReader
from fedflower.data.files.reading import Reading
from fedflower.data.files.user_data import load_user_data
from tests.data.samples import noise, write_tree


@pytest.fixture
def root(tmp_path):
    return write_tree(tmp_path / "d", "apple", "pear")


def test_deep_folders(root):
    write_tree(root, "apple/" + "x/" * 63)
    assert load_user_data(root, Reading(layout="classes")).classes == ("apple", "pear")
    (root / "apple" / ("x/" * 64)).mkdir()
    with pytest.raises(InputError, match="under apple are nested over 64 deep"):
        load_user_data(root)


def test_links_that_double_at_every_level(root):
    for level in range(30):
        Path(f"maze/{level}").mkdir(parents=True)
        for name in "ab":
            Path(f"maze/{level}/{name}").symlink_to(f"../{level + 1}")
    (root / "apple/maze").symlink_to(Path("maze/0").absolute())
    with pytest.raises(InputError, match="in over 1,000 ways"):
        load_user_data(root)


def test_a_circle_of_links_and_a_pipe_hold_nothing_up(root):
    (root / "apple/up").symlink_to(root)
    (root / "apple/self.png").symlink_to("self.png")
    os.mkfifo(root / "pear/pipe.png")
    damaged = load_user_data(root, Reading(damaged="skip")).damaged
    assert [Path(each.split(":")[0]).name for each in damaged] == ["self.png", "pipe.png"]


def test_many_files(root, monkeypatch):
    monkeypatch.setattr(walk, "MAX_SAMPLES", 7)
    with pytest.raises(InputError, match="over 7 files"):
        load_user_data(root)


def test_many_classes(tmp_path, monkeypatch):
    monkeypatch.setattr(ImageReader, "probe", None)
    for k in range(1001):
        Path(f"d/k{k}").mkdir(parents=True)
        Path(f"d/k{k}/a.png").touch()
    np.savez("a.npz", x=noise(1001, 4, 4), y=np.arange(1001))
    for name in ("d", "a.npz"):
        with pytest.raises(InputError, match="1,001 classes; the limit is 1,000"):
            load_user_data(tmp_path / name)


def test_many_images_or_arrays_in_an_archive(tmp_path, monkeypatch):
    x, y = noise(6, 4, 4), np.arange(6) % 2
    np.savez("a.npz", x=x, y=y, x_test=x, y_test=y)
    monkeypatch.setattr(arrays, "MAX_SAMPLES", 11)
    with pytest.raises(InputError, match="12 images; the limit is 11"):
        load_user_data(tmp_path / "a.npz")
    monkeypatch.setattr(arrays, "MAX_ARRAYS", 3)
    with pytest.raises(InputError, match="4 arrays; the limit is 3"):
        load_user_data(tmp_path / "a.npz")

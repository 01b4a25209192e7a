"""Downloads, with a stand-in for torchvision that copies the files of a folder."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fedflower import InputError
from fedflower.data.loading import load_dataset
from tests.data.samples import write_cifar10, write_emnist, write_svhn
from tests.helpers import write_mnist

PUBLISHED, DATA = Path("published"), Path("data")


def both_forms_of_cifar10(folder):
    write_cifar10(folder, packed=True)
    (folder / "elsewhere").rename(folder / "cifar-10-batches-py")


WRITERS = {
    "mnist": lambda folder: write_mnist(folder / "MNIST/raw"),
    "emnist": lambda folder: write_emnist(folder / "EMNIST/raw", "balanced", [0, 46]),
    "cifar10": both_forms_of_cifar10,
    "svhn": write_svhn,
}


class Source:
    """Like torchvision, it writes straight into the folder that it is given."""

    def __init__(self):
        self.calls, self.failure, self.seconds = 0, None, 0

    def publish(self, name):
        PUBLISHED.mkdir()
        WRITERS[name](PUBLISHED)
        return load_dataset(name, str(PUBLISHED)).fingerprint

    def __call__(self, root, download, **options):
        self.calls += 1
        shutil.copytree(PUBLISHED, root, dirs_exist_ok=True)
        for name in contents(PUBLISHED):
            cut(root / name)
        time.sleep(self.seconds)
        if self.failure:
            raise self.failure
        shutil.copytree(PUBLISHED, root, dirs_exist_ok=True)


@pytest.fixture
def source(monkeypatch):
    source = Source()
    for name in ("MNIST", "EMNIST", "CIFAR10", "SVHN"):
        monkeypatch.setattr(f"torchvision.datasets.{name}", source)
    return source


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.suffix != ".lock")
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def load(name):
    return load_dataset(name, str(DATA)).fingerprint


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("failure", [OSError("connection reset"), KeyboardInterrupt()], ids=repr)
def test_a_download_that_is_cut_off_leaves_nothing_and_is_tried_again(source, name, failure):
    expected, source.failure = source.publish(name), failure
    with pytest.raises((InputError, KeyboardInterrupt)):
        load(name)
    assert contents(DATA) == {}
    source.failure = None
    assert (load(name), load(name), source.calls) == (expected, expected, 2)
    assert contents(DATA) == contents(PUBLISHED)


@pytest.mark.parametrize("spoil", [cut, lambda file: file.write_text("<html>Sign in</html>")])
@pytest.mark.parametrize("name", WRITERS)
def test_a_spoilt_copy_is_named_and_left_as_it_is(source, name, spoil):
    source.publish(name)
    shutil.copytree(PUBLISHED, DATA)
    for file in contents(DATA):
        spoil(DATA / file)
    before = contents(DATA)
    with pytest.raises(InputError, match="move it away to have the set downloaded"):
        load(name)
    assert contents(DATA) == before


def test_a_copy_that_lacks_a_file_is_completed(source):
    expected = source.publish("mnist")
    shutil.copytree(PUBLISHED, DATA)
    (DATA / "MNIST/raw/t10k-labels-idx1-ubyte").unlink()
    assert load("mnist") == expected


def test_the_files_of_a_killed_download_are_not_used(source):
    source.publish("mnist")
    write_mnist(DATA / ".MNIST.partial/MNIST/raw", lambda file: f"{file}.gz", seed=1)
    load("mnist")
    assert contents(DATA) == contents(PUBLISHED)


def test_a_whole_archive_stands_in_for_an_unpacking_that_was_cut_off(source):
    expected = source.publish("cifar10")
    shutil.copytree(PUBLISHED, DATA)
    cut(DATA / "cifar-10-batches-py/test_batch")
    assert (load("cifar10"), source.calls) == (expected, 0)


@pytest.mark.parametrize("spoil", [cut, Path.unlink])
def test_a_users_own_files_in_torchvisions_layout_are_never_replaced(source, spoil):
    source.publish("mnist")
    write_mnist(DATA / "MNIST/raw", seed=1)
    spoil(DATA / "MNIST/raw/t10k-labels-idx1-ubyte")
    before = contents(DATA)
    with pytest.raises(InputError, match="images-idx3-ubyte differs from the published file"):
        load("mnist")
    assert contents(DATA) == before


def test_a_users_own_archive_stays_beside_the_download(source):
    expected = source.publish("cifar10")
    DATA.mkdir()
    (DATA / "cifar-10-python.tar.gz").write_bytes(b"mine")
    assert load("cifar10") == expected
    assert (DATA / "cifar-10-python.tar.gz").read_bytes() == b"mine"


def test_a_damaged_copy_elsewhere_starts_no_download(source):
    write_mnist(DATA)
    cut(DATA / "train-images-idx3-ubyte")
    with pytest.raises(InputError, match="shorter than its header says"):
        load("mnist")
    assert source.calls == 0


@pytest.mark.parametrize("name", WRITERS)
def test_two_loaders_at_once_share_one_download(source, name):
    expected, source.seconds = source.publish(name), 0.3
    with ThreadPoolExecutor() as pool:
        first = pool.submit(load, name)
        while not (source.calls or first.done()):
            time.sleep(0.01)
        time.sleep(0.05)
        assert (load(name), first.result(), source.calls) == (expected, expected, 1)

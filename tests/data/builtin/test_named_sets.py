import gzip
import pickle

import numpy as np
import pytest

from fedflower import InputError
from fedflower.data.loading import load_dataset
from tests.data.samples import noise, write_cifar10, write_emnist, write_svhn
from tests.helpers import write_idx, write_mnist

NAMES = {
    "plain": lambda file: file,
    "gzipped": lambda file: f"{file}.gz",
    "dotted": lambda file: file.replace("-idx", ".idx"),
    "in a folder of its name": lambda file: f"{file}/{file}",
}


def test_digits_have_a_fixed_test_split_apart_from_training():
    digits = load_dataset("digits")
    assert (len(digits.train), len(digits.test), digits.shape) == (1347, 450, (1, 16, 16))
    assert not {x.tobytes() for x in digits.train.images} & {
        x.tobytes() for x in digits.test.images
    }
    assert digits.fingerprint == load_dataset("digits").fingerprint
    assert not digits.mirror


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("dataset", "folder"),
    [
        ("mnist", "."),
        ("mnist", "MNIST/raw"),
        ("mnist", "mnist"),
        ("fashion-mnist", "FashionMNIST/raw"),
    ],
)
def test_idx_files_are_found_as_people_save_them(tmp_path, dataset, folder, name):
    images = write_mnist(tmp_path / folder, NAMES[name])
    loaded = load_dataset(dataset, str(tmp_path))
    np.testing.assert_array_equal(loaded.train.images[:, 0], images)
    assert loaded.test.labels.tolist() == list(range(10)) * 2
    assert loaded.mirror == (dataset == "fashion-mnist")


def test_gzip_is_recognised_by_content(tmp_path):
    images = write_mnist(tmp_path)
    file = tmp_path / "train-images-idx3-ubyte"
    file.write_bytes(gzip.compress(file.read_bytes()))
    (tmp_path / "train-labels-idx1-ubyte").rename(tmp_path / "train-labels-idx1-ubyte.gz")
    np.testing.assert_array_equal(load_dataset("mnist", str(tmp_path)).train.images[:, 0], images)


def test_a_sets_own_folder_goes_before_flat_files_of_the_same_names(tmp_path):
    write_mnist(tmp_path)
    clothes = write_mnist(tmp_path / "FashionMNIST/raw", seed=1)
    loaded = load_dataset("fashion-mnist", str(tmp_path))
    np.testing.assert_array_equal(loaded.train.images[:, 0], clothes)


def test_torchvision_downloads_what_is_absent(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "torchvision.datasets.MNIST", lambda root, download: write_mnist(root / "MNIST/raw")
    )
    assert len(load_dataset("mnist").train) == 60
    assert (tmp_path / ".cache/fedflower/MNIST/raw").is_dir()


def test_a_failed_download_names_the_file_and_where_it_goes(tmp_path):
    with pytest.raises(InputError, match=r"train-images-idx3-ubyte\.gz.*download failed") as raised:
        load_dataset("mnist", str(tmp_path))
    assert str(tmp_path) in str(raised.value)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda file: file.write_text("<!DOCTYPE html><title>403</title>"), "web page"),
        (lambda file: file.write_bytes(file.read_bytes()[:999]), "cannot be read"),
        (lambda file: file.write_bytes(b""), "not an IDX file"),
        (lambda file: file.write_bytes(bytes([0, 0, 8, 3]) + b"\xff" * 12), "limit"),
        (lambda file: write_idx(file, np.zeros((7, 28, 28))), "7 images"),
        (lambda file: file.unlink(), "lacks"),
    ],
)
def test_a_spoilt_file_is_named(tmp_path, spoil, words):
    write_mnist(tmp_path, NAMES["gzipped"])
    spoil(tmp_path / "train-images-idx3-ubyte.gz")
    with pytest.raises(InputError, match=words) as raised:
        load_dataset("mnist", str(tmp_path))
    assert "train-images-idx3-ubyte" in str(raised.value)
    assert str(tmp_path) in str(raised.value)


def test_emnist_loads_upright_and_its_letters_count_from_zero(tmp_path):
    upright = write_emnist(tmp_path / "EMNIST/raw", "letters", [1, 26])
    letters = load_dataset("emnist,split=letters", str(tmp_path))
    np.testing.assert_array_equal(letters.train.images[:, 0], upright)
    assert letters.train.labels.tolist() == [0, 25]
    assert (letters.classes[25], letters.mirror) == ("z", False)
    write_emnist(tmp_path, "balanced", [0, 46])
    assert len(load_dataset("emnist", str(tmp_path)).classes) == 47


def test_svhn_calls_the_digit_zero_ten(tmp_path):
    stored = write_svhn(tmp_path)
    svhn = load_dataset("svhn", str(tmp_path))
    assert (svhn.train.labels.tolist(), svhn.mirror) == ([0, 1, 9], False)
    np.testing.assert_array_equal(svhn.test.images[2, 1], stored[:, :, 1, 2])


@pytest.mark.parametrize("packed", [False, True])
def test_cifar10_unpacked_or_not(tmp_path, packed):
    images = write_cifar10(tmp_path, packed)
    cifar = load_dataset("cifar10", str(tmp_path))
    np.testing.assert_array_equal(cifar.train.images, images[:100])
    np.testing.assert_array_equal(cifar.test.images, images[100:])
    assert (cifar.classes[9], cifar.mirror) == ("truck", True)


def test_cifar100_has_its_fine_labels(tmp_path):
    batch = {"data": noise(2, 3072), "fine_labels": [99, 0], "coarse_labels": [1, 2]}
    meta = {"fine_label_names": [f"kind {n}" for n in range(100)]}
    (tmp_path / "cifar-100-python").mkdir()
    for name, content in (("train", batch), ("test", batch), ("meta", meta)):
        (tmp_path / "cifar-100-python" / name).write_bytes(pickle.dumps(content))
    cifar = load_dataset("cifar100", str(tmp_path))
    assert [cifar.classes[label] for label in cifar.train.labels] == ["kind 99", "kind 0"]


def test_a_cifar_pickle_cannot_run_code(tmp_path):
    write_cifar10(tmp_path)
    (tmp_path / "cifar-10-batches-py/data_batch_2").write_bytes(pickle.dumps(print))
    with pytest.raises(InputError, match=r"data_batch_2 .* asks to run builtins\.print"):
        load_dataset("cifar10", str(tmp_path))


@pytest.mark.parametrize(
    ("dataset", "file"),
    [
        ("cifar10", "cifar-10-python.tar.gz"),
        ("cifar100", "cifar-100-python.tar.gz"),
        ("svhn", "train_32x32.mat"),
    ],
)
def test_a_missing_archive_or_a_web_page_in_its_place_is_named(tmp_path, dataset, file):
    with pytest.raises(InputError, match=f"{tmp_path}.*{file}.*download failed"):
        load_dataset(dataset, str(tmp_path))
    (tmp_path / file).write_text("<html>Sign in to this network</html>" * 9)
    with pytest.raises(InputError, match=f"{file} .*web page.*good copy in {tmp_path}"):
        load_dataset(dataset, str(tmp_path))


def test_mnists_files_are_not_taken_for_fashion_mnist(tmp_path):
    write_mnist(tmp_path)
    pixels = np.zeros(60 * 28 * 28)
    pixels[: round(0.1307 * len(pixels))] = 255
    write_idx(tmp_path / "train-images-idx3-ubyte", pixels.reshape(60, 28, 28))
    assert len(load_dataset("mnist", str(tmp_path)).train) == 60
    with pytest.raises(InputError, match="are those of mnist"):
        load_dataset("fashion-mnist", str(tmp_path))

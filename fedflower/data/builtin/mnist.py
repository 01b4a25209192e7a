"""MNIST (LeCun, Cortes, Burges), Fashion-MNIST (Zalando Research) and EMNIST (Cohen et al.)."""

from collections.abc import Sequence
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase, digits
from typing import Literal

import numpy as np

from fedflower.data.builtin import idx
from fedflower.data.builtin.download import MissingFilesError, read_or_download, reading
from fedflower.data.dataset import Dataset, Split, require_labels_below
from fedflower.errors import InputError, setting_error

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
CLOTHES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
MEANS = {"mnist": 0.1307, "fashion-mnist": 0.2860}  # of the published training images
EmnistSplit = Literal["balanced", "bymerge", "byclass", "letters", "digits", "mnist"]
MERGED = digits + ascii_uppercase + "abdefghnqrt"  # other small letters count as their capitals
EMNIST_CLASSES = {
    "balanced": MERGED,
    "bymerge": MERGED,
    "byclass": digits + ascii_uppercase + ascii_lowercase,
    "letters": ascii_lowercase,
    "digits": digits,
    "mnist": digits,
}


def mnist(data_dir: Path) -> Dataset:
    """Load MNIST, downloading it if ``data_dir`` lacks it."""
    train, test = _splits(data_dir, "mnist", "MNIST")
    return Dataset(train, test, tuple("0123456789"), (MEANS["mnist"],), (0.3081,), mirror=False)


def fashion_mnist(data_dir: Path) -> Dataset:
    """Load Fashion-MNIST, downloading it if ``data_dir`` lacks it."""
    train, test = _splits(data_dir, "fashion-mnist", "FashionMNIST")
    return Dataset(train, test, CLOTHES, (MEANS["fashion-mnist"],), (0.3530,), mirror=True)


def refuse_swapped_files(name: str, dataset: Dataset) -> None:
    """Refuse MNIST's files for Fashion-MNIST's, and the reverse. They have the same names."""
    if name in MEANS:
        [other] = MEANS.keys() - {name}
        if abs(dataset.train.images[:].mean() / 255 - MEANS[other]) < 1e-4:
            advice = f"the files in data-dir are those of {other}. Give each set its own folder."
            raise setting_error("dataset", name, advice)


def emnist(data_dir: Path, *, split: EmnistSplit = "balanced") -> Dataset:
    """Load one of EMNIST's splits, upright: its files store every image transposed."""
    files = [f"emnist-{split}-{file.replace('t10k', 'test')}" for file in FILES]
    classes, first = EMNIST_CLASSES[split], int(split == "letters")  # letters count from 1
    stored = _splits(data_dir, "emnist", "EMNIST", files, len(classes), first, split=split)
    train, test = (
        Split(np.ascontiguousarray(s.images[:].swapaxes(2, 3)), s.labels) for s in stored
    )
    return Dataset(train, test, tuple(classes), (0.1307,), (0.3081,), mirror=False)


def _splits(
    data_dir: Path,
    name: str,
    torchvision_name: str,
    files: Sequence[str] = FILES,
    classes: int = 10,
    first: int = 0,
    **options: str,
) -> tuple[Split, Split]:
    # Two sets use the same file names, so a folder named for the set goes before the flat one.
    named = data_dir / torchvision_name
    folders = [named / "raw", named, *(data_dir / each for each in (name, "raw", "gzip", ""))]
    folder = min(folders, key=lambda each: len(_missing(each, files)))
    missing = _missing(folder, files)
    is_users = folder != folders[0]  # downloads go to the first, which also wins a tie

    def read() -> tuple[Split, Split]:
        if absent := _missing(folder, files):
            raise MissingFilesError(", ".join(f"{file}.gz" for file in absent))
        train, test = (_split(folder, files[k], files[k + 1], classes, first) for k in (0, 2))
        return train, test

    if is_users and missing:
        raise InputError(f"{folder} lacks {', '.join(missing)}. Put it there, gzipped or not.")
    if is_users:
        return read()
    needed = [*files, *(f"{file}.gz" for file in files)]
    return read_or_download(read, torchvision_name, data_dir, needed, **options)


def _missing(folder: Path, files: Sequence[str]) -> list[str]:
    return [file for file in files if not idx.find(folder, file)]


def _split(folder: Path, image_file: str, label_file: str, classes: int, first: int) -> Split:
    images = idx.read(idx.find(folder, image_file), dimensions=3)
    labels = idx.read(idx.find(folder, label_file), dimensions=1).astype(np.int64)
    if len(images) != len(labels):
        raise InputError(
            f"{folder}: {image_file} has {len(images):,} images but {label_file} has "
            f"{len(labels):,} labels. Take both from the same source."
        )
    if images.shape[1:] != (28, 28):
        raise InputError(f"{folder / image_file} has images of {images.shape[1:]}, not (28, 28).")
    with reading(folder / label_file):
        require_labels_below(labels - first, classes)
    return Split(images[:, None], labels - first)

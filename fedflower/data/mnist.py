"""MNIST (LeCun, Cortes, Burges) and Fashion-MNIST (Zalando Research)."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedflower.data import idx
from fedflower.data.dataset import Dataset, Split
from fedflower.data.download import download
from fedflower.errors import InputError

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


def mnist(data_dir: Path) -> Dataset:
    """Load MNIST, downloading it if ``data_dir`` lacks it."""
    train, test = _splits(data_dir, "mnist", "MNIST")
    return Dataset(train, test, tuple("0123456789"), (0.1307,), (0.3081,), mirror=False)


def fashion_mnist(data_dir: Path) -> Dataset:
    """Load Fashion-MNIST, downloading it if ``data_dir`` lacks it."""
    train, test = _splits(data_dir, "fashion-mnist", "FashionMNIST")
    return Dataset(train, test, CLOTHES, (0.2860,), (0.3530,), mirror=True)


def _splits(data_dir: Path, name: str, torchvision_name: str) -> tuple[Split, Split]:
    # Both sets use the same file names, so a folder named for the set goes before the flat one.
    own = data_dir / torchvision_name
    folders = [own / "raw", own, data_dir / name, data_dir / "raw", data_dir]
    folder = _fullest(folders, FILES)
    if missing := _missing(folder, FILES):
        if len(missing) < len(FILES) and folder != folders[0]:
            raise InputError(f"{folder} lacks {', '.join(missing)}. Put it there, gzipped or not.")
        download(torchvision_name, data_dir, ", ".join(f"{file}.gz" for file in missing))
        folder = folders[0]
    return _split(folder, *FILES[:2], classes=10), _split(folder, *FILES[2:], classes=10)


def _missing(folder: Path, files: Sequence[str]) -> list[str]:
    return [file for file in files if not idx.find(folder, file)]


def _fullest(folders: Sequence[Path], files: Sequence[str]) -> Path:
    return min(folders, key=lambda folder: len(_missing(folder, files)))


def _split(folder: Path, image_file: str, label_file: str, classes: int) -> Split:
    images = idx.read(idx.find(folder, image_file), dimensions=3)
    labels = idx.read(idx.find(folder, label_file), dimensions=1).astype(np.int64)
    if len(images) != len(labels):
        raise InputError(
            f"{folder}: {image_file} has {len(images):,} images but {label_file} has "
            f"{len(labels):,} labels. Take both from the same source."
        )
    if images.shape[1:] != (28, 28):
        raise InputError(f"{folder / image_file} has images of {images.shape[1:]}, not (28, 28).")
    if labels.max() >= classes:
        raise InputError(
            f"{folder / label_file} has the label {labels.max()}, but this data set has "
            f"{classes} classes. Is it a file of another set?"
        )
    return Split(images[:, None], labels)

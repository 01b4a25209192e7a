"""CIFAR-10 and CIFAR-100 (Krizhevsky) and SVHN (Netzer et al.).

torchvision downloads them. They are read here, so that a copy which was packed again also
loads, and so that a CIFAR pickle cannot run code.
"""

import codecs
import io
import pickle
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedflower.data.builtin.download import MissingFilesError, read_or_download, reading
from fedflower.data.dataset import Dataset, Split, require_labels_below
from fedflower.errors import InputError

MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)
CIFAR10_CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)
MAX_MEMBER_BYTES = 2**28  # CIFAR-100's training file has 155 MB

Files = tuple[Path, list[dict[str, Any]]]  # where CIFAR's files were found, and their contents


def cifar10(data_dir: Path) -> Dataset:
    """Load CIFAR-10 from its Python archive, unpacked or not."""
    names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    source, files = _cifar(data_dir, "CIFAR10", "cifar-10-batches-py", "cifar-10-python", names)
    with reading(source):
        train, test = _batches(files[:5], "labels", 10), _batches(files[5:], "labels", 10)
    return Dataset(train, test, CIFAR10_CLASSES, MEAN, STD, mirror=True)


def cifar100(data_dir: Path) -> Dataset:
    """Load CIFAR-100, with its fine labels, from its Python archive, unpacked or not."""
    names = ["train", "test", "meta"]
    source, files = _cifar(data_dir, "CIFAR100", "cifar-100-python", "cifar-100-python", names)
    with reading(source):
        classes = tuple(map(_text, files[2]["fine_label_names"]))
        train, test = (_batches([file], "fine_labels", len(classes)) for file in files[:2])
    mean, std = (0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)
    return Dataset(train, test, classes, mean, std, mirror=True)


def svhn(data_dir: Path) -> Dataset:
    """Load SVHN's cropped digits. Its label 10 is the digit 0."""

    def split(name: str) -> Split:
        file = f"{name}_32x32.mat"
        for path in (data_dir / folder / file for folder in ("svhn", "SVHN")):
            if path.is_file():
                return _svhn_split(path)
        return read_or_download(
            lambda: _svhn_split(data_dir / file), "SVHN", data_dir, [file], split=name
        )

    return Dataset(split("train"), split("test"), tuple("0123456789"), MEAN, STD, mirror=False)


def _svhn_split(path: Path) -> Split:
    from scipy.io import loadmat  # slow to import, and needed for nothing else

    if not path.is_file():
        raise MissingFilesError(path.name)
    with reading(path):
        stored = loadmat(path)
        images = stored["X"].reshape(32, 32, 3, -1).transpose(3, 2, 0, 1)
        labels = stored["y"].reshape(len(images)).astype(np.int64)
        require_labels_below(labels, 11)
        return Split(np.ascontiguousarray(images, np.uint8), labels % 10)


class _ArraysOnly(pickle.Unpickler):
    """Builds lists, dictionaries and NumPy arrays, and refuses anything else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):
            return codecs.encode
        if module.split(".")[0] == "numpy":
            sample = np.empty(1)
            allowed = {
                "ndarray": np.ndarray,
                "dtype": np.dtype,
                "_reconstruct": sample.__reduce__()[0],
                "_frombuffer": sample.__reduce_ex__(5)[0],
                "scalar": np.int64().__reduce__()[0],
            }
            if name in allowed:
                return allowed[name]
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which no CIFAR file does")


def _cifar(
    data_dir: Path, torchvision_name: str, folder: str, archive: str, names: Sequence[str]
) -> Files:
    packed, usual = data_dir / f"{archive}.tar.gz", data_dir / folder

    def is_complete(place: Path) -> bool:
        return all((place / name).is_file() for name in names)

    def read() -> Files:
        if is_complete(usual):
            try:
                return _unpacked(usual, names)
            except InputError:
                if not packed.is_file():  # else the unpacking may have been cut off
                    raise
        if not packed.is_file():
            raise MissingFilesError(packed.name)
        return _packed(packed, names)

    place = next(filter(is_complete, [usual, data_dir / archive / folder, data_dir]), usual)
    if place != usual:
        return _unpacked(place, names)
    return read_or_download(read, torchvision_name, data_dir, names)


def _unpacked(folder: Path, names: Sequence[str]) -> Files:
    contents = []
    for name in names:
        with reading(folder / name):
            contents.append(_unpickle((folder / name).read_bytes()))
    return folder, contents


def _packed(archive: Path, names: Sequence[str]) -> Files:
    with reading(archive), tarfile.open(archive) as tar:
        found = {}
        for member in tar:
            if member.size > MAX_MEMBER_BYTES:
                raise ValueError(f"{member.name} is over {MAX_MEMBER_BYTES:,} bytes")
            if Path(member.name).name in names and (file := tar.extractfile(member)):
                found[Path(member.name).name] = _unpickle(file.read())
        return archive, [found[name] for name in names]


def _unpickle(content: bytes) -> dict[str, Any]:
    stored = _ArraysOnly(io.BytesIO(content), encoding="latin1").load()
    return {_text(key): value for key, value in stored.items()}


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _batches(batches: Sequence[dict[str, Any]], key: str, classes: int) -> Split:
    images = np.concatenate([batch["data"] for batch in batches]).astype(np.uint8, copy=False)
    labels = np.concatenate([batch[key] for batch in batches]).astype(np.int64)
    require_labels_below(labels, classes)
    return Split(images.reshape(len(labels), 3, 32, 32), labels)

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

from fedflower.data.builtin.download import download, reading
from fedflower.data.dataset import Dataset, Split, require_labels_below

MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)
CIFAR10_CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)
MAX_MEMBER_BYTES = 2**28  # CIFAR-100's training file has 155 MB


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
    from scipy.io import loadmat  # slow to import, and needed for nothing else

    def split(name: str) -> Split:
        file = f"{name}_32x32.mat"
        copies = [data_dir / folder / file for folder in ("svhn", "SVHN", ".")]
        path = next((copy for copy in copies if copy.is_file()), data_dir / file)
        if not path.is_file():
            download("SVHN", data_dir, file, split=name)
        with reading(path):
            stored = loadmat(path)
            images = stored["X"].reshape(32, 32, 3, -1).transpose(3, 2, 0, 1)
            labels = stored["y"].reshape(len(images)).astype(np.int64)
            require_labels_below(labels, 11)
            return Split(np.ascontiguousarray(images, np.uint8), labels % 10)

    return Dataset(split("train"), split("test"), tuple("0123456789"), MEAN, STD, mirror=False)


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
) -> tuple[Path, list[dict[str, Any]]]:
    """Return where the named files were found, and their contents."""
    packed = data_dir / f"{archive}.tar.gz"
    places = [data_dir / folder, data_dir / archive / folder, data_dir]
    unpacked = next((p for p in places if all((p / name).is_file() for name in names)), None)
    if not unpacked and packed.is_file():
        with reading(packed), tarfile.open(packed) as tar:
            found = {}
            for member in tar:
                if member.size > MAX_MEMBER_BYTES:
                    raise ValueError(f"{member.name} is over {MAX_MEMBER_BYTES:,} bytes")
                if Path(member.name).name in names and (file := tar.extractfile(member)):
                    found[Path(member.name).name] = _unpickle(file.read())
            return packed, [found[name] for name in names]
    if not unpacked:
        download(torchvision_name, data_dir, packed.name)
        unpacked = places[0]
    contents = []
    for name in names:
        with reading(unpacked / name):
            contents.append(_unpickle((unpacked / name).read_bytes()))
    return unpacked, contents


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

"""Finding the images and labels in a user's ``.npz`` file."""

import contextlib
import math
import re
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedflower.data.files.names import UNLABELLED
from fedflower.data.files.reading import (
    MAX_SAMPLES,
    TEST,
    TRAIN,
    VALIDATION,
    Listing,
    Reading,
    Sample,
)
from fedflower.errors import InputError

MAX_BYTES, MAX_LABEL_BYTES, MAX_ARRAYS = 4 * 2**30, 2**29, 10_000
KINDS = {"x": ("x", "images", "data"), "y": ("y", "labels", "targets", "target")}
NO_LABELS, VALIDATION_WORDS = "unlabelled", ("val", "valid", "validation")
CLASS_NAMES = ("classes", "classnames")


class Archive:
    """The arrays of an open ``.npz``, under the names that Keras, MedMNIST and people use."""

    def __init__(self, arrays: np.lib.npyio.NpzFile, reading: Reading) -> None:
        self._arrays = arrays
        held: dict[str, tuple[str, ...]] = {TEST: (TEST, *VALIDATION_WORDS)}
        if reading.validation:
            held = {TEST: (TEST,), VALIDATION: VALIDATION_WORDS}
        self.splits = {TRAIN: (TRAIN,), **held, NO_LABELS: ("unlabeled", NO_LABELS)}
        self._names = {re.sub(r"[\W_]", "", name.lower()): name for name in arrays.files}
        self._classes_key = next(filter(None, map(self._names.get, CLASS_NAMES)), None)

    def key(self, kind: str, split: str) -> str | None:
        """Return the name of the images (x) or labels (y) of a split, if there are any."""
        words = self.splits[split]
        names = [name for w in words for k in KINDS[kind] for name in (k + w, w + k)]
        names += {TRAIN: KINDS[kind], NO_LABELS: words if kind == "x" else ()}.get(split, ())
        return next((self._names[name] for name in names if name in self._names), None)

    def require(self, kind: str, split: str) -> str:
        """Return the name that ``key`` finds, or raise an error that lists the expected names."""
        if key := self.key(kind, split):
            return key
        found = ", ".join(self._arrays.files[:20])
        raise ValueError(
            f"it has no {kind}_{split} among its arrays ({found}). Save "
            "x_train and y_train, and optionally x_test, y_test and x_unlabeled"
        )

    def unused(self, splits: list[str]) -> list[str]:
        """Return the arrays that these splits do not use."""
        used = {self.key("x", split) for split in splits} | set(map(self._names.get, CLASS_NAMES))
        used |= {self.key("y", split) for split in splits if split != NO_LABELS}
        return [name for name in self._arrays.files if name not in used]

    def count(self, split: str) -> int:
        """Return the number of images in a split, without unpacking them."""
        if not (key := self.key("x", split)):
            return 0
        shape, _ = self._header(key)
        if not shape or math.prod(shape) > MAX_BYTES:
            raise ValueError(f"{key} has the shape {shape}, which is no set of images")
        return int(shape[0])

    def labels(self, split: str) -> list[str | None]:
        """Return each sample's class name. A negative or empty label marks an unlabelled one."""
        key = self.require("y", split)
        values = self._small(key)
        if values.ndim == 2 and values.shape[1] > 1:
            if not (np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all()):
                raise ValueError(
                    f"{key} has several columns but is not one-hot; give one label each"
                )
            values = values.argmax(axis=1)
        if values.size != self.count(split):
            raise ValueError(f"{key} has {values.size} labels for {self.count(split)} images")
        if values.dtype.kind in "SU":
            given = map(_text, values.ravel())
            texts = [None if t in ("", "-1") or UNLABELLED.search(t) else t for t in given]
            if not self.are_positions(texts):
                return texts
            values = np.array([float(text or -1) for text in texts])
        numbers = np.nan_to_num(values.ravel().astype(float), nan=-1)
        if (numbers % 1).any():
            raise ValueError(f"{key} has fractions; labels must be whole numbers or names")
        names, largest = self._class_names(), numbers.max(initial=0)
        if names and largest >= len(names):
            listed = f"{self._classes_key} names {len(names)}"
            raise ValueError(f"{key} has the label {largest:g}, but {listed}")
        return [None if n < 0 else names[int(n)] if names else str(int(n)) for n in numbers]

    def _header(self, key: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
        assert self._arrays.zip is not None
        with self._arrays.zip.open(f"{key}.npy") as file:
            formats = np.lib.format
            is_first = formats.read_magic(file) == (1, 0)
            read = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
            shape, _, dtype = read(file)
        return shape, dtype

    def _small(self, key: str) -> NDArray[Any]:
        shape, dtype = self._header(key)
        if math.prod(shape) * max(dtype.itemsize, 8) > MAX_LABEL_BYTES:
            raise ValueError(f"{key} has the shape {shape}, which is too large for labels")
        return np.asarray(self._arrays[key])

    def _class_names(self) -> list[str]:
        if not (given := self._classes_key):
            return []
        if math.prod(self._header(given)[0]) > MAX_SAMPLES:
            raise ValueError(f"{given} names over {MAX_SAMPLES:,} classes")
        return [_text(name) for name in self._small(given).ravel()]

    def are_positions(self, texts: list[str | None]) -> bool:
        """Tell whether labels that are text are positions in ``classes``, and not its names."""
        used = {text for text in texts if text is not None}
        names = set(self._class_names())
        is_digits = all(re.fullmatch(r"[0-9]+(\.0*)?", text) for text in used)
        return bool(names) and is_digits and not used <= names


def list_archive(
    path: Path, reading: Reading, kind: type[Archive] = Archive, *, needs_labels: bool
) -> tuple[Listing, list[str]]:
    """Return an ``.npz``'s samples, and the arrays that hold their images, in that order."""
    with open_archive(path, MAX_ARRAYS) as arrays:
        archive, listing = kind(arrays, reading), Listing()
        if needs_labels or not archive.count(NO_LABELS):
            archive.require("x", TRAIN)
        splits = [split for split in archive.splits if archive.count(split)]
        if (count := sum(map(archive.count, splits))) > MAX_SAMPLES:
            raise ValueError(f"it has {count:,} images; the limit is {MAX_SAMPLES:,}")
        for split in splits:
            if split != NO_LABELS and (needs_labels or archive.key("y", split)):
                listing.samples += [Sample(path, split, y, None) for y in archive.labels(split)]
            else:
                listing.samples += [Sample(path, TRAIN, None, None)] * archive.count(split)
        if unused := ", ".join(archive.unused(splits)[:20]):
            listing.notes.append(f"left out these arrays of {path.name}: {unused}")
        return listing, [archive.require("x", split) for split in splits]


def unpacked(path: Path, keys: Sequence[str], folder: Path) -> dict[str, NDArray[Any]]:
    """Unpack arrays into a folder, and return them mapped from there."""
    arrays = {}
    with zipfile.ZipFile(path) as packed:
        for place, key in enumerate(keys):
            with packed.open(f"{key}.npy") as source, (folder / str(place)).open("wb") as target:
                shutil.copyfileobj(source, target)
            arrays[key] = np.asarray(np.load(folder / str(place), mmap_mode="r"))
    return arrays


@contextlib.contextmanager
def open_archive(path: Path, most: int = MAX_SAMPLES) -> Iterator[np.lib.npyio.NpzFile]:
    """Open an ``.npz`` within the size limit. Whatever goes wrong inside names the file."""
    with wrap_errors(path):
        with zipfile.ZipFile(path) as packed:
            sizes = [member.file_size for member in packed.infolist()]
        if len(sizes) > most:
            raise ValueError(f"it has {len(sizes):,} arrays; the limit is {most:,}")
        if (size := sum(sizes)) > MAX_BYTES:
            raise ValueError(f"it unpacks to {size:,} bytes; the limit is {MAX_BYTES:,}")
        with np.load(path, allow_pickle=False) as arrays:
            yield arrays


@contextlib.contextmanager
def wrap_errors(path: Path) -> Iterator[None]:
    """Turn any error in reading an ``.npz`` into one that names it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy each have their own
        cause = str(getattr(error, "strerror", None) or error)
        if "pickle" in cause or "Python objects" in cause:
            cause = "it holds Python objects; save arrays of numbers or of text"
        raise InputError(f"{path} cannot be used: {cause.rstrip('.')}.") from None


def _text(value: Any) -> str:
    return (value.decode() if isinstance(value, bytes) else str(value)).strip()

"""Reading images and labels from a user's ``.npz`` file."""

import contextlib
import math
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedflower.data.dataset import Images
from fedflower.data.files.images import MAX_PIXELS, to_bytes
from fedflower.data.files.layouts import UNLABELLED
from fedflower.errors import InputError

MAX_BYTES = 4 * 2**30
KINDS = {"x": ("x", "images", "data"), "y": ("y", "labels", "targets", "target")}
SPLITS = {
    "train": ("train",),
    "test": ("test", "val", "valid", "validation"),
    "unlabelled": ("unlabeled", "unlabelled"),
}
CLASS_NAMES = ("classes", "classnames")


class Archive:
    """The arrays of an open ``.npz``, under the names that Keras, MedMNIST and people use."""

    def __init__(self, arrays: np.lib.npyio.NpzFile) -> None:
        self._arrays = arrays
        self._names = {re.sub(r"[\W_]", "", name.lower()): name for name in arrays.files}

    def key(self, kind: str, split: str) -> str | None:
        """Return the name of the images (x) or labels (y) of a split, if there are any."""
        words = SPLITS[split]
        names = [name for w in words for k in KINDS[kind] for name in (k + w, w + k)]
        names += {"train": KINDS[kind], "unlabelled": words if kind == "x" else ()}.get(split, ())
        return next((self._names[name] for name in names if name in self._names), None)

    def require(self, kind: str, split: str) -> str:
        """Return the name that ``key`` finds, or raise an error that lists the expected names."""
        if key := self.key(kind, split):
            return key
        raise ValueError(
            f"it has no {kind}_{split} among its arrays ({', '.join(self._arrays.files)}). Save "
            "x_train and y_train, and optionally x_test, y_test and x_unlabeled"
        )

    def unused(self, splits: list[str]) -> list[str]:
        """Return the arrays that these splits do not use."""
        used = {self.key("x", split) for split in splits} | set(map(self._names.get, CLASS_NAMES))
        used |= {self.key("y", split) for split in splits if split != "unlabelled"}
        return [name for name in self._arrays.files if name not in used]

    def count(self, split: str) -> int:
        """Return the number of images in a split, without unpacking them."""
        if not (key := self.key("x", split)):
            return 0
        assert self._arrays.zip is not None
        with self._arrays.zip.open(f"{key}.npy") as file:
            newer = np.lib.format.read_magic(file) != (1, 0)
            read = (
                np.lib.format.read_array_header_2_0
                if newer
                else np.lib.format.read_array_header_1_0
            )
            shape = read(file)[0]
        if not shape or math.prod(shape) > MAX_BYTES:
            raise ValueError(f"{key} has the shape {shape}, which is no set of images")
        return int(shape[0])

    def labels(self, split: str) -> list[str | None]:
        """Return each sample's class name. A negative or empty label marks an unlabelled one."""
        key = self.require("y", split)
        values = self._arrays[key]
        if values.ndim == 2 and values.shape[1] > 1:
            if not (np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all()):
                raise ValueError(
                    f"{key} has several columns but is not one-hot; give one label each"
                )
            values = values.argmax(axis=1)
        if values.size != self.count(split):
            raise ValueError(f"{key} has {values.size} labels for {self.count(split)} images")
        if values.dtype.kind in "SU":
            texts = map(_text, values.ravel())
            return [None if t in ("", "-1") or UNLABELLED.search(t) else t for t in texts]
        numbers = np.nan_to_num(values.ravel().astype(float), nan=-1)
        if (numbers % 1).any():
            raise ValueError(f"{key} has fractions; labels must be whole numbers or names")
        given = next((n for n in CLASS_NAMES if n in self._names), None)
        names = [_text(name) for name in self._arrays[self._names[given]]] if given else []
        if names and numbers.max(initial=0) >= len(names):
            raise ValueError(
                f"{key} has the label {numbers.max():g}, but {given} names {len(names)}"
            )
        return [None if n < 0 else names[int(n)] if names else str(int(n)) for n in numbers]

    def images(self, splits: list[str]) -> list[Images]:
        """Return each split's images as 8-bit (count, height, width, channels)."""
        keys = [self.require("x", split) for split in splits]
        return [to_bytes(_channels_last(key, self._arrays[key])) for key in keys]


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
    """Open an ``.npz`` within the size limit. Whatever goes wrong inside names the file."""
    try:
        with zipfile.ZipFile(path) as packed:
            size = sum(member.file_size for member in packed.infolist())
        if size > MAX_BYTES:
            raise ValueError(f"it unpacks to {size:,} bytes; the limit is {MAX_BYTES:,}")
        with np.load(path, allow_pickle=False) as arrays:
            yield arrays
    except InputError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy each have their own
        cause = str(getattr(error, "strerror", None) or error)
        if "pickle" in cause:
            cause = "it holds Python objects; save arrays of numbers or of text"
        raise InputError(f"{path} cannot be used: {cause.rstrip('.')}.") from None


def _channels_last(key: str, images: NDArray[Any]) -> NDArray[Any]:
    shape = images.shape
    if images.ndim == 2 and (side := math.isqrt(shape[1])) ** 2 == shape[1]:
        images = images.reshape(-1, side, side)
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim == 4 and images.shape[3] > 4 >= images.shape[1]:
        images = images.transpose(0, 2, 3, 1)
    if (
        images.ndim != 4
        or images.shape[3] > 4
        or not images.size
        or images.dtype.kind not in "buif"
    ):
        raise ValueError(
            f"{key} is {images.dtype} of shape {shape}; images are numbers of shape (count, "
            "height, width), with 1 to 4 channels as a second or last axis"
        )
    if images.shape[1] * images.shape[2] > MAX_PIXELS:
        raise ValueError(f"{key} has images of over {MAX_PIXELS:,} pixels")
    return images


def _text(value: Any) -> str:
    return (value.decode() if isinstance(value, bytes) else str(value)).strip()

"""Images that stay in a file until they are asked for, so that any number fits in memory."""

import hashlib
import mmap
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

CHUNK_BYTES = 2**24


class _File:
    """An open file of images. It stays readable if another process replaces it."""

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        self._descriptor, self.shape = os.open(path, os.O_RDONLY), shape
        self.digests: dict[int, bytes] = {}  # by row
        weakref.finalize(self, os.close, self._descriptor)
        self.read(np.arange(0))  # a file of the wrong size fails now

    def read(self, rows: NDArray[Any]) -> NDArray[np.uint8]:
        # Mapped for one read, since the pages of a lasting map count as the process's own.
        mapped = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        return np.frombuffer(mapped, np.uint8).reshape(self.shape).take(rows, axis=0)


class StoredImages:
    """Some rows of a file of 8-bit images. Indexing reads them, as it would an array's."""

    def __init__(self, file: _File, rows: NDArray[np.int64]) -> None:
        self._file, self._rows = file, rows
        self.shape = len(rows), *file.shape[1:]
        self.nbytes = int(np.prod(self.shape))

    @classmethod
    def open(cls, path: Path, shape: tuple[int, ...]) -> "StoredImages":
        """Return all the images of a file, whose first axis counts them."""
        return cls(_File(path, shape), np.arange(shape[0]))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> NDArray[np.uint8]:
        return self._file.read(self._rows[index])

    def __iter__(self) -> Iterator[NDArray[np.uint8]]:
        return (image for chunk in chunks(self) for image in chunk)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def subset(self, index: Any) -> "StoredImages":
        """Return some of these images, without reading them."""
        return StoredImages(self._file, self._rows[index])

    def digests(self) -> list[bytes]:
        """Return each image's SHA-256. A file's images are read for that only once."""
        known, rows = self._file.digests, self._rows.tolist()
        new = np.array([row for row in rows if row not in known], np.int64)
        for row, image in zip(new.tolist(), StoredImages(self._file, new), strict=True):
            known[row] = hashlib.sha256(image.data).digest()
        return [known[row] for row in rows]


def digests_of(images: NDArray[np.uint8] | StoredImages) -> list[bytes]:
    """Return the SHA-256 of each image's pixels."""
    if isinstance(images, StoredImages):
        return images.digests()
    return [hashlib.sha256(np.ascontiguousarray(each).data).digest() for each in images]


def chunks(array: NDArray[Any] | StoredImages) -> Iterator[NDArray[Any]]:
    """Yield consecutive rows, a few megabytes at a time."""
    rows = max(1, CHUNK_BYTES * len(array) // max(1, array.nbytes))
    return (array[start : start + rows] for start in range(0, len(array), rows))

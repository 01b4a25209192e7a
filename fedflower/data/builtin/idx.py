"""Reading IDX files, the format of MNIST and its relatives."""

import contextlib
import gzip
import math
import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedflower.data.builtin.download import reading
from fedflower.errors import InputError

GZIP_MAGIC = b"\x1f\x8b"
MAX_BYTES = 2**30  # the largest real file, EMNIST's by-class images, has 547 MB


def find(folder: Path, name: str) -> list[Path]:
    """Return the copies of an IDX file in a folder, under the names that people save it by."""
    dotted = name.replace("-idx", ".idx")  # as Windows unpackers and Kaggle name it
    names = [name, f"{name}.gz", dotted, f"{dotted}.gz", f"{name}/{name}", f"{name}/{dotted}"]
    return [folder / each for each in names if (folder / each).is_file()]


def read(copies: Iterable[Path], dimensions: int) -> NDArray[np.uint8]:
    """Return the array in the first valid copy; gzip is recognised by content, not by name."""
    *earlier, last = copies
    for path in earlier:
        with contextlib.suppress(InputError), reading(path):
            return _read(path, dimensions)
    with reading(last):
        return _read(last, dimensions)


def _read(path: Path, dimensions: int) -> NDArray[np.uint8]:
    with path.open("rb") as file:
        opener = gzip.open if file.read(2) == GZIP_MAGIC else open
    with opener(path, "rb") as file:
        header = file.read(4 + 4 * dimensions)
        if len(header) < 4 + 4 * dimensions or header[:4] != bytes([0, 0, 8, dimensions]):
            raise ValueError(f"it is not an IDX file of {'images' if dimensions > 1 else 'labels'}")
        shape = struct.unpack(f">{dimensions}I", header[4:])
        size = math.prod(shape)
        if not 0 < size <= MAX_BYTES:
            raise ValueError(f"its header announces {size:,} bytes; the limit is {MAX_BYTES:,}")
        body = file.read(size + 1)
    if len(body) != size:
        raise ValueError(
            f"it is {'shorter' if len(body) < size else 'longer'} than its header says"
        )
    return np.frombuffer(body, np.uint8).reshape(shape)

"""A model as named arrays, as a Flower record, and as the one vector that rules see."""

import functools
import io
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord
from numpy.lib import format as npy
from numpy.typing import NDArray

from .errors import BadReplyError
from .rules import Vector

Arrays = dict[str, NDArray[Any]]
BLOCK, LONGEST_HEADER = 2**15, 2**12


def to_record(arrays: Mapping[str, NDArray[Any]]) -> ArrayRecord:
    """Pack named arrays for a message."""
    return ArrayRecord({name: _encode(np.asarray(array)) for name, array in arrays.items()})


def from_record(record: ArrayRecord) -> Arrays:
    """Return read-only views of a record's arrays. Replies go through ``Layout.read`` instead."""
    return {name: decode(name, array) for name, array in record.items()}


def payload_bytes(record: ArrayRecord) -> int:
    """Return the bytes of the values in a record, without names and headers."""
    return sum(math.prod(a.shape) * np.dtype(a.dtype).itemsize for a in record.values())


def blocks(span: slice) -> Iterator[slice]:
    """Cut a span into pieces whose float64 temporaries stay in the cache."""
    return (slice(k, min(k + BLOCK, span.stop)) for k in range(span.start, span.stop, BLOCK))


def decode(name: str, array: Array) -> NDArray[Any]:
    """Return a read-only view of an untrusted array, allocating nothing on its header's word."""
    data = array.data
    try:
        digits = 2 if data[6:7] == b"\x01" else 4  # of the header's length, by the .npy version
        start = 8 + digits + int.from_bytes(data[8 : 8 + digits], "little")
        shape, fortran, dtype, dtype_name = _read_header(bytes(data[: min(start, LONGEST_HEADER)]))
        values = np.frombuffer(data, dtype, offset=start)
        values = values.reshape(shape, order="F" if fortran else "C")
    except Exception:  # NumPy's header parser lets tokenizer and recursion errors through
        raise BadReplyError(f"array {name!r} is not a sound NumPy array") from None
    if (shape, dtype_name) != (tuple(array.shape), array.dtype):
        raise BadReplyError(f"array {name!r} is not of the shape and dtype that it declares")
    return values


# Reading or writing a header costs more than a small array does, and a model has few kinds.
@functools.lru_cache(maxsize=1024)
def _read_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any], str]:
    file = io.BytesIO(header)
    newer = npy.read_magic(file) != (1, 0)
    shape, fortran, dtype = (npy.read_array_header_2_0 if newer else npy.read_array_header_1_0)(
        file
    )
    return shape, fortran, dtype, str(dtype)


@functools.lru_cache(maxsize=1024)
def _header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[bytes, str]:
    file = io.BytesIO()
    about = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(file, about)
    return file.getvalue(), str(dtype)


def _encode(array: NDArray[Any]) -> Array:
    if array.dtype.kind not in "fiub":
        return Array(array)
    header, dtype = _header(array.dtype, array.shape)
    data = b"".join((header, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data))
    return Array(dtype, array.shape, "numpy.ndarray", data)


class Layout:
    """The names, shapes and dtypes of a model, and where each float array lies in its vector."""

    def __init__(self, arrays: Arrays, buffers: Collection[str] = ()) -> None:
        if not arrays:
            raise ValueError("the model has no arrays")
        if unknown := set(buffers) - set(arrays):
            raise ValueError(f"buffers names arrays that the model lacks: {sorted(unknown)}")
        self.buffers = frozenset(buffers)
        self.shapes = {name: array.shape for name, array in arrays.items()}
        self.dtypes = {name: array.dtype for name, array in arrays.items()}
        self.spans: dict[str, slice] = {}
        self.integers: list[str] = []
        self.size = 0
        for name, array in arrays.items():
            if array.dtype.kind == "f":
                self.spans[name] = slice(self.size, self.size + array.size)
                self.size += array.size
            elif array.dtype.kind in "iub":
                self.integers.append(name)
            else:
                raise ValueError(f"array {name!r} is {array.dtype}; use floats or integers")
        self.trainable = [n for n in self.spans if n not in self.buffers and arrays[n].size]
        self.dtype = np.result_type(np.float32, *{self.dtypes[name] for name in self.spans})

    def read(self, record: ArrayRecord) -> Arrays:
        """Return a reply's arrays in the model's dtypes, or raise ``BadReplyError``."""
        return self.check({name: decode(name, array) for name, array in record.items()})

    def check(self, arrays: Arrays, *, finite: bool = True) -> Arrays:
        """Return arrays in the model's order and dtypes, or raise ``BadReplyError``."""
        if missing := [name for name in self.shapes if name not in arrays]:
            raise BadReplyError(f"array {missing[0]!r} is missing")
        if extra := [name for name in arrays if name not in self.shapes]:
            raise BadReplyError(f"array {extra[0][:80]!r} is not in the model")
        return {name: self._conform(name, arrays[name], finite) for name in self.shapes}

    def _conform(self, name: str, array: NDArray[Any], finite: bool) -> NDArray[Any]:
        """Check one array against the model. Another width of the same kind is converted."""
        dtype = self.dtypes[name]
        if array.shape != self.shapes[name]:
            raise BadReplyError(f"array {name!r} has shape {array.shape}, not {self.shapes[name]}")
        if array.dtype.kind not in ("f" if name in self.spans else "iub"):
            raise BadReplyError(f"array {name!r} has dtype {array.dtype}, not {dtype}")
        with np.errstate(over="ignore"):
            converted = array.astype(dtype, copy=False)
        if finite and not np.isfinite(converted).all():
            raise BadReplyError(f"array {name!r} has non-finite values (NaN or infinity)")
        if name not in self.spans and not np.array_equal(converted, array):
            raise BadReplyError(f"array {name!r} has values that do not fit {dtype}")
        return converted

    def flatten(self, arrays: Arrays) -> Vector:
        """Join the float arrays into a new vector."""
        vector = np.empty(self.size, self.dtype)
        for name, span in self.spans.items():
            vector[span] = arrays[name].reshape(-1)
        return vector

    def unflatten(self, vector: Vector, integers: Arrays, step: Vector | None = None) -> Arrays:
        """Cut a vector, plus any ``step``, into the model's arrays.

        The sum is taken in float64, and values beyond a dtype's range stop at its end.
        """
        arrays = dict(integers)
        for name, span in self.spans.items():
            limit = np.finfo(self.dtypes[name]).max
            flat = np.empty(span.stop - span.start, self.dtypes[name])
            for block in blocks(span):
                values = vector[block]
                if step is not None:
                    values = np.add(values, step[block], dtype=np.float64)
                flat[block.start - span.start : block.stop - span.start] = values.clip(
                    -limit, limit
                )
            arrays[name] = flat.reshape(self.shapes[name])
        return {name: arrays[name] for name in self.shapes}

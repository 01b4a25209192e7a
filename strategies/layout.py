"""A model as named arrays, as a Flower record, and as the one vector that rules see."""

import io
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord
from numpy.lib import format as npy
from numpy.typing import NDArray

from .errors import BadReplyError
from .rules import Vector

Arrays = dict[str, NDArray[Any]]


def to_record(arrays: Mapping[str, NDArray[Any]]) -> ArrayRecord:
    """Pack named arrays for a message."""
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})


def from_record(record: ArrayRecord) -> Arrays:
    """Unpack a trusted record. Replies go through ``Layout.read`` instead."""
    return {name: array.numpy() for name, array in record.items()}


def payload_bytes(record: ArrayRecord) -> int:
    """Return the bytes of the values in a record, without names and headers."""
    return sum(math.prod(a.shape) * np.dtype(a.dtype).itemsize for a in record.values())


def decode(name: str, array: Array) -> NDArray[Any]:
    """Return a read-only view of an untrusted array, allocating nothing on its header's word."""
    file = io.BytesIO(array.data)
    try:
        newer = npy.read_magic(file) != (1, 0)
        read_header = npy.read_array_header_2_0 if newer else npy.read_array_header_1_0
        shape, fortran, dtype = read_header(file)
        values = np.frombuffer(array.data, dtype, offset=file.tell())
        values = values.reshape(shape, order="F" if fortran else "C")
    except Exception:  # NumPy's header parser lets tokenizer and recursion errors through
        raise BadReplyError(f"array {name!r} is not a sound NumPy array") from None
    if (shape, str(dtype)) != (tuple(array.shape), array.dtype):
        raise BadReplyError(f"array {name!r} is not of the shape and dtype that it declares")
    return values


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

    def unflatten(self, vector: Vector, integers: Arrays) -> Arrays:
        """Cut a vector into the model's arrays. Values beyond a dtype's range stop at its end."""
        arrays = dict(integers)
        for name, span in self.spans.items():
            limit = np.finfo(self.dtypes[name]).max
            values = np.clip(vector[span], -limit, limit).astype(self.dtypes[name])
            arrays[name] = values.reshape(self.shapes[name])
        return {name: arrays[name] for name in self.shapes}

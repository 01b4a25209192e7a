"""The model spec: it checks a reply's arrays, and joins them into the vector that rules see."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from flwr.app import ArrayRecord
from numpy.typing import NDArray

from ..errors import BadReplyError
from ..rules import Vector
from .arrays import Arrays, from_record

BLOCK = 2**15


def blocks(span: slice) -> Iterator[slice]:
    """Cut a span into pieces whose float64 temporaries stay in the cache."""
    return (slice(k, min(k + BLOCK, span.stop)) for k in range(span.start, span.stop, BLOCK))


class ModelSpec:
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
        return self.check(from_record(record))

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
        """Cut a vector, plus any ``step``, into float arrays, and take the rest from ``integers``.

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

"""A model as named arrays, as a Flower record, and as the vector that rules see."""

import functools
import io
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict
from numpy.lib import format as npy
from numpy.typing import NDArray

from ..errors import BadReplyError
from ..internals import HeldArray, array_of, record_of
from ..rules import Vector

Arrays = dict[str, NDArray[Any]]
Kind = TypeVar("Kind")
LONGEST_HEADER, BLOCK = 2**12, 2**15


class Checked(Arrays):
    """Arrays that ``ModelSpec.check`` has passed. No float in them is larger than ``norm``."""

    norm = math.inf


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
        checked = Checked({name: self._conform(name, arrays[name]) for name in self.shapes})
        if finite:  # one quick pass spares an ordinary reply the exact checks, here and later
            floats = [checked[name] for name in self.spans]
            checked.norm = math.sqrt(sum(float(np.vdot(each, each)) for each in floats))
            for name in () if checked.norm < math.inf else self.spans:
                if not np.isfinite(checked[name]).all():
                    raise BadReplyError(f"array {name!r} has non-finite values (NaN or infinity)")
        return checked

    def _conform(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        """Check one array against the model. Another width of the same kind is converted."""
        dtype = self.dtypes[name]
        if array.shape != self.shapes[name]:
            raise BadReplyError(f"array {name!r} has shape {array.shape}, not {self.shapes[name]}")
        if array.dtype.kind not in ("f" if name in self.spans else "iub"):
            raise BadReplyError(f"array {name!r} has dtype {array.dtype}, not {dtype}")
        converted = array
        if array.dtype != dtype:
            with np.errstate(over="ignore"):
                converted = array.astype(dtype)
        if name not in self.spans and not np.array_equal(converted, array):
            raise BadReplyError(f"array {name!r} has values that do not fit {dtype}")
        return converted

    def flatten(self, arrays: Arrays) -> Vector:
        """Join the float arrays into a new vector."""
        vector = np.empty(self.size, self.dtype)
        for name, span in self.spans.items():
            vector[span] = arrays[name].reshape(-1)
        return vector

    def moved(self, start: Arrays, change: Vector) -> Arrays:
        """Return ``start`` with a change added to its float arrays, as ``from_record`` gives them.

        The sum is taken in float64, and values beyond a dtype's range stop at its end.
        """
        arrays = dict(start)
        for name, span in self.spans.items():
            limit, values, step = np.finfo(self.dtypes[name]).max, start[name].ravel(), change[span]
            flat = np.empty(len(values), self.dtypes[name])
            for block in blocks(len(values)):
                flat[block] = np.add(values[block], step[block], dtype=float).clip(-limit, limit)
            arrays[name] = decode(name, _encode(flat.reshape(self.shapes[name])))
        return {name: arrays[name] for name in self.shapes}

    def change(self, start: Arrays, end: Arrays) -> Vector:
        """Return ``end`` less ``start`` as a float64 vector, which may overflow to infinity."""
        with np.errstate(over="ignore"):
            return np.subtract(self.flatten(end), self.flatten(start), dtype=np.float64)


def blocks(length: int) -> Iterator[slice]:
    """Cut a length into pieces whose float64 temporaries stay in the cache."""
    return (slice(start, start + BLOCK) for start in range(0, length, BLOCK))


def records_of(content: RecordDict, kind: type[Kind]) -> dict[str, Kind]:
    """Return the records of one kind, in a tenth of the time of ``content.array_records``."""
    return {name: record for name, record in content.items() if isinstance(record, kind)}


def model_record_name(content: RecordDict, usual: str) -> str:
    """Return the name of the record that holds the model: the usual one, or the only one."""
    names = list(records_of(content, ArrayRecord))
    if usual not in names and len(names) != 1:
        raise BadReplyError(f"the reply has {len(names)} array records, not one")
    return usual if usual in names else names[0]


def to_record(arrays: Mapping[str, NDArray[Any]]) -> ArrayRecord:
    """Pack named arrays for a message. Those that ``from_record`` gave are not copied."""
    return record_of({name: _encode(np.asarray(array)) for name, array in arrays.items()})


def to_local_record(arrays: Mapping[str, NDArray[Any]]) -> ArrayRecord:
    """Pack arrays for a message that stays in this process. Read-only ones are not serialised."""
    packed: dict[str, Array] = {}
    for name, array in arrays.items():
        if array.flags.writeable:
            packed[name] = _encode(array)
        else:
            packed[name] = HeldArray.of(array, _header(array.dtype, array.shape)[1])
    return record_of(packed)


def from_record(record: ArrayRecord) -> Arrays:
    """Return read-only views of a record's arrays. A reply goes through ``ModelSpec.read``."""
    return {name: decode(name, array) for name, array in record.items()}


def payload_bytes(record: ArrayRecord) -> int:
    """Return the bytes of the values in a record, without names and headers."""
    return sum(math.prod(a.shape) * _item_size(a.dtype) for a in record.values())


def decode(name: str, array: Array, *, is_declared: bool = True) -> NDArray[Any]:
    """Return a read-only view of an untrusted array, allocating nothing on its header's word."""
    if isinstance(array, HeldArray) and array.is_held:
        return array.values
    data = array.data
    try:
        digits = 2 if data[6:7] == b"\x01" else 4  # of the header's length, by the .npy version
        start = 8 + digits + int.from_bytes(data[8 : 8 + digits], "little")
        shape, fortran, dtype, dtype_name = _read_header(bytes(data[: min(start, LONGEST_HEADER)]))
        values = np.frombuffer(data, dtype, offset=start)
        values = values.reshape(shape, order="F" if fortran else "C")
        if (values.shape, values.dtype) != (shape, dtype):
            raise ValueError("NumPy fills in a negative length, and unfolds a dtype of subarrays")
    except Exception:  # NumPy's header parser lets tokenizer and recursion errors through
        raise BadReplyError(f"array {name!r} is not a valid NumPy array") from None
    if is_declared and (shape, dtype_name) != (tuple(array.shape), array.dtype):
        raise BadReplyError(f"array {name!r} is not of the shape and dtype that it declares")
    return values


@functools.lru_cache(maxsize=64)
def _item_size(dtype: str) -> int:
    return int(np.dtype(dtype).itemsize)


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
    data: Any = array.base.base if isinstance(array.base, np.ndarray) else array.base
    is_whole = isinstance(data, bytes) and len(data) == len(header) + array.nbytes
    if not (is_whole and data.startswith(header) and array.flags.c_contiguous):
        data = b"".join((header, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data))
    return array_of(dtype, array.shape, "numpy.ndarray", data)

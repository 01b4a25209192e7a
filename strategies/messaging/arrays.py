"""A model as named arrays, and as a Flower record."""

import functools
import io
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict
from numpy.lib import format as npy
from numpy.typing import NDArray

from ..errors import BadReplyError
from ..internals import array_of

Arrays = dict[str, NDArray[Any]]
Kind = TypeVar("Kind")
LONGEST_HEADER = 2**12


def records_of(content: RecordDict, kind: type[Kind]) -> dict[str, Kind]:
    """Return the records of one kind, in a tenth of the time of ``content.array_records``."""
    return {name: record for name, record in content.items() if isinstance(record, kind)}


def to_record(arrays: Mapping[str, NDArray[Any]]) -> ArrayRecord:
    """Pack named arrays for a message."""
    record = ArrayRecord()  # given a dict, it would build each array again
    for name, array in arrays.items():
        record[name] = _encode(np.asarray(array))
    return record


def from_record(record: ArrayRecord) -> Arrays:
    """Return read-only views of a record's arrays. A reply goes through ``ModelSpec.read``."""
    return {name: decode(name, array) for name, array in record.items()}


def payload_bytes(record: ArrayRecord) -> int:
    """Return the bytes of the values in a record, without names and headers."""
    return sum(math.prod(a.shape) * _item_size(a.dtype) for a in record.values())


def decode(name: str, array: Array, *, is_declared: bool = True) -> NDArray[Any]:
    """Return a read-only view of an untrusted array, allocating nothing on its header's word."""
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
    data = b"".join((header, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data))
    return array_of(dtype, array.shape, "numpy.ndarray", data)

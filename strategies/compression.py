"""Unbiased compression of the updates on an uplink (Liu et al., arXiv 2103.14272).

In a compressed record, each trainable array is replaced by the bytes of its packed change.
Buffers and integer arrays travel exactly. There is no error feedback, since clients keep no state.
"""

import functools
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord
from numpy.typing import NDArray

from .errors import BadReplyError
from .messaging import Arrays, ModelSpec, from_record, records_of, to_record
from .messaging.arrays import model_record_name
from .rules import Vector

STYPE = "fedflower.compressed"  # a packed array's serialisation type
ERROR_KEY = "compression-error"
Bytes = NDArray[np.uint8]


class Compressor(ABC):
    """Packs an update, one array at a time, into bytes whose length the receiver knows."""

    @abstractmethod
    def _length(self, size: int, dtype: np.dtype[Any]) -> int:
        """Return the bytes that ``size`` values are packed into."""

    @abstractmethod
    def _encode(self, values: Vector, rng: np.random.Generator) -> Bytes:
        """Pack one array's update."""

    @abstractmethod
    def _decode(self, packed: Bytes, size: int, dtype: np.dtype[Any]) -> Vector:
        """Return an unbiased estimate of what was packed, in float64."""

    @abstractmethod
    def _as_config(self) -> dict[str, float]:
        """Return the config entry that asks a client for this compressor."""

    def pack(
        self, base: Arrays, model: Arrays, spec: ModelSpec, rng: np.random.Generator
    ) -> tuple[ArrayRecord, float]:
        """Return the record that stands for ``model``, and the error |Q(x) - x|² / |x|²."""
        packed, error, norm = {}, 0.0, 0.0
        for name in spec.trainable:
            update = np.subtract(model[name], base[name], dtype=spec.dtype).reshape(-1)
            packed[name] = self._encode(update, rng)
            estimate = self._decode(packed[name], len(update), spec.dtype)
            error += float(np.square(estimate - update).sum())
            norm += float(np.square(update, dtype=np.float64).sum())
        record = to_record(model | packed)
        for name in packed:
            record[name].stype = STYPE
        return record, error / norm if norm else 0.0

    def unpack(self, base: Arrays, record: ArrayRecord, spec: ModelSpec) -> Arrays:
        """Return the arrays that a record stands for, compressed or not. They are not checked."""
        arrays = from_record(record)
        for name in spec.trainable:
            if name in record and record[name].stype == STYPE:
                packed, length = arrays[name], self._length(base[name].size, spec.dtype)
                if packed.dtype != np.uint8 or packed.shape != (length,):
                    raise BadReplyError(f"compressed array {name!r} is not {length} bytes")
                with np.errstate(all="ignore"):
                    update = self._decode(packed, base[name].size, spec.dtype)
                    arrays[name] = np.asarray(base[name] + update.reshape(base[name].shape))
        return arrays

    def request(
        self, spec: ModelSpec, sums: Collection[str], rng: np.random.Generator
    ) -> dict[str, Any]:
        """Return the config entries by which ``compression_mod`` packs the model and ``sums``."""
        seed, buffers = int(rng.integers(2**63)), sorted(spec.buffers)
        entries = {"compression-seed": seed, "buffers": buffers, "compressed-sums": sorted(sums)}
        return self._as_config() | entries


@dataclass(frozen=True, kw_only=True)
class Sparsify(Compressor):
    """Send a random share ``keep`` of each array's entries, scaled up to stay unbiased.

    A bit for each entry says which were kept, so 0.1 is 7.6 times smaller than float32.
    """

    keep: float = 0.1

    def __post_init__(self) -> None:
        if not 0 < self.keep <= 1:
            raise ValueError(f"keep must be above 0 and at most 1, not {self.keep}.")

    def _kept(self, size: int) -> int:
        return max(1, size - math.floor(size * (1 - self.keep) + 1e-9))

    def _length(self, size: int, dtype: np.dtype[Any]) -> int:
        return math.ceil(size / 8) + self._kept(size) * dtype.itemsize

    def _encode(self, values: Vector, rng: np.random.Generator) -> Bytes:
        mask = np.zeros(len(values), bool)
        mask[rng.choice(len(values), self._kept(len(values)), replace=False)] = True
        return np.concatenate([np.packbits(mask), values[mask].view(np.uint8)])

    def _decode(self, packed: Bytes, size: int, dtype: np.dtype[Any]) -> Vector:
        mask = np.unpackbits(packed[: math.ceil(size / 8)], count=size).astype(bool)
        kept = np.frombuffer(packed[math.ceil(size / 8) :].tobytes(), dtype)
        if mask.sum() != len(kept):
            raise BadReplyError("the compressed update's mask does not match its values")
        values = np.zeros(size)
        values[mask] = kept
        return values * (size / len(kept))  # not 1 / keep, which is biased on small arrays

    def _as_config(self) -> dict[str, float]:
        return {"compression-keep": float(self.keep)}


@dataclass(frozen=True, kw_only=True)
class StochasticRounding(Compressor):
    """Round each entry at random to a multiple of |x| / 2^bits (QSGD, arXiv 1610.02132).

    The signed levels take ``bits`` + 2 bits each, so 4 is 5.3 times smaller than float32.
    """

    bits: int = 4

    def __post_init__(self) -> None:
        if not (isinstance(self.bits, Integral) and 1 <= self.bits <= 30):
            raise ValueError(f"bits must be a whole number from 1 to 30, not {self.bits}.")

    def _length(self, size: int, dtype: np.dtype[Any]) -> int:
        return 8 + math.ceil(size * (self.bits + 2) / 8)

    def _encode(self, values: Vector, rng: np.random.Generator) -> Bytes:
        levels, exact = 2**self.bits, values.astype(np.float64)
        norm = np.sqrt(np.square(exact).sum(keepdims=True))
        scaled = np.nan_to_num(exact / (norm[0] or 1) * levels)  # a NaN travels in the norm
        rounded = np.clip(np.floor(scaled + rng.random(len(values))), -levels, levels)
        codes = (rounded + levels).astype(np.uint32)
        planes = [(codes >> bit & 1).astype(np.uint8) for bit in range(self.bits + 2)]
        return np.concatenate([norm.view(np.uint8), np.packbits(np.concatenate(planes))])

    def _decode(self, packed: Bytes, size: int, dtype: np.dtype[Any]) -> Vector:
        levels, codes = 2**self.bits, np.zeros(size)
        planes = np.unpackbits(packed[8:], count=size * (self.bits + 2)).reshape(-1, size)
        for bit, plane in enumerate(planes):
            codes += plane * 2.0**bit
        codes -= levels
        codes *= np.frombuffer(packed[:8].tobytes())[0] / levels
        return codes

    def _as_config(self) -> dict[str, float]:
        return {"compression-bits": int(self.bits)}


def compression_mod(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    """Compress a ClientApp's replies where the strategy asks. Put it first in ``mods``."""
    configs = records_of(message.content, ConfigRecord).values()
    config: Any = next((each for each in configs if "compression-seed" in each), None)
    if config is None:
        return call_next(message, context)
    compressor: Compressor
    if "compression-keep" in config:
        compressor = Sparsify(keep=config["compression-keep"])
    else:
        compressor = StochasticRounding(bits=config["compression-bits"])
    sent = model_record_name(message.content, "arrays")
    base = from_record(message.content.array_records[sent])
    spec = ModelSpec(base, config["buffers"])
    rng = np.random.default_rng(config["compression-seed"])
    if (reply := call_next(message, context)).has_error():
        return reply
    try:
        name = model_record_name(reply.content, sent)
        model = spec.read(reply.content.array_records[name])
    except BadReplyError:
        return reply  # the receiver will name the fault, or take it for an abstention
    packed, error = compressor.pack(base, model, spec, rng)
    reply.content[name] = packed
    for name in reply.content.array_records.keys() & config["compressed-sums"]:
        record = reply.content.array_records[name]
        sums = {key: array.astype(np.float32) for key, array in from_record(record).items()}
        zeros = {key: np.zeros_like(array) for key, array in sums.items()}
        reply.content[name], _ = compressor.pack(zeros, sums, ModelSpec(sums), rng)
    metrics = next(iter(reply.content.metric_records.values()), MetricRecord())
    metrics[ERROR_KEY] = error
    for key in spec.trainable:
        vars(packed[key])["numpy"] = functools.partial(_unpacked_for_a_mod, model[key], metrics)
    return reply


def _unpacked_for_a_mod(array: NDArray[Any], metrics: MetricRecord) -> NDArray[Any]:
    """Stand in for a packed array's ``numpy()``, so that an outer mod can clip the whole model.

    Such a mod replaces the packed arrays with its own. Only ``data`` travels, so this does not.
    """
    if metrics.pop(ERROR_KEY, None) is not None:
        logging.getLogger("flwr").warning(
            "A mod reads the reply after compression_mod, so the model is sent whole. To compress "
            "it, put compression_mod first: mods=[compression_mod, ...]"
        )
    return array.copy()

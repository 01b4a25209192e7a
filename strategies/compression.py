"""Unbiased compression of the updates on an uplink (Liu et al., arXiv 2103.14272).

A compressed reply holds one array of bytes under ``KEY``: the update to each trainable array,
packed in the model's order. Buffers and integer arrays travel beside it, exactly. There is no
error feedback, since clients keep no state.
"""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message
from numpy.typing import NDArray

from .errors import BadReplyError
from .internals import enclosing_clipping_mod
from .messaging import Arrays, ModelSpec, decode, from_record, records_of, to_record
from .messaging.replies import model_record_name
from .rules import Vector

KEY, ERROR_KEY = "compressed-update", "compression-error"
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
        pieces, error, norm = [np.empty(0, np.uint8)], 0.0, 0.0
        for name in spec.trainable:
            update = np.subtract(model[name], base[name], dtype=spec.dtype).reshape(-1)
            pieces.append(self._encode(update, rng))
            estimate = self._decode(pieces[-1], len(update), spec.dtype)
            error += float(np.square(estimate - update).sum())
            norm += float(np.square(update, dtype=np.float64).sum())
        exact = {name: model[name] for name in spec.shapes if name not in spec.trainable}
        return to_record(exact | {KEY: np.concatenate(pieces)}), error / norm if norm else 0.0

    def unpack(self, base: Arrays, record: ArrayRecord, spec: ModelSpec) -> Arrays:
        """Return the checked model that a compressed record stands for."""
        packed = decode(KEY, record[KEY])
        lengths = [self._length(base[name].size, spec.dtype) for name in spec.trainable]
        if packed.dtype != np.uint8 or packed.shape != (sum(lengths),):
            raise BadReplyError(f"the compressed update is not the {sum(lengths)} bytes asked for")
        arrays = {name: decode(name, array) for name, array in record.items() if name != KEY}
        for name, piece in zip(spec.trainable, np.split(packed, np.cumsum(lengths)), strict=False):
            with np.errstate(all="ignore"):  # the result is checked
                update = self._decode(piece, base[name].size, spec.dtype)
                arrays[name] = np.asarray(base[name] + update.reshape(base[name].shape))
        return spec.check(arrays)

    def request(self, spec: ModelSpec, rng: np.random.Generator) -> dict[str, Any]:
        """Return the config entries that ``compression_mod`` acts on."""
        seed = int(rng.integers(2**63))
        return self._as_config() | {"compression-seed": seed, "buffers": sorted(spec.buffers)}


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
    if other := enclosing_clipping_mod():
        logging.getLogger("flwr").warning(
            "%s cannot clip a compressed reply, so this one is sent whole. To compress it, "
            "put compression_mod first: mods=[compression_mod, %s]",
            other,
            other,
        )
        return call_next(message, context)
    compressor: Compressor
    if "compression-keep" in config:
        compressor = Sparsify(keep=config["compression-keep"])
    else:
        compressor = StochasticRounding(bits=config["compression-bits"])
    sent = model_record_name(message.content, "arrays")
    base = from_record(message.content.array_records[sent])
    spec, rng = (
        ModelSpec(base, config["buffers"]),
        np.random.default_rng(config["compression-seed"]),
    )
    if (reply := call_next(message, context)).has_error():
        return reply
    try:
        name = model_record_name(reply.content, sent)
        model = spec.read(reply.content.array_records[name])
    except BadReplyError:
        return reply  # the receiver will name the fault, or take it for an abstention
    reply.content[name], error = compressor.pack(base, model, spec, rng)
    for metrics in list(reply.content.metric_records.values())[:1]:
        metrics[ERROR_KEY] = error
    return reply

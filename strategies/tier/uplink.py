"""An uplink, from clients or from edges: where a reply becomes a checked update, and back."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from ..compression import ERROR_KEY, Compressor
from ..errors import BadReplyError
from ..messaging import MAX_COUNT, Arrays, from_record, reason_of, records_of, to_record
from ..messaging.arrays import model_record_name, payload_bytes
from ..report import Metrics
from ..sampling import stream
from .options import Options
from .payloads import Payload
from .update import MODEL, NoUpdate, Step, Update


@dataclass(frozen=True)
class Uplink:
    """The payloads that a tier expects, the names of the records, and any compression."""

    payloads: Mapping[str, Payload]
    options: Options
    compressor: Compressor | None = None

    def read(
        self, sender: str, reply: Message | RecordDict, base: Arrays | None
    ) -> Update | NoUpdate:
        """Check a reply to the model ``base``. A reply to an evaluation has none."""
        if isinstance(reply, Message):
            if reply.has_error():
                return NoUpdate(sender, reason_of(reply))
            reply = reply.content
        try:
            weight, metrics = _read_metrics(reply, self.options.weighted_by_key)
            if not weight or base is None:
                return Update(sender, weight, metrics)
            records = records_of(reply, ArrayRecord)
            records[MODEL] = records.pop(model_record_name(reply, self.options.arrayrecord_key))
            payloads, nbytes = {}, 0
            for name, payload in self.payloads.items():
                record = records.pop(name, ArrayRecord())
                if record or name == MODEL:  # a client may have no statistics
                    payloads[name] = payload.check(self._unpacked(payload, record, base))
                    nbytes += payload_bytes(record)
        except BadReplyError as fault:
            return NoUpdate(sender, str(fault))
        return Update(sender, weight, metrics, payloads, base, nbytes, records)

    def write(self, update: Update, rng: np.random.Generator | None = None) -> RecordDict:
        """Return the content of the reply for an update. With ``rng``, it may be compressed."""
        metrics = MetricRecord({**update.metrics, self.options.weighted_by_key: update.weight})
        content = RecordDict({"metrics": metrics})
        for name, arrays in update.payloads.items():
            payload, key = self.payloads[name], name
            if name == MODEL:
                key = self.options.arrayrecord_key
            if self.compressor and payload.compress and rng:
                origin = payload.origin(update.base)
                content[key], error = self.compressor.pack(origin, arrays, payload.spec, rng)
                metrics.setdefault(ERROR_KEY, error)  # the model's
            else:
                content[key] = to_record(arrays)
        return content

    def write_compressed(self, update: Update, step: Step, tier_id: int) -> RecordDict:
        """Return the content of a tier's reply, compressed if the link asks for that."""
        return self.write(
            update, stream(self.options.seed, "edge compression", step.number, tier_id)
        )

    def _unpacked(self, payload: Payload, record: ArrayRecord, base: Arrays) -> Arrays:
        if self.compressor and payload.compress:
            return self.compressor.unpack(payload.origin(base), record, payload.spec)
        return from_record(record)


def _read_metrics(content: RecordDict, weight_key: str) -> tuple[float, Metrics]:
    """Return a reply's weight and its other finite metrics, or raise ``BadReplyError``."""
    found: Metrics = {}
    for record in records_of(content, MetricRecord).values():
        for key, value in record.items():
            found[key] = [*value] if isinstance(value, list) else value
    weight = found.pop(weight_key, None)
    if weight is None:
        raise BadReplyError(f"the reply has no {weight_key!r}")
    if isinstance(weight, list) or not 0 <= weight <= MAX_COUNT:
        raise BadReplyError(f"{weight_key!r} is {str(weight)[:40]}, not a count of 0 or more")
    return weight, {key: value for key, value in found.items() if _is_finite(value)}


def _is_finite(value: float | list[float]) -> bool:
    try:
        return all(map(math.isfinite, value if isinstance(value, list) else [value]))
    except OverflowError:
        return False

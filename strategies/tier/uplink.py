"""An uplink, from clients or from edges: where a reply becomes a typed update, and back."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from ..compression import ERROR_KEY, KEY, Compressor
from ..errors import BadReplyError
from ..messaging.arrays import Arrays, payload_bytes, records_of, to_record
from ..messaging.model_spec import ModelSpec
from ..messaging.replies import (
    Metrics,
    NoUpdate,
    Update,
    is_finite,
    mean_metrics,
    model_record_name,
    read_metrics,
    reason_of,
)
from .options import Options
from .statistics import STATISTICS, MethodRequest, as_record

MOST_POOLED, LONGEST_NAME = 64, 100


@dataclass(frozen=True)
class Uplink:
    """The model that a tier expects, the names of the records, and any compression.

    One update on it holds the statistics of at most ``replies`` replies of clients.
    """

    spec: ModelSpec
    options: Options
    compressor: Compressor | None
    request: MethodRequest
    replies: int = 1

    def read(
        self, sender: str, reply: Message | RecordDict, base: Arrays | None
    ) -> Update | NoUpdate:
        """Check a reply to the model ``base``. A reply to an evaluation has none."""
        if isinstance(reply, Message):
            if reply.has_error():
                return NoUpdate(sender, reason_of(reply))
            reply = reply.content
        try:
            weight, metrics = read_metrics(reply, self.options.weighted_by_key)
            if not weight or base is None:
                return Update(sender, weight, metrics)
            records = records_of(reply, ArrayRecord)
            record = records.pop(model_record_name(reply, self.options.arrayrecord_key))
            if self.compressor and KEY in record:
                arrays = self.compressor.unpack(base, record, self.spec)
            else:
                arrays = self.spec.read(record)
            nbytes, statistics = payload_bytes(record), {}
            if self.request.ranges and (record := records.pop(STATISTICS, ArrayRecord())):
                statistics = self.request.checked(record, self.replies)
                nbytes += payload_bytes(record)
        except BadReplyError as fault:
            return NoUpdate(sender, str(fault))
        return Update(sender, weight, metrics, arrays, base, nbytes, statistics, records)

    def write(self, update: Update, rng: np.random.Generator | None = None) -> RecordDict:
        """Return the content of the reply for an update. With ``rng``, it may be compressed."""
        metrics = MetricRecord({**update.metrics, self.options.weighted_by_key: update.weight})
        if not update.arrays:
            return RecordDict({"metrics": metrics})
        if self.compressor and rng:
            record, metrics[ERROR_KEY] = self.compressor.pack(
                update.base, update.arrays, self.spec, rng
            )
        else:
            record = to_record(update.arrays)
        arrays = {self.options.arrayrecord_key: record, **as_record(update.statistics)}
        return RecordDict({**arrays, "metrics": metrics})


def pooled_metrics(updates: Sequence[Update]) -> Metrics:
    """Return the weighted mean of the clients' metrics, for an edge or a group to send up.

    Only the commonest scalars go, so that no client can make its edge's reply too large.
    """
    counts = Counter(
        key
        for update in updates
        for key, value in update.metrics.items()
        if not isinstance(value, list) and len(key) <= LONGEST_NAME and key != ERROR_KEY
    )
    keys = [key for key, _ in counts.most_common(MOST_POOLED)]
    chosen = (
        (u.weight, {key: u.metrics[key] for key in keys if key in u.metrics}) for u in updates
    )
    means = mean_metrics(chosen, ERROR_KEY) or MetricRecord()  # the total gets an unused key
    return {
        key: mean for key in keys if isinstance(mean := means.get(key), float) and is_finite(mean)
    }

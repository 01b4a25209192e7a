"""One tier's step, the same at an edge and at the cloud: check, combine, add to the model."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from flwr.app import ArrayRecord, Message

from .aggregators import aggregator_for
from .compression import KEY, Compressor
from .errors import BadReplyError, RoundError
from .layout import Arrays, Layout, payload_bytes
from .observer import Observer
from .replies import model_record_name, read_metrics
from .rounds import Aggregation, Answer, Drop, Place, RoundReport
from .rules import Rule, Vector, min_updates
from .rules.means import Mean

TooFew = Literal["skip", "error", "mean"]


@dataclass(frozen=True)
class Combined:
    """A tier's result: an update to the base's vector, and the new integer arrays."""

    base: Vector
    update: Vector
    integers: Arrays
    updates: int
    weight: float

    def model(self, layout: Layout, step: Vector | None = None) -> Arrays:
        """Return the base moved by the update, or by ``step`` in its place."""
        moved = np.add(self.base, self.update if step is None else step, dtype=np.float64)
        return layout.unflatten(moved, self.integers)


class Tier:
    """Takes replies one at a time, in a fixed order, and writes what it does to the report."""

    def __init__(
        self,
        place: Place,
        base: Arrays,
        layout: Layout,
        rule: Rule,
        too_few: TooFew,
        report: RoundReport,
        observer: Observer,
    ) -> None:
        self.place = place
        self.lost = False
        self._layout, self._rule, self._too_few, self._report = layout, rule, too_few, report
        self._observer = observer
        self._base = layout.flatten(base)
        self._aggregator = aggregator_for(rule)
        self._aggregator.begin(self._base)
        self._fallback = None
        if too_few == "mean" and min_updates(rule) > 1:
            self._fallback = aggregator_for(Mean())
            self._fallback.begin(self._base)
        self._integers: list[Arrays] = []
        self._weight = 0.0
        self._abstentions = 0

    def receive(
        self, party: str, reply: Message, sent: Arrays, compressor: Compressor | None
    ) -> Answer | None:
        """Check a client's reply to the model ``sent`` and add it, or drop it by name."""
        try:
            count, metrics = read_metrics(reply)
            if count:
                record = reply.content.array_records[model_record_name(reply)]
                arrays = self.read(record, sent, compressor)
                self.add(arrays, count)
                self._report.traffic["client_to_edge"] += payload_bytes(record)
                self._observer.client(self.place, party, sent, arrays, reply)
            else:
                self.abstain()
        except BadReplyError as fault:
            self.drop(party, str(fault))
            return None
        self._report.answers.append(Answer(self.place, party, count, metrics))
        return self._report.answers[-1]

    def read(self, record: ArrayRecord, sent: Arrays, compressor: Compressor | None) -> Arrays:
        """Return the checked model in a record, which may be compressed if that was asked for."""
        if compressor and KEY in record:
            return compressor.unpack(sent, record, self._layout)
        return self._layout.read(record)

    def add(self, arrays: Arrays, count: float) -> None:
        """Add a model that is known to fit the layout."""
        vector = self._layout.flatten(arrays)
        with np.errstate(over="ignore", invalid="ignore"):  # the result is checked
            self._aggregator.add(vector, count)
            if self._fallback:
                self._fallback.add(vector, count)
        self._integers.append({name: arrays[name].copy() for name in self._layout.integers})
        self._weight += count

    def abstain(self) -> None:
        """Count a party that is well but has nothing to say."""
        self._abstentions += 1

    def drop(self, party: str, reason: str) -> None:
        """Name a party whose reply cannot be used."""
        self._report.dropped.append(Drop(self.place, party, reason))

    def finish(self) -> Combined | None:
        """Combine what was added, or say why the tier sits out and return ``None``.

        Afterwards ``lost`` tells whether faults were the cause. They were not if the parties
        that abstained would have been enough.
        """
        updates, needed = len(self._integers), min_updates(self._rule)
        aggregator, trimmed = self._aggregator, getattr(self._rule, "trimmed", None)
        if updates < needed:
            why = self._shortage(updates, needed)
            if updates and self._too_few == "error":
                raise RoundError(f"{self.place}: {why}, and too-few is 'error'")
            if not (updates and self._fallback):
                self._sit_out(
                    why, lost=updates + self._abstentions < (1 if self._fallback else needed)
                )
                return None
            self._report.notes.append(f"{self.place}: {why}; took their plain mean instead")
            aggregator, trimmed = self._fallback, None
        update = aggregator.finish()
        if not np.isfinite(update).all():
            self._sit_out("the rule's output has non-finite values", lost=True)
            return None
        cut = trimmed(updates) if trimmed else None
        self._report.aggregations.append(Aggregation(self.place, updates, cut))
        return Combined(self._base, update, self._lower_medians(), updates, self._weight)

    def _shortage(self, updates: int, needed: int) -> str:
        why = f"too few updates for the rule ({updates} of {needed})" if updates else "no update"
        if self._abstentions:
            why += f", as {self._abstentions} abstained with 0 examples to train on"
        return why

    def _sit_out(self, why: str, *, lost: bool) -> None:
        self.lost = lost
        self._report.notes.append(f"{self.place}: {why}; its model is unchanged")

    def _lower_medians(self) -> Arrays:
        middle = (len(self._integers) - 1) // 2
        return {
            name: np.asarray(np.sort([each[name] for each in self._integers], axis=0)[middle])
            for name in self._layout.integers
        }

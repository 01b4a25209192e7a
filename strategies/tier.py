"""One tier's step, the same at an edge and at the cloud: check, combine, add to the model."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from flwr.app import Message

from .aggregators import RunningMean
from .compression import Compressor, read_model
from .errors import BadReplyError, RoundError
from .layout import Arrays, Layout, payload_bytes
from .observer import Observer
from .replies import model_record_name, read_metrics
from .rounds import Aggregation, Answer, Drop, Place, RoundReport
from .rules import Vector, name_of
from .tier_rule import TierRule, min_updates, trimmed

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
        return layout.unflatten(self.base, self.integers, self.update if step is None else step)


class Tier:
    """Takes replies one at a time, in a fixed order, and writes what it does to the report."""

    def __init__(
        self,
        place: Place,
        base: Vector,
        layout: Layout,
        rule: TierRule,
        quorum: int,
        too_few: TooFew,
        report: RoundReport,
        observer: Observer,
    ) -> None:
        self.place = place
        self.lost = False
        self._layout, self._rule, self._report, self._observer = layout, rule.rule, report, observer
        self._quorum, self._too_few = quorum, too_few
        self._base = base
        self._aggregator = rule.aggregator(layout)
        self._aggregator.begin(self._base)
        self._fallback = None
        if too_few == "mean" and min_updates(self._rule) > 1:
            self._fallback = RunningMean(layout, weighted=False)
            self._fallback.begin(self._base)
        self._integers: list[Arrays] = []
        self._senders: list[Answer] = []
        self._abstentions = self._drops = 0

    def receive(
        self, party: str, reply: Message, sent: Arrays, compressor: Compressor | None
    ) -> Answer | None:
        """Check a client's or an edge's reply to the model ``sent``; add it or drop it by name."""
        from_client = self.place.edge_round is not None
        try:
            answer = Answer(self.place, party, *read_metrics(reply))
            if answer.examples:
                record = reply.content.array_records[model_record_name(reply)]
                arrays = read_model(record, sent, self._layout, compressor)
                self.add(arrays, answer)
                link = "client_to_edge" if from_client else "edge_to_cloud"
                self._report.traffic[link] += payload_bytes(record)
                if from_client:
                    self._observer.client(self.place, party, sent, arrays, reply)
            else:
                self.abstain()
        except BadReplyError as fault:
            self.drop(party, str(fault))
            return None
        if from_client or answer.examples:
            self._report.answers.append(answer)
        return answer

    def add(self, arrays: Arrays, sender: Answer) -> None:
        """Add a model that is known to fit the layout."""
        with np.errstate(over="ignore", invalid="ignore"):  # the result is checked
            self._aggregator.add(arrays, sender)
            if self._fallback:
                self._fallback.add(arrays, sender)
        self._integers.append({name: arrays[name].copy() for name in self._layout.integers})
        self._senders.append(sender)

    def abstain(self) -> None:
        """Count a party that is well but has nothing to say."""
        self._abstentions += 1

    def drop(self, party: str, reason: str) -> None:
        """Name a party whose reply cannot be used."""
        self._drops += 1
        self._report.dropped.append(Drop(self.place, party, reason))

    def finish(self) -> Combined | None:
        """Combine what was added, or say why the tier sits out and return ``None``.

        Afterwards ``lost`` tells whether faults were the cause. They were not if the parties
        that abstained would have been enough.
        """
        updates, needed = len(self._integers), min_updates(self._rule)
        if self.lost or self.lacks_quorum(updates + self._abstentions):
            return None
        aggregator, cut = self._aggregator, trimmed(self._rule, updates)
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
            aggregator, cut = self._fallback, None
        if cut == 0 and trimmed(self._rule, updates + self._abstentions + self._drops):
            note = f"the rule trims none of the {updates} updates left, so it is a plain mean"
            self._report.notes.append(f"{self.place}: {note}")
        update, left_out = aggregator.finish()
        if update is None or not np.isfinite(update).all():
            fault = "is no model" if update is None else "has non-finite values"
            self._sit_out(f"the rule's output {fault} ({name_of(self._rule)})", lost=True)
            return None
        shares = None
        if left_out is not None:
            pairs = zip(self._senders, left_out.round(4).tolist(), strict=True)
            shares = {sender.party: share for sender, share in pairs}
        self._report.aggregations.append(Aggregation(self.place, updates, cut, shares))
        weight = sum((sender.examples for sender in self._senders), 0.0)
        return Combined(self._base, update, self._lower_medians(), updates, weight)

    def lacks_quorum(self, replies: int) -> bool:
        """Sit out if so many sound replies are fewer than the quorum."""
        if replies < self._quorum > 1:
            self._sit_out(f"below its quorum ({replies} of {self._quorum} replies)", lost=True)
        return replies < self._quorum > 1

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

"""One tier's step, the same at an edge, a group and the cloud: take updates, and combine them."""

import functools
from collections.abc import Callable

import numpy as np

from ..errors import BadReplyError, RoundError
from ..messaging import Arrays, ModelSpec
from ..messaging.limits import largest_value
from ..messaging.replies import NoUpdate, Update
from ..rules import Vector, min_updates, name_of
from ..rules.traits import AnyRule, is_mean, trimmed
from .aggregators import Aggregator, RunningMean
from .options import TooFew
from .state import Aggregation, Failure, Place, RoundReport
from .statistics import StatisticsSum

SUSPICIOUS_GROWTH = 1000


class TierStep:
    """Takes its children's updates one at a time, and writes what it does to the report.

    After ``finish``, ``lost`` tells whether faults left the tier without a new model. They did
    not if the children that abstained would have been enough.
    """

    def __init__(
        self,
        place: Place,
        spec: ModelSpec,
        rule: AnyRule,
        aggregator: Aggregator,
        quorum: int,
        too_few: TooFew,
        report: RoundReport,
        growth: float | None = None,
    ) -> None:
        self._growth = growth if is_mean(rule) else None  # a robust rule is left to do its work
        self.place, self.lost = place, False
        self.accepted: list[Update] = []  # with their integer arrays only
        self._spec, self._rule, self._aggregator = spec, rule, aggregator
        self._quorum, self._too_few, self._report = quorum, too_few, report
        self.statistics = StatisticsSum(rule)
        self._fallback = None
        if too_few == "mean" and min_updates(rule) > 1:
            self._fallback = RunningMean(spec, aggregator.base, weighted=False)
        self._abstentions = self._failures = 0

    @property
    def weight(self) -> float:
        """The total weight of the accepted updates."""
        return sum((update.weight for update in self.accepted), 0.0)

    def add(self, update: Update | NoUpdate) -> Update | None:
        """Take a child's update and return it, or name the child among the failures."""
        if isinstance(update, NoUpdate):
            self._failures += 1
            self._report.failures.append(Failure(self.place, *update))
            return None
        if not update.weight:
            self._abstentions += 1
            return update
        try:
            self._require_plausible(update)
            with np.errstate(over="ignore", invalid="ignore"):  # the result is checked
                self._aggregator.add(update)
                if self._fallback:
                    self._fallback.add(update)
        except BadReplyError as fault:
            return self.add(NoUpdate(update.sender, str(fault)))
        self.statistics.add(update.statistics)
        integers = {name: update.arrays[name].copy() for name in self._spec.integers}
        self.accepted.append(Update(update.sender, update.weight, update.metrics, integers))
        return update

    def finish(self, optimizer: Callable[[Vector], Vector] | None = None) -> Arrays | None:
        """Return the new model, or note why the tier skips this step and return ``None``.

        An ``optimizer`` turns the combined update into the step that the model takes.
        """
        updates, needed = len(self.accepted), min_updates(self._rule)
        if (replies := updates + self._abstentions) < self._quorum > 1:
            return self._skip(f"below its quorum ({replies} of {self._quorum} replies)", lost=True)
        aggregator, cut = self._aggregator, trimmed(self._rule, updates)
        if updates < needed:
            why = self._shortage(updates, needed)
            if updates and self._too_few == "error":
                raise RoundError(f"{self.place}: {why}, and too-few is 'error'")
            if not (updates and self._fallback):
                return self._skip(why, lost=replies < (1 if self._fallback else needed))
            self._report.notes.append(f"{self.place}: {why}; took their plain mean instead")
            aggregator, cut = self._fallback, None
        if cut == 0 and trimmed(self._rule, replies + self._failures):
            note = f"the rule trims none of the {updates} updates left, so it is a plain mean"
            self._report.notes.append(f"{self.place}: {note}")
        change, left_out = aggregator.finish()
        if change is None or not np.isfinite(change).all():
            fault = "is no model" if change is None else "has non-finite values"
            return self._skip(f"the rule's output {fault} ({name_of(self._rule)})", lost=True)
        shares = None
        if left_out is not None:
            pairs = zip(self.accepted, left_out.round(4).tolist(), strict=True)
            shares = {update.sender: share for update, share in pairs}
        self._report.aggregations.append(Aggregation(self.place, updates, cut, shares))
        change = optimizer(change) if optimizer else change
        return self._spec.unflatten(aggregator.base, self._lower_medians(), change)

    @functools.cached_property
    def _scale(self) -> float:
        return max(1.0, largest_value({"": self._aggregator.base}))

    def _require_plausible(self, update: Update) -> None:
        """Refuse values that are finite, but would overflow in any model that they enter."""
        if (
            self._growth
            and (largest := largest_value(update.arrays)) > SUSPICIOUS_GROWTH * self._scale
        ):
            found = f"values up to {largest:.3g}, where the model's end at {self._scale:.3g}"
            if largest > self._growth * self._scale:
                raise BadReplyError(f"it has {found}")
            self._report.notes.append(f"{self.place}: {update.sender} sent {found}")

    def _shortage(self, updates: int, needed: int) -> str:
        why = f"too few updates for the rule ({updates} of {needed})" if updates else "no update"
        if self._abstentions:
            why += f", as {self._abstentions} abstained with 0 examples to train on"
        return why

    def _skip(self, why: str, *, lost: bool) -> Arrays | None:
        self.lost = lost
        self._report.notes.append(f"{self.place}: {why}; its model is unchanged")
        return None

    def _lower_medians(self) -> Arrays:
        middle = (len(self.accepted) - 1) // 2
        return {
            name: np.asarray(np.sort([each.arrays[name] for each in self.accepted], axis=0)[middle])
            for name in self._spec.integers
        }

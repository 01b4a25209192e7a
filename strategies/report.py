"""What happened in a cloud round. The fields of the named tuples are keys in ``metrics.jsonl``."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flwr.app import MetricRecord
from numpy.typing import NDArray

Metrics = dict[str, float | list[float]]

log = logging.getLogger("flwr")  # where a Flower user already looks


class Place(NamedTuple):
    """One step of one tier. The cloud's step above edges has no edge round."""

    tier: str
    edge_round: int | None = None

    def __str__(self) -> str:
        return self.tier + (f", edge round {self.edge_round}" if self.edge_round else "")


CLOUD, EVALUATION = Place("cloud"), Place("evaluation")


class ClientResult(NamedTuple):
    """A valid reply; to the cloud, an edge is a client. With 0 ``examples`` it abstained."""

    place: Place
    party: str
    examples: float
    metrics: Metrics


class Failure(NamedTuple):
    """A client or an edge whose reply was not used, and why."""

    place: Place
    party: str
    reason: str


class Suspect(NamedTuple):
    """A client or an edge whose statistics failed a check, and so counted for little or nothing."""

    place: Place
    party: str
    reason: str


class Aggregation(NamedTuple):
    """A step that combined updates; ``trimmed`` were cut from each end, if the rule trims.

    ``trimmed_share`` says how much of each update was left out, if the rule can tell.
    """

    place: Place
    updates: int
    trimmed: int | None
    trimmed_share: dict[str, float] | None = None


@dataclass
class RoundReport:
    """The events of one cloud round. ``traffic`` is payload bytes by link and direction.

    ``statistics`` are the sums that reached the cloud. ``withheld`` are failures under privacy:
    the process that saw them warns of them, and they are neither sent on nor saved.
    """

    results: list[ClientResult] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    suspects: list[Suspect] = field(default_factory=list)
    aggregations: list[Aggregation] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    traffic: Counter[str] = field(default_factory=Counter)
    metrics: MetricRecord | None = None
    lost: bool = False
    statistics: dict[str, NDArray[Any]] = field(default_factory=dict)
    withheld: list[Failure] = field(default_factory=list)

    @property
    def all_abstained(self) -> bool:
        """Whether every client has replied that it has no example."""
        return bool(self.results) and not (self.failures or any(a.examples for a in self.results))

    def warnings(self) -> list[str]:
        """Return a sentence for each drop and each note."""
        failures = self.failures + self.withheld
        drops = [f"{drop.place}: dropped {drop.party}: {drop.reason}" for drop in failures]
        if self.all_abstained:
            others = [note for note in self.notes if "abstained" not in note]
            return ["every client abstained, with 0 examples to train or evaluate on", *others]
        return drops + self.notes

    def log_warnings(self, server_round: int) -> None:
        """Log what went wrong."""
        for warning in self.warnings():
            log.warning("Round %d, %s", server_round, warning)

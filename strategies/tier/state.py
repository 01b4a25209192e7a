"""What goes into a cloud round, and what comes out.

The fields of the named tuples are keys in ``metrics.jsonl``, and their order is the wire format.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from flwr.app import MetricRecord

from ..errors import RoundError
from ..messaging.arrays import Arrays
from ..messaging.replies import Metrics
from .topology import Topology

MAX_LOST_ROUNDS = 3


@dataclass(frozen=True)
class RoundState:
    """All that one cloud round hands to the next, so a checkpoint is this value.

    ``memory`` holds the strategy's own arrays, such as momentum. ``lost`` counts the rounds
    in a row, up to this one, that were lost to faults. Without a ``topology``, the strategy
    finds one on the Grid.
    """

    round: int
    arrays: Arrays
    memory: Arrays = field(default_factory=dict)
    lost: int = 0
    topology: Topology | None = None


class Place(NamedTuple):
    """One step of one tier. The cloud's step has no edge round."""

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
    """What happened in one cloud round. ``traffic`` is payload bytes by link and direction.

    ``statistics`` are the sums that reached the cloud. ``withheld`` are failures under privacy:
    the process that saw them warns of them, and they are neither sent on nor saved.
    """

    results: list[ClientResult] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    aggregations: list[Aggregation] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    traffic: Counter[str] = field(default_factory=Counter)
    metrics: MetricRecord | None = None
    lost: bool = False
    statistics: Arrays = field(default_factory=dict)
    withheld: list[Failure] = field(default_factory=list)

    def warnings(self) -> list[str]:
        """Return a sentence for each drop and each note."""
        failures = self.failures + self.withheld
        drops = [f"{drop.place}: dropped {drop.party}: {drop.reason}" for drop in failures]
        if self.results and not self.failures and not any(a.examples for a in self.results):
            others = [note for note in self.notes if "abstained" not in note]
            return ["every client abstained, with 0 examples to train on", *others]
        return drops + self.notes


def stop_if_lost(state: RoundState, report: RoundReport, limit: int = MAX_LOST_ROUNDS) -> None:
    """End a run whose last ``limit`` cloud rounds were all lost to faults."""
    if state.lost >= limit:
        rounds = f"{state.lost} cloud rounds in a row were" if state.lost > 1 else "the round was"
        raise RoundError(f"{rounds} lost to faults, such as: {report.warnings()[0]}")

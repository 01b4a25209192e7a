"""What passes between a tier and its children: tasks down, and updates up."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from flwr.app import ArrayRecord

from ..messaging import Arrays
from ..report import Metrics

MODEL = "model"  # the payload that every update has


class Step(NamedTuple):
    """One of a tier's steps in a cloud round. Both count from 1."""

    server_round: int
    index_in_round: int = 1
    count_in_round: int = 1

    @property
    def number(self) -> int:
        """The step's number, counted from the start of the run."""
        return (self.server_round - 1) * self.count_in_round + self.index_in_round

    def split(self, rounds: int) -> Iterator["Step"]:
        """Yield the steps that a child takes during this one."""
        for k in range(1, rounds + 1):
            index = (self.index_in_round - 1) * rounds + k
            yield Step(self.server_round, index, self.count_in_round * rounds)


class Task(NamedTuple):
    """A sampled child, the model that it starts from, and the entries that its config gains."""

    child: Any
    model: Arrays
    config: Mapping[str, Any]


class Update(NamedTuple):
    """The checked reply of a client or a tier. With a ``weight`` of 0 it abstains.

    Attributes
    ----------
    payloads
        By name: the model that it made from ``base``, and any statistics of its method.
    nbytes
        The size of the payloads on the link.
    records
        The reply's other arrays, which are not checked.
    """

    sender: str
    weight: float
    metrics: Metrics
    payloads: Mapping[str, Arrays] = {}
    base: Arrays = {}  # noqa: RUF012  # never changed in place
    nbytes: int = 0
    records: Mapping[str, ArrayRecord] = {}


class NoUpdate(NamedTuple):
    """A client or a tier that failed, or whose reply cannot be used."""

    sender: str
    reason: str

"""Schedules under which an edge does not wait for its slowest clients. See ``arrivals.py``."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from ..rules import require_whole

ROUNDING = 1e-9  # so that 10 * 1.3 is 13


class Schedule(ABC):
    """How many clients an edge keeps at work, and how many replies end an edge round."""

    uses_late_updates: ClassVar[bool]

    @abstractmethod
    def sizes(self, sampled: int, pool: int) -> tuple[int, int]:
        """Return both numbers for an edge that would otherwise sample so many of its clients."""


@dataclass(frozen=True, kw_only=True)
class OverSelect(Schedule):
    """Draw ``extra`` more clients, and drop the last (Bonawitz et al. 2019, arXiv 1902.01046).

    An edge that has no more clients to draw waits for fewer.

    >>> OverSelect(extra=0.3).sizes(10, 50), OverSelect(extra=0.3).sizes(10, 10)
    ((13, 10), (10, 7))
    """

    uses_late_updates = False

    extra: float = 0.3

    def __post_init__(self) -> None:
        if not 0.001 <= self.extra <= 100:
            raise ValueError("extra must be from 0.001 to 100.")

    def sizes(self, sampled: int, pool: int) -> tuple[int, int]:
        drawn = min(pool, math.ceil(sampled * (1 + self.extra) - ROUNDING))
        return drawn, min(sampled, math.floor(drawn / (1 + self.extra) + ROUNDING))


@dataclass(frozen=True, kw_only=True)
class Buffered(Schedule):
    """FedBuff (Nguyen et al. 2022, arXiv 2106.06639): take a step for every ``size`` replies.

    The other clients go on working, and their updates enter a later step.
    """

    uses_late_updates = True

    size: int

    def __post_init__(self) -> None:
        require_whole("size", self.size)

    def sizes(self, sampled: int, pool: int) -> tuple[int, int]:
        return sampled, self.size

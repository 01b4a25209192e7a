"""Client-level differential privacy at an edge: DP-FedAvg (McMahan et al. 2018, arXiv 1710.06963).

All that leaves the edge of a step is one noisy mean. Who replied, with what count and which
metrics depends on the clients' data too, so none of it enters the round's report.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..messaging import Arrays
from ..messaging.replies import NoUpdate, Update
from ..rules import Vector, as_vectors
from ..rules.geometry import norm
from .state import Aggregation, Failure
from .step import TierStep


@dataclass(frozen=True, kw_only=True)
class PrivateMean:
    """The mean of updates clipped to ``clip``, with N(0, (noise * clip)²) added to their sum."""

    clip: float
    noise: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 < value < math.inf:
                raise ValueError(f"{name} must be above 0, not {value}.")

    def __call__(self, updates: Sequence[Vector], counts: Sequence[float], /) -> Vector:
        """Return the noisy mean, with noise from the operating system's entropy."""
        vectors, _ = as_vectors(updates)
        total = np.sum([self.clipped(vector) for vector in vectors], axis=0)
        return self.released(total, len(vectors), np.random.default_rng())

    def clipped(self, update: Vector) -> Vector:
        """Return the update in float64, no longer than ``clip``."""
        return np.multiply(update, self.clip / max(norm(update), self.clip), dtype=np.float64)

    def released(self, total: Vector, sampled: int, rng: np.random.Generator) -> Vector:
        """Return the noisy mean of so many clients, from the sum of their clipped updates."""
        return (total + rng.normal(0, self.noise * self.clip, len(total))) / sampled


class PrivateStep(TierStep):
    """An edge's step that always releases a model. A client that abstains or fails counts as 0.

    Buffers and integer arrays stay as they were in ``base``.
    """

    def __init__(
        self, *step: Any, mean: PrivateMean, base: Arrays, sampled: int, rng: np.random.Generator
    ) -> None:
        super().__init__(*step)
        self._mean, self._base, self._sampled, self._rng = mean, base, sampled, rng
        self._start, self._sum = self._aggregator.base, np.zeros(self._spec.size)
        self._fixed = [
            span for name, span in self._spec.spans.items() if name in self._spec.buffers
        ]

    @property
    def weight(self) -> float:
        """The number of clients that were sampled, whatever they sent."""
        return self._sampled

    def add(self, update: Update | NoUpdate) -> None:
        """Add a client's clipped update to the sum. Nothing is returned for others to record."""
        if isinstance(update, NoUpdate):
            self._report.withheld.append(Failure(self.place, *update))
        elif update.weight:
            with np.errstate(over="ignore"):
                change = np.subtract(self._spec.flatten(update.arrays), self._start, dtype=float)
            if np.isfinite(change).all():
                self._sum += self._mean.clipped(self._without_buffers(change))

    def finish(self, optimizer: Callable[[Vector], Vector] | None = None) -> Arrays:
        """Return the model after the noisy mean."""
        change = self._without_buffers(self._mean.released(self._sum, self._sampled, self._rng))
        self._report.aggregations.append(Aggregation(self.place, self._sampled, None))
        return self._spec.unflatten(self._start, self._base, change)

    def _without_buffers(self, change: Vector) -> Vector:
        for span in self._fixed:
            change[span] = 0
        return change

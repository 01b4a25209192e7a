"""Bucketing (Karimireddy et al. 2022, arXiv 2006.09365)."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..sampling import stream
from . import Stateful, Vector, as_vectors, require_finite, require_whole
from .filters import Filter
from .geometry import Matrix, weighted_sums


@dataclass(kw_only=True)
class Bucketing(Stateful, Filter):
    """Shuffle the updates, and replace each ``size`` of them by their mean; the last may be fewer.

    Means of unlike honest updates are more alike. But each bad update can spoil a bucket, so
    the rule after it must allow for as many bad ones among fewer. Each call shuffles anew.

    >>> Bucketing(size=2)([np.array([1.0]), np.array([3.0])], [1, 1])
    [array([2.])]
    """

    size: int = 2

    def __post_init__(self) -> None:
        require_whole("size", self.size)
        self._seed, self._tier, self._calls = 0, "", 0

    def aggregate_with_stats(
        self, updates: Sequence[Vector], counts: Sequence[float], /
    ) -> tuple[list[Vector], None]:
        """Return the buckets' means. Nothing is left out, so there are no shares."""
        vectors, dtype = as_vectors(updates)
        members = self._members(len(vectors))
        self._calls += 1
        for vector in vectors:
            require_finite(vector)
        return weighted_sums(vectors, members / members.sum(axis=1, keepdims=True), dtype), None

    def counts_after(self, counts: Sequence[float]) -> list[float]:
        """Return the summed sample counts of the next call's buckets."""
        return list(map(float, self._members(len(counts)) @ np.asarray(counts, np.float64)))

    def outputs(self, updates: int) -> int:
        """Return the number of buckets."""
        return math.ceil(updates / self.size)

    def inputs_for(self, outputs: int) -> int:
        """Return the fewest updates that make so many buckets."""
        return (outputs - 1) * self.size + 1

    def for_tier(self, tier: str, seed: int) -> Self:
        """Return a copy whose shuffles follow the tier and the seed."""
        own = dataclasses.replace(self)
        own._seed, own._tier = seed, tier
        return own

    def state_dict(self) -> dict[str, Any]:
        """Return the number of shuffles so far."""
        return {"calls": self._calls}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back the number of shuffles."""
        self._calls = int(state["calls"])

    def _members(self, updates: int) -> Matrix:
        """Return a row for each bucket, with 1 for each update in it."""
        order = stream(self._seed, f"buckets of {self._tier}", self._calls).permutation(updates)
        members = np.zeros((self.outputs(updates), updates))
        members[np.arange(updates) // self.size, order] = 1
        return members

"""Filters, which change the updates before a rule sees them: ``Clip(radius=3) + Median()``.

A filter is any callable ``(updates, counts) -> updates``, with one result for each update.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import Shares, Vector, WithStats, as_vectors, min_updates, name_of, require_whole
from .geometry import norm, squared_distances, weighted_sums

Filtered = tuple[list[Vector], Shares]


class Filter(WithStats[list[Vector]]):
    """A built-in filter. Adding a rule, or another filter, to it makes a ``Chain``."""

    def __add__(self, other: object) -> "Chain":
        return Chain((self, *steps_of(other)))


@dataclass(frozen=True, kw_only=True)
class Clip(Filter):
    """Shorten each update to at most ``radius``: by default, the updates' lower median length.

    >>> Clip(radius=1)([np.array([3.0, 4.0]), np.array([0.1, 0.0])], [1, 1])
    [array([0.6, 0.8]), array([0.1, 0. ])]
    """

    radius: float | None = None

    def __post_init__(self) -> None:
        if self.radius is not None and not 0 < self.radius < math.inf:
            raise ValueError(f"radius must be above 0, not {self.radius}.")

    def aggregate_with_stats(
        self, updates: Sequence[Vector], counts: Sequence[float], /
    ) -> Filtered:
        """Return the clipped updates, and the share of each one's length that was cut."""
        vectors, dtype = as_vectors(updates)
        lengths = [norm(vector) for vector in vectors]
        radius = self.radius or sorted(lengths)[(len(lengths) - 1) // 2]
        kept = np.array([radius / length if length > radius else 1.0 for length in lengths])
        clipped = [
            vector if share == 1 else np.multiply(vector, share, dtype=np.float64).astype(dtype)
            for vector, share in zip(vectors, kept, strict=True)
        ]
        return clipped, 1 - kept


@dataclass(frozen=True, kw_only=True)
class NearestNeighbourMixing(Filter):
    """Replace each update by the mean of its n - f nearest, itself included.

    Allouah et al. 2023, arXiv 2302.01772. It draws unlike honest updates together, so that
    the rule after it does not take them for outliers. n must be at least 2f + 1.

    >>> NearestNeighbourMixing(f=1)([np.array([x]) for x in (0.0, 2.0, 90.0)], [1, 1, 1])
    [array([1.]), array([1.]), array([46.])]
    """

    f: int = 1

    def __post_init__(self) -> None:
        require_whole("f", self.f, least=0)

    @property
    def min_updates(self) -> int:
        """The fewest updates of which f are a minority."""
        return 2 * self.f + 1

    def aggregate_with_stats(
        self, updates: Sequence[Vector], counts: Sequence[float], /
    ) -> Filtered:
        """Return the mixed updates, and the share of the mixes that left each one out."""
        vectors, dtype = as_vectors(updates)
        if (n := len(vectors)) < self.min_updates:
            raise ValueError(f"{self!r} needs at least {self.min_updates} updates, not {n}")
        nearest = np.argsort(squared_distances(vectors), axis=1, kind="stable")[:, : n - self.f]
        taken = np.zeros((n, n))
        np.put_along_axis(taken, nearest, 1, axis=1)
        return weighted_sums(vectors, taken / (n - self.f), dtype), 1 - taken.mean(axis=0)


@dataclass(frozen=True)
class Chain:
    """Filters, and last a rule."""

    steps: tuple[Any, ...]

    @property
    def min_updates(self) -> int:
        """The fewest updates that every step works on."""
        return max(map(min_updates, self.steps))

    def __call__(self, updates: Sequence[Vector], counts: Sequence[float], /) -> Any:
        """Pass the updates through each step in turn."""
        for step in self.steps:
            updates = step(updates, counts)
        return updates

    def __add__(self, other: object) -> "Chain":
        return Chain((*self.steps, *steps_of(other)))

    def __repr__(self) -> str:
        return " + ".join(map(name_of, self.steps))


def steps_of(rule: object) -> tuple[Any, ...]:
    """Return a rule's filters, if it has any, followed by the rule itself."""
    return rule.steps if isinstance(rule, Chain) else (rule,)

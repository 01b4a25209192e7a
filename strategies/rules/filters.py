"""Filters, which change the updates before a rule sees them: ``Clip(radius=3) + Median()``.

A filter is any callable ``(updates, counts) -> updates``, with one result for each update.
Only a ``Filter`` can return another number, as bucketing does.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from . import Shares, Vector, WithStats, as_vectors, min_updates, name_of
from .allowance import Allowance
from .geometry import norm, squared_distances, weighted_sums

Filtered = tuple[list[Vector], Shares]


class Filter(WithStats[list[Vector]]):
    """A built-in filter. Adding a rule, or another filter, to it makes a ``Chain``."""

    keeps_senders: ClassVar[bool] = False  # whether each result is still one sender's alone

    def counts_after(self, counts: Sequence[float]) -> Sequence[float]:
        """Return the sample counts that go with the results of the next call."""
        return counts

    def outputs(self, updates: int) -> int:
        """Return the number of results for so many updates."""
        return updates

    def inputs_for(self, outputs: int) -> int:
        """Return the fewest updates that give so many results."""
        return outputs

    def __add__(self, other: object) -> "Chain":
        return Chain((self, *steps_of(other)))


@dataclass(frozen=True, kw_only=True)
class Clip(Filter, stats=True):
    """Shorten each update to at most ``radius``: by default, the updates' lower median length.

    >>> Clip(radius=1)([np.array([3.0, 4.0]), np.array([0.1, 0.0])], [1, 1])
    [array([0.6, 0.8]), array([0.1, 0. ])]
    """

    keeps_senders = True

    radius: float | None = None

    def __post_init__(self) -> None:
        if self.radius is not None and not 0 < self.radius < math.inf:
            raise ValueError(f"radius must be above 0, not {self.radius}.")

    def aggregate_with_stats(
        self, updates: Sequence[Vector], counts: Sequence[float], /
    ) -> Filtered:
        """Return the clipped updates, and the share of each one's length that was cut."""
        return _clipped(updates, lambda lengths: self.radius or lengths[(len(lengths) - 1) // 2])


@dataclass(frozen=True, kw_only=True, repr=False)
class AdaptiveRobustClipping(Allowance, Filter, stats=True):
    """ARC: shorten the floor(2f(n - f) / n) longest updates to the length of the next.

    Allouah et al. 2025, arXiv 2405.14432. It needs no radius. n must be at least 2f + 1.

    >>> AdaptiveRobustClipping(f=1)([np.array([x]) for x in (1.0, -2.0, 90.0)], [1, 1, 1])
    [array([1.]), array([-2.]), array([2.])]
    """

    keeps_senders = True

    def aggregate_with_stats(
        self, updates: Sequence[Vector], counts: Sequence[float], /
    ) -> Filtered:
        """Return the clipped updates, and the share of each one's length that was cut."""
        n, f = len(updates), self._f_among(len(updates))
        return _clipped(updates, lambda lengths: lengths[-1 - 2 * f * (n - f) // n])


def _clipped(updates: Sequence[Vector], radius_of: Callable[[list[float]], float]) -> Filtered:
    """Shorten the updates to a radius that follows from their sorted lengths."""
    vectors, dtype = as_vectors(updates)
    lengths = [norm(vector) for vector in vectors]
    radius = radius_of(sorted(lengths))
    kept = np.array([radius / length if length > radius else 1.0 for length in lengths])
    clipped = [
        vector if share == 1 else np.multiply(vector, share, dtype=np.float64).astype(dtype)
        for vector, share in zip(vectors, kept, strict=True)
    ]
    return clipped, 1 - kept


@dataclass(frozen=True, kw_only=True, repr=False)
class NearestNeighbourMixing(Allowance, Filter, stats=True):
    """Replace each update by the mean of its n - f nearest, itself included.

    Allouah et al. 2023, arXiv 2302.01772. It draws unlike honest updates together, so that
    the rule after it does not take them for outliers. n must be at least 2f + 1.

    >>> NearestNeighbourMixing(f=1)([np.array([x]) for x in (0.0, 2.0, 90.0)], [1, 1, 1])
    [array([1.]), array([1.]), array([46.])]
    """

    def aggregate_with_stats(
        self, updates: Sequence[Vector], counts: Sequence[float], /
    ) -> Filtered:
        """Return the mixed updates, and the share of the mixes that left each one out."""
        vectors, dtype = as_vectors(updates)
        n, f = len(vectors), self._f_among(len(vectors))
        nearest = np.argsort(squared_distances(vectors), axis=1, kind="stable")[:, : n - f]
        taken = np.zeros((n, n))
        np.put_along_axis(taken, nearest, 1, axis=1)
        return weighted_sums(vectors, taken / (n - f), dtype), 1 - taken.mean(axis=0)


@dataclass(frozen=True)
class Chain:
    """Filters, and last a rule."""

    steps: tuple[Any, ...]

    @property
    def min_updates(self) -> int:
        """The fewest updates that every step works on."""
        needed = 1
        for step in reversed(self.steps):
            needed = step.inputs_for(needed) if isinstance(step, Filter) else needed
            needed = max(needed, min_updates(step))
        return needed

    def __call__(self, updates: Sequence[Vector], counts: Sequence[float], /) -> Any:
        """Pass the updates through each step in turn."""
        for step in self.steps:
            after = counts_after(step, counts)
            updates, counts = step(updates, counts), after
        return updates

    def __add__(self, other: object) -> "Chain":
        return Chain((*self.steps, *steps_of(other)))

    def __repr__(self) -> str:
        return " + ".join(map(name_of, self.steps))


def counts_after(step: object, counts: Sequence[float]) -> Sequence[float]:
    """Return the sample counts for the step after this one. Ask before calling this one."""
    return step.counts_after(counts) if isinstance(step, Filter) else counts


def steps_of(rule: object) -> tuple[Any, ...]:
    """Return a rule's filters, if it has any, followed by the rule itself."""
    return rule.steps if isinstance(rule, Chain) else (rule,)

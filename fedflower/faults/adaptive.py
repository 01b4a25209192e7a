"""Attacks that adapt to the honest updates, or to the tier's rule. All attackers send the same."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Update = NDArray[np.floating[Any]]
Outcome = Callable[[Update], Update]  # the rule's result, if every attacker sends this
HALVINGS, REFINEMENTS = 8, 3


class AdaptiveAttack(ABC):
    """An attack that the attackers of one tier work out together."""

    @abstractmethod
    def craft(self, honest: Update, outcome: Outcome) -> Update:
        """Return the update to send, given a row for each honest one."""


@dataclass(frozen=True, kw_only=True)
class _LineSearch(AdaptiveAttack):
    """Finds the strength, up to ``limit``, that moves the rule furthest from the honest mean."""

    limit: float = 32.0

    def __post_init__(self) -> None:
        if self.limit <= 0:
            raise ValueError("limit must be above 0.")

    def _worst(
        self, send: Callable[[float], Update], signs: Sequence[int], mean: Update, outcome: Outcome
    ) -> Update:
        @functools.cache
        def harm(strength: float) -> float:
            distance = float(np.linalg.norm(outcome(send(strength)) - mean))
            return distance if np.isfinite(distance) else 0.0  # a tier skips such a step

        # The harm jumps where a rule begins to reject the update, so a grid comes first.
        best = max((s * self.limit / 2**k for s in signs for k in range(HALVINGS)), key=harm)
        for k in range(1, REFINEMENTS + 1):
            near = (best * 2 ** (way / 2**k) for way in (0, 1, -1))
            best = max((each for each in near if abs(each) <= self.limit), key=harm)
        return send(best)


class OptimalAlie(_LineSearch):
    """Send the honest mean plus the worst multiple, of either sign, of the standard deviations."""

    def craft(self, honest: Update, outcome: Outcome) -> Update:
        """Search the multiple against the rule."""
        mean, deviation = honest.mean(axis=0), honest.std(axis=0)
        return self._worst(lambda z: mean + z * deviation, (-1, 1), mean, outcome)


class OptimalInnerProduct(_LineSearch):
    """Send the worst negative multiple of the honest mean."""

    def craft(self, honest: Update, outcome: Outcome) -> Update:
        """Search the multiple against the rule."""
        mean = honest.mean(axis=0)
        return self._worst(lambda scale: scale * mean, (-1,), mean, outcome)


class MinMax(AdaptiveAttack):
    """Shift the honest mean against its standard deviations (Shejwalkar and Houmansadr 2021).

    It ends no further from any honest update than the two furthest are from each other.
    """

    def craft(self, honest: Update, outcome: Outcome) -> Update:
        """Solve for the largest such shift."""
        mean: Update = honest.mean(axis=0)
        offsets, direction = mean - honest, honest.std(axis=0)
        if not (length := direction @ direction):
            return mean
        products, along = offsets @ offsets.T, offsets @ direction
        squares = products.diagonal()
        diameter = (squares[:, None] + squares - 2 * products).max()
        shift = (along + np.sqrt(along**2 + length * (diameter - squares))).min() / length
        shifted: Update = mean - shift * direction
        return shifted


class Mimic(AdaptiveAttack):
    """Copy one honest update, to overweight it (Karimireddy et al. 2022, arXiv 2006.09365)."""

    def craft(self, honest: Update, outcome: Outcome) -> Update:
        """Take the one that lies furthest along the top principal direction."""
        offsets = honest - honest.mean(axis=0)
        along = np.linalg.eigh(offsets @ offsets.T)[1][:, -1]
        copied: Update = honest[np.abs(along).argmax()]
        return copied

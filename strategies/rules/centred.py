"""Centred clipping (Karimireddy et al. 2021, arXiv 2012.10333). It ignores sample counts."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from . import Stateful, Vector, Verdict, WithStats, as_vectors, require_whole
from .filters import Clip
from .means import Mean


@dataclass(kw_only=True)
class CentredClipping(Stateful, WithStats[Vector], stats=True):
    """Move a centre by the mean of the updates' differences from it, each clipped to ``radius``.

    That repeats ``iterations`` times. The centre begins at the last result, and at first at 0.
    By default the radius is the lower median of the distances from the centre.

    >>> rule, updates = CentredClipping(radius=3), [np.array([x]) for x in (1.0, 2.0, 99.0)]
    >>> rule(updates, [1, 1, 1]), rule(updates, [1, 1, 1]).round(2)
    (array([2.]), array([2.67]))
    """

    radius: float | None = None
    iterations: int = 1

    def __post_init__(self) -> None:
        Clip(radius=self.radius)  # which refuses a wrong one
        require_whole("iterations", self.iterations)
        self._centre: Vector | None = None

    def aggregate_with_stats(
        self, updates: Sequence[Vector], counts: Sequence[float], /
    ) -> Verdict:
        """Return the result, and the share of each last difference's length that was cut."""
        vectors, dtype = as_vectors(updates)
        centre = np.zeros(len(vectors[0])) if self._centre is None else self._centre
        if centre.shape != vectors[0].shape:
            raise ValueError(
                f"the last result has {centre.size} values and these updates {vectors[0].size}; "
                "give each model a CentredClipping of its own"
            )
        for _ in range(self.iterations):
            differences = [vector - centre for vector in vectors]
            clipped, cut = Clip(radius=self.radius).aggregate_with_stats(differences, counts)
            centre = centre + Mean()(clipped, counts)
        self._centre = centre
        return centre.astype(dtype), cut

    def for_tier(self, tier: str, seed: int) -> Self:
        """Return a copy whose centre is 0."""
        return dataclasses.replace(self)

    def state_dict(self) -> dict[str, Any]:
        """Return the last result."""
        return {"centre": self._centre}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back the last result."""
        self._centre = state["centre"]

"""Diversity of clients' or edges' updates or gradients (Zhang et al. 2021, arXiv 2008.11364).

Both measures take one update at a time and keep only sums and norms, so their memory is that
of one model. Neither changes its inputs.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tensors = Mapping[str, NDArray[Any]]
Table = dict[str, list[float]]


class Diversity:
    """Gradient diversity, sum |v_k|^a / |sum v_k|^a, in the 1- and the 2-norm, for a = 1 and 2."""

    def __init__(self) -> None:
        self._sum: NDArray[np.float64] | float = 0.0
        self._norms: dict[int, list[float]] = {1: [], 2: []}

    def add(self, tensors: Iterable[NDArray[Any]]) -> None:
        """Add one client's or edge's vector, given as its tensors."""
        vector = np.concatenate([tensor.ravel() for tensor in tensors], dtype=np.float64)
        self._sum = self._sum + vector
        for p, norms in self._norms.items():
            norms.append(_norm(vector, p))

    def values(self) -> dict[str, float]:
        """Return the four variants so far. ``l2_squared`` is the usual one, and at least 1/n."""
        return {
            f"l{p}{suffix}": _ratio(sum(norm**a for norm in norms), _norm(self._sum, p) ** a)
            for p, norms in self._norms.items()
            for a, suffix in ((1, ""), (2, "_squared"))
        }


class Divergence:
    """How each client's tensors moved from the model that it started with.

    The tables cover the tensors in ``shown``; the mean relative deviation covers ``trainable``.
    """

    def __init__(self, trainable: Iterable[str], shown: Iterable[str]) -> None:
        self._moved: Table = {name: [] for name in shown}
        self._started: Table = {name: [] for name in self._moved}
        self._sums: dict[str, NDArray[np.float64] | float] = dict.fromkeys(self._moved, 0.0)
        self._deviations: Table = {name: [] for name in trainable}

    def add(self, start: Tensors, end: Tensors) -> None:
        """Take one client's model from before and after its training."""
        for name, deviations in self._deviations.items():
            change = np.subtract(end[name], start[name], dtype=np.float64)
            deviations.append(float(np.mean(np.abs(change) / (np.abs(start[name]) + 1e-5))))
            if name in self._moved:
                self._moved[name].append(_norm(change))
                self._started[name].append(_norm(start[name]))
                self._sums[name] = self._sums[name] + change

    def tables(self, power: int = 1) -> dict[str, Table]:
        """Return the four divergences, each with a row for a tensor and a column for a client."""
        tables: dict[str, Table] = {}
        for name, moved in self._moved.items():
            divisors = {
                "absolute": [1.0] * len(moved),
                "relative": self._started[name],
                "normalised": [sum(moved)] * len(moved),
                "diversity": [_norm(self._sums[name])] * len(moved),
            }
            for kind, row in divisors.items():
                ratios = [_ratio(a, b) ** power for a, b in zip(moved, row, strict=True)]
                tables.setdefault(kind, {})[name] = ratios
        return tables

    def layer_diversity(self) -> dict[str, float]:
        """Return sum |d_k|² / |sum d_k|² for each layer, averaged over its weight and bias."""
        layers: Table = {}
        for name, moved in self._moved.items():
            diversity = _ratio(sum(norm**2 for norm in moved), _norm(self._sums[name]) ** 2)
            layers.setdefault(name.rpartition(".")[0], []).append(diversity)
        return {layer: float(np.mean(values)) for layer, values in layers.items()}

    def mean_relative_deviation(self) -> float:
        """Return |d| / (|w| + 1e-5), averaged over entries, then clients, then tensors."""
        return float(np.mean(list(self._deviations.values())))


def _norm(values: NDArray[Any] | float, p: int = 2) -> float:
    return float(np.sum(np.abs(values, dtype=np.float64) ** p) ** (1 / p))


def _ratio(above: float, below: float) -> float:
    return above / below if below else float("nan")

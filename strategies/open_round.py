"""What a strategy holds between the hooks of one cloud round."""

from dataclasses import dataclass, field
from typing import Any

from flwr.app import ArrayRecord

from .layout import Arrays, Layout
from .rules import Vector


@dataclass
class OpenRound:
    """A cloud round in progress. An edge is in ``models`` once it has combined an update."""

    start: Arrays
    layout: Layout
    edge_round: int = 1
    models: dict[str, ArrayRecord] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    abstaining: set[str] = field(default_factory=set)
    config: dict[str, Any] = field(default_factory=dict)  # what the cloud's rule tells clients
    _flat: tuple[Arrays, Vector] | None = None

    def vector_of(self, model: Arrays) -> Vector:
        """Return a model's vector. The tiers that begin from ``start`` share one."""
        if model is not self.start:
            return self.layout.flatten(model)
        if self._flat is None or self._flat[0] is not model:
            self._flat = model, self.layout.flatten(model)
        return self._flat[1]

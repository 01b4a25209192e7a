"""A strategy of your own: fedflower run --strategy examples/custom_strategy.py:Smoothed,keep=0.3.

It is an ordinary Flower strategy, so it can be ``--edge-rule`` or ``--cloud-rule`` as well.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord
from flwr.serverapp.strategy import FedAvg


class Smoothed(FedAvg):
    """FedAvg whose result keeps a share of the one before."""

    def __init__(self, keep: float = 0.5) -> None:
        super().__init__()
        self.keep = keep
        self.last: dict[str, Any] = {}

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Average the replies, which fedflower has checked, and mix in the last result."""
        mean, metrics = super().aggregate_train(server_round, replies)
        if mean is None:
            return None, metrics
        for name, array in mean.items():
            new = array.numpy()
            self.last[name] = new + self.keep * (self.last.get(name, new) - new)
        return ArrayRecord({name: Array(np.asarray(a)) for name, a in self.last.items()}), metrics

    # With these two, a resumed run ends in the same model as an unbroken one.
    def state_dict(self) -> dict[str, Any]:
        """Return the arrays that each checkpoint should hold."""
        return self.last

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take them back."""
        self.last = state

"""A rule of your own: fedflower run --edge-rule examples/custom_rule.py:drop_longest,count=1."""

import numpy as np
from numpy.typing import NDArray


def drop_longest(updates: list[NDArray[np.float32]], counts: list[int], count: int = 1) -> object:
    """Average all updates but the ``count`` longest."""
    by_length = sorted(updates, key=lambda update: float(np.linalg.norm(update)))
    return np.mean(by_length[: max(1, len(updates) - count)], axis=0)

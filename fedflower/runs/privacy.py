"""How a run's epsilon is shown."""

import math


def shown_epsilon(epsilon: float) -> str:
    """Return epsilon with two decimals, rounded up so that it claims no more than holds."""
    return f"{math.ceil(round(100 * epsilon, 6)) / 100:.2f}"

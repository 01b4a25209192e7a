"""Learning-rate schedules.

A schedule maps a position in the run to a factor on ``lr``. Positions are in cloud rounds,
from 0, with a fraction for the steps within one, so no schedule depends on how a round is
cut into edge rounds and local steps.
"""

import math
from collections.abc import Callable

from fedflower import parts

Schedule = Callable[[float], float]


def constant(_rounds: int) -> Schedule:
    """Keep the rate."""
    return lambda _: 1.0


def cosine(rounds: int) -> Schedule:
    """Fall from 1 to 0 along half a cosine wave (SemiFL)."""
    return lambda position: (1 + math.cos(math.pi * position / rounds)) / 2


SCHEDULES: parts.Catalogue[Schedule] = {"constant": constant, "cosine": cosine}

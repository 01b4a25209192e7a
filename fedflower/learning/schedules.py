"""Learning-rate schedules.

A schedule maps a position in the run to a factor on ``lr``. Positions are in cloud rounds,
from 0, with a fraction for the steps within one, so no schedule depends on how a round is
cut into edge rounds and local steps. Each is built from the rounds where decay begins and ends.
"""

import math
from collections.abc import Callable

from fedflower.core import registry
from fedflower.core.import_paths import is_plugin
from fedflower.core.plugins import load

Schedule = Callable[[float], float]


def constant(_begin: float, _end: float) -> Schedule:
    """Keep the rate."""
    return lambda _: 1.0


def cosine(begin: float, end: float) -> Schedule:
    """Fall from 1 to 0 along half a cosine wave (SemiFL)."""
    return lambda position: (1 + math.cos(math.pi * (position - begin) / (end - begin))) / 2


def ssfl_cosine(begin: float, end: float, *, c: float = 7 / 16, floor: float = 1e-4) -> Schedule:
    """Follow max(floor, cos(pi * c * progress)), as SSFL does. Past c = 1.5 it climbs back."""
    if not (0 < c <= 1000 and 0 <= floor <= 1):
        raise ValueError("c must be above 0 and at most 1000, and floor from 0 to 1.")
    return lambda position: max(floor, math.cos(math.pi * c * (position - begin) / (end - begin)))


def exponential(begin: float, _end: float, *, factor: float = 0.995) -> Schedule:
    """Multiply by ``factor`` after each cloud round (HierFAVG)."""
    _require_decay(factor)
    return lambda position: factor ** math.floor(position - begin)


def step(_begin: float, _end: float, *, at: tuple[float, ...], factor: float = 0.2) -> Schedule:
    """Multiply by ``factor`` once each of the rounds ``at`` has passed."""
    _require_decay(factor)
    return lambda position: factor ** sum(position >= milestone for milestone in at)


def _require_decay(factor: float) -> None:
    if not 0 < factor <= 1:
        raise ValueError("factor must be above 0 and at most 1.")


SCHEDULES: registry.Registry[Schedule] = {
    "constant": constant,
    "cosine": cosine,
    "ssfl-cosine": ssfl_cosine,
    "exponential": exponential,
    "step": step,
}


def build_schedule(spec: str, warmup: float, rounds: int) -> Schedule:
    """Return the named schedule, after a straight climb from 0 over ``warmup`` rounds."""
    if is_plugin(spec):
        decay = _schedule_plugin(spec, rounds)
    else:
        decay = registry.build("lr-schedule", spec, SCHEDULES, warmup, rounds)
    return lambda position: position / warmup if position < warmup else decay(position)


def _schedule_plugin(spec: str, rounds: int) -> Schedule:
    plugin = load("lr-schedule", spec)
    function = plugin.bound(("position", "rounds"))

    def schedule(position: float) -> float:
        with plugin.wrap_errors(f"at position {position:g}, it"):
            factor = float(function(position, rounds))
        if not 0 <= factor < math.inf:
            raise plugin.refusal(f"at position {position:g} it gave {factor}, not 0 or more.")
        return factor

    schedule(0.0)  # so that one that does not fit is refused before training
    return schedule

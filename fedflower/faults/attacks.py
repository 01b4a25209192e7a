"""Byzantine attacks: what a malicious client or edge sends in place of its update.

An attack is called with the attacker's true update, the honest updates at the same tier and a
random generator. It returns an update, or an update and a factor on the sample count.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from fedflower.core import registry
from fedflower.core.import_paths import is_plugin
from fedflower.core.plugins import load
from fedflower.core.specs import name_of, steps_of
from fedflower.errors import setting_error
from fedflower.faults.adaptive import (
    AdaptiveAttack,
    Mimic,
    MinMax,
    OptimalAlie,
    OptimalInnerProduct,
    Update,
)
from fedflower.faults.backdoor import Backdoor
from fedflower.faults.optimal_statistics import OptimalStatistics

Attack = Callable[[Update, Sequence[Update], Generator], Update | tuple[Update, float]]
LABEL_FLIP, SWAP_LABELS, BACKDOOR = "label-flip", "swap-labels", "backdoor"


def sign_flip(*, scale: float = 1.0) -> Attack:
    """Send -scale times the update."""
    return lambda update, honest, rng: -scale * update


def gaussian(*, std: float = 1.0) -> Attack:
    """Add Gaussian noise to each coordinate of the update."""
    if std < 0:
        raise ValueError("std must be 0 or more.")
    return lambda update, honest, rng: update + rng.normal(0, std, len(update))


def nan() -> Attack:
    """Send NaN."""
    return lambda update, honest, rng: np.full_like(update, np.nan)


def inflate_count(*, factor: float = 100.0) -> Attack:
    """Claim ``factor`` times the samples."""
    if factor <= 0:
        raise ValueError("factor must be above 0.")
    return lambda update, honest, rng: (update, factor)


@dataclass(frozen=True, kw_only=True)
class Alie:
    """Send the honest mean less z standard deviations (Baruch et al. 2019, arXiv 1902.06156)."""

    z: float = 1.5

    def __call__(self, update: Update, honest: Sequence[Update], rng: Generator) -> Update:
        """Return a shift that hides within the honest spread."""
        table = np.asarray(honest, np.float64)
        shifted: Update = table.mean(axis=0) - self.z * table.std(axis=0)
        return shifted


def inner_product(*, scale: float = 2.0) -> Attack:
    """Send -scale times the honest mean (Xie et al. 2020, arXiv 1903.03936)."""
    return lambda update, honest, rng: -scale * np.asarray(honest, np.float64).mean(axis=0)


@dataclass(frozen=True, kw_only=True)
class SwapLabels:
    """Mistake two classes for each other, as a site does that has swapped two folders."""

    first: int = 0
    second: int = 1


AnyAttack = Attack | AdaptiveAttack | OptimalStatistics
ATTACKS: registry.Registry[AnyAttack | SwapLabels | None] = {
    "none": lambda: None,
    "sign-flip": sign_flip,
    "gaussian": gaussian,
    LABEL_FLIP: lambda: None,  # the client does this, in training
    SWAP_LABELS: SwapLabels,
    "nan": nan,
    "inflate-count": inflate_count,
    "alie": Alie,
    "inner-product": inner_product,
    "optimal-alie": OptimalAlie,
    "optimal-inner-product": OptimalInnerProduct,
    "optimal-statistics": OptimalStatistics,
    "min-max": MinMax,
    "mimic": Mimic,
    BACKDOOR: Backdoor,
}


def build_attacks(spec: str) -> list[AnyAttack]:
    """Return the attacks on updates that the setting joins with ``+``."""
    attacks = []
    for step in steps_of(spec):
        if not is_plugin(step):
            attacks.append(registry.build("attack", step, ATTACKS))
            continue
        plugin = load("attack", step)
        attacks.append(plugin.bound(("update", "honest", "rng")))
        if not callable(attacks[-1]):
            raise plugin.refusal("it must be a function (update, honest, rng) -> update.")
    return [attack for attack in attacks if not isinstance(attack, SwapLabels | None)]


def backdoor_in(spec: str) -> Backdoor | None:
    """Return the backdoor among the attacks, if there is one."""
    steps = [step for step in steps_of(spec) if name_of(step) == BACKDOOR]
    if len(steps) > 1 or (steps and flips_labels(spec)):
        raise setting_error("attack", spec, "a backdoor goes with no other change of the labels.")
    return registry.build("attack", steps[0], {BACKDOOR: Backdoor}) if steps else None


def flips_labels(spec: str) -> bool:
    """Tell whether attackers train towards other classes than the true ones."""
    return not {LABEL_FLIP, SWAP_LABELS}.isdisjoint(map(name_of, steps_of(spec)))


def relabelling(spec: str, classes: int) -> list[int] | None:
    """Return the class that attackers learn in place of each. A flip makes y into C - 1 - y."""
    order = list(range(classes))
    for step in steps_of(spec):
        if name_of(step) == LABEL_FLIP:
            order.reverse()
        elif name_of(step) == SWAP_LABELS:
            swap = registry.build("attack", step, {SWAP_LABELS: SwapLabels})
            if len({swap.first, swap.second}.intersection(order)) < 2:
                advice = (
                    f"first and second are the numbers of two classes, from 0 to {classes - 1}."
                )
                raise setting_error("attack", spec, advice)
            order[swap.first], order[swap.second] = order[swap.second], order[swap.first]
    return order if flips_labels(spec) else None

"""The setting ``privacy``, and the other settings that would void its guarantee."""

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal

from fedflower.config.consistency import Compatible, require_compatible
from fedflower.core import registry
from fedflower.errors import setting_error

ROUNDING = 1e-6
# The noise is made from 53 random bits, so its tails end at a probability of about 1e-17.
MIN_IMAGE_DELTA, MAX_IMAGE_DELTA = 1e-12, 1e-3


@dataclass(frozen=True, kw_only=True)
class Gaussian:
    """Clip each update to ``clip``, and add noise of deviation ``noise`` * ``clip`` to the sum.

    With ``repeatable`` the noise follows the seed, so it hides nothing and no epsilon is claimed.
    """

    clip: float
    noise: float
    delta: float
    max_epsilon: float | None = None
    repeatable: Literal["no", "yes"] = "no"

    def __post_init__(self) -> None:
        for name in ("clip", "noise", "max_epsilon"):
            if (value := getattr(self, name)) is not None and not 1e-12 <= value <= 1e12:
                raise ValueError(f"{name.replace('_', '-')} must be from 1e-12 to 1e12.")
        if not 0 < self.delta < 1:
            raise ValueError("delta must be above 0, and far below 1 / clients, as 1e-5 often is.")


@dataclass(frozen=True, kw_only=True)
class Image:
    """Each client adds noise to its own sums, so that a whole run hides each of its images."""

    epsilon: float
    delta: float
    repeatable: Literal["no", "yes"] = "no"

    def __post_init__(self) -> None:
        if not 1e-3 <= self.epsilon <= 1e3:
            raise ValueError("epsilon must be from 0.001 to 1000.")
        if not MIN_IMAGE_DELTA <= self.delta <= MAX_IMAGE_DELTA:
            raise ValueError(
                f"delta must be from {MIN_IMAGE_DELTA:g} to {MAX_IMAGE_DELTA:g}, and below 1 / "
                "the number of a client's images, as 1e-5 often is."
            )

    @functools.cached_property
    def deviation(self) -> float:
        """The noise multiplier of one release that spends epsilon, with a margin for rounding."""
        exact: float = _accountant().get_sigma_gaussian(self.epsilon, self.delta)
        return exact * (1 + ROUNDING)

    @property
    def budget(self) -> float:
        """The cost of that release. A release costs its noise multiplier to the power of -2."""
        return self.deviation**-2

    def affords(self, cost: float) -> bool:
        """Tell whether releases of this total cost stay within epsilon."""
        return cost <= self.budget * (1 + ROUNDING)

    def epsilon_of(self, cost: float) -> float:
        """Return the exact epsilon of Gaussian releases of this total cost."""
        deviation = cost**-0.5 if cost else math.inf
        return float(_accountant().get_epsilon_gaussian(deviation, self.delta))


def _accountant() -> Any:
    try:
        import dp_accounting  # an optional extra
    except ImportError as error:
        advice = f"its accounting needs dp-accounting ({error}): pip install 'fedflower[privacy]'."
        raise setting_error("privacy", "image", advice) from None
    return dp_accounting


MECHANISMS: registry.Registry[Gaussian | Image | None] = {
    "none": lambda: None,
    "gaussian": Gaussian,
    "image": Image,
}

COMPATIBLE: Compatible = {
    "strategy": (("hierarchical",), "only its edges clip the updates and add the noise"),
    "edge-rule": (
        ("weighted-mean", "mean"),
        "epsilon holds for an edge's clipped mean alone (a robust rule can be the cloud-rule)",
    ),
    "edge-quorum": ((1,), "a skipped round would show how many clients replied"),
    "fraction-evaluate": ((0,), "clients' accuracies would reach the cloud without noise"),
    "diagnostics": (("none",), "diagnostics read clients' updates or data without noise"),
}
COMPATIBLE_WITH_IMAGE: Compatible = {
    "strategy": (("hierarchical",), "only it sends the clients' noisy sums up"),
    "edge-rounds": ((1,), "another edge round would spend the budget on the same sums"),
    **{key: COMPATIBLE[key] for key in ("fraction-evaluate", "diagnostics")},
}


def mechanism_of(settings: Any) -> Gaussian | Image | None:
    """Return the mechanism that the settings ask for, if any."""
    return _mechanism(settings.privacy)


@functools.lru_cache(maxsize=1)  # a client asks with each message
def _mechanism(spec: str) -> Gaussian | Image | None:
    return registry.build("privacy", spec, MECHANISMS)


def image_privacy_of(settings: Any) -> Image | None:
    """Return the mechanism, if it is the one that clients apply."""
    return mechanism if isinstance(mechanism := mechanism_of(settings), Image) else None


def require_private(settings: Any) -> None:
    """Refuse the settings that would void the guarantee of ``privacy``."""
    mechanism = mechanism_of(settings)
    if isinstance(mechanism, Gaussian):
        require_compatible(settings, "privacy", COMPATIBLE)
    elif isinstance(mechanism, Image):
        if settings.rounds < 2:
            advice = "with image privacy, round 1 only finds the principal components"
            raise setting_error("rounds", settings.rounds, f"{advice}; use 2 or more.")
        require_compatible(settings, "privacy", COMPATIBLE_WITH_IMAGE)

"""The setting ``privacy``, and the other settings that would void its guarantee."""

from dataclasses import dataclass
from typing import Any, Literal

from fedflower.core import registry
from fedflower.core.specs import name_of
from fedflower.errors import setting_error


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


MECHANISMS: registry.Registry[Gaussian | None] = {"none": lambda: None, "gaussian": Gaussian}

# For each setting: the values that keep the guarantee, and why no other does.
COMPATIBLE: dict[str, tuple[tuple[object, ...], str]] = {
    "strategy": (("hierarchical",), "only its edges clip the updates and add the noise"),
    "edge-rule": (
        ("weighted-mean", "mean"),
        "epsilon holds for an edge's clipped mean alone (a robust rule can be the cloud-rule)",
    ),
    "edge-quorum": ((1,), "a skipped round would show how many clients replied"),
    "fraction-evaluate": ((0,), "clients' accuracies would reach the cloud without noise"),
    "diagnostics": (("none",), "diagnostics read clients' updates or data without noise"),
}


def mechanism_of(settings: Any) -> Gaussian | None:
    """Return the mechanism that the settings ask for, if any."""
    return registry.build("privacy", settings.privacy, MECHANISMS)


def require_private(settings: Any) -> None:
    """Refuse the settings that would void the guarantee of ``privacy``."""
    if mechanism_of(settings) is None:
        return
    values = settings.as_config()
    for key, (kept, reason) in COMPATIBLE.items():
        if (name_of(value) if isinstance(value := values[key], str) else value) not in kept:
            raise setting_error(key, value, f"with privacy, {reason}; use {kept[0]}.")

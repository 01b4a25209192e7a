"""The setting ``secure-aggregation``, and the other settings that cannot go with it."""

from dataclasses import dataclass
from typing import Any

from fedflower.config.consistency import Compatible, require_compatible
from fedflower.core import registry

KEY = "secure-aggregation"
MAX_GROUP = 50  # as in strategies.secure, which this package may not import


@dataclass(frozen=True, kw_only=True)
class SecureSums:
    """Each edge learns one sum of its clients' updates, or one for each ``group`` of them."""

    group: int | None = None

    def __post_init__(self) -> None:
        if self.group is not None and not 2 <= self.group <= MAX_GROUP:
            raise ValueError(f"group must be from 2 to {MAX_GROUP}.")


CHOICES: registry.Registry[SecureSums | None] = {"no": lambda: None, "yes": SecureSums}

COMPATIBLE: Compatible = {
    "strategy": (("hierarchical",), "only its edges run the protocol"),
    "privacy": (
        ("image", "none"),
        "an edge sees no single update, so it cannot clip one, and its noise would bound nothing",
    ),
    "client-compression": (("none",), "masked values are random, and cannot be compressed"),
    "fraction-evaluate": ((0,), "each client's accuracy would reach the cloud"),
    "diagnostics": (("none",), "diagnostics read single clients' updates"),
}


def secure_sums_of(spec: str) -> SecureSums | None:
    """Return what a value of the setting asks for, if anything."""
    return registry.build(KEY, spec, CHOICES)


def require_summable(settings: Any) -> None:
    """Refuse the settings that need what secure sums hide."""
    if secure_sums_of(settings.secure_aggregation):
        require_compatible(settings, KEY, COMPATIBLE)

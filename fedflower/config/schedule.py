"""The other settings that cannot go with a ``schedule`` that takes the first replies."""

from typing import Any

from fedflower.core.specs import name_of
from fedflower.errors import setting_error

# For each setting: the value that goes with such a schedule, and why no other does.
COMPATIBLE = {
    "strategy": ("hierarchical", "only the edges of hierarchical take replies as they come"),
    "privacy": (
        "none",
        "who answers first depends on the clients' data, and epsilon does not cover that",
    ),
    "secure-aggregation": (
        "no",
        "clients could choose their group by when they answer, and so single out an honest one",
    ),
}


def require_schedulable(settings: Any) -> None:
    """Refuse a schedule where a round must wait for the clients that it has sampled."""
    if name_of(settings.schedule) == "synchronous":
        return
    values = settings.as_config()
    for key, (kept, reason) in COMPATIBLE.items():
        if name_of(values[key]) != kept:
            advice = f"it cannot go with {key} = {values[key]!r}: {reason}. Use synchronous."
            raise setting_error("schedule", settings.schedule, advice)

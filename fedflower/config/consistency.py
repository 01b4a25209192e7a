"""Checks across settings."""

from typing import Any

from fedflower.config.paths import NO_DATA
from fedflower.core.specs import name_of, steps_of
from fedflower.errors import setting_error


def require_consistent(settings: Any) -> None:
    """Refuse settings that are each valid, but contradict one another."""
    if settings.warmup_rounds >= settings.rounds:
        raise setting_error(
            "warmup-rounds", settings.warmup_rounds, f"use fewer than rounds = {settings.rounds}."
        )
    if (limits := settings.client_limits)[0] > limits[1]:
        raise setting_error("min-clients", limits[0], f"max-clients is only {limits[1]}.")
    if settings.keep_checkpoints == 1:
        raise setting_error(
            "keep-checkpoints", 1, "a damaged one needs a spare; use 2 or more, or 0."
        )
    if settings.classes and settings.dataset != NO_DATA and not settings.init:
        raise setting_error(
            "classes",
            settings.classes,
            "the data names them; this is for dataset = 'none', or init.",
        )
    for key in ("fraction-attackers", "hostile-edges"):
        if settings.attack == "none" and (value := settings.as_config()[key]):
            raise setting_error(key, value, "say what they do, as in attack = 'sign-flip'.")
    if settings.hostile_edges > settings.edges:
        raise setting_error(
            "hostile-edges", settings.hostile_edges, f"there are {settings.edges} edges."
        )
    attacks = list(map(name_of, steps_of(settings.attack)))
    if settings.hostile_edges and (settings.attack == "label-flip" or "backdoor" in attacks):
        raise setting_error(
            "attack", settings.attack, "an edge has no labels; choose another attack."
        )
    if settings.fraction_dropouts + settings.fraction_stragglers > 1:
        advice = f"with fraction-dropouts = {settings.fraction_dropouts}, that is more than all."
        raise setting_error("fraction-stragglers", settings.fraction_stragglers, advice)

"""Checks across settings, and of the sizes that they give together with the data."""

from typing import Any

from fedflower.core.specs import name_of, steps_of
from fedflower.errors import setting_error

# Each bounds an array: the order of a training's samples, one batch, and a partition's shares.
MAX_SAMPLES_AT_A_TIME, MAX_VALUES_IN_A_BATCH, MAX_CLIENTS_BY_CLASSES = 10**8, 2**30, 2 * 10**7

# For each setting: the values that go with a feature, and why no other does.
Compatible = dict[str, tuple[tuple[object, ...], str]]


def require_consistent(settings: Any) -> None:
    """Refuse settings that are each valid, but contradict one another."""
    if settings.warmup_rounds >= settings.rounds:
        raise setting_error(
            "warmup-rounds", settings.warmup_rounds, f"use fewer than rounds = {settings.rounds}."
        )
    server_batch = settings.server_batch_size or settings.batch_size
    _require_few_samples("local-steps", settings.local_steps, settings.batch_size)
    _require_few_samples("server-steps", settings.server_steps, server_batch)
    _require_few_samples("pretrain-steps", settings.pretrain_steps, server_batch)
    if (limits := settings.client_limits)[0] > limits[1]:
        raise setting_error("min-clients", limits[0], f"max-clients is only {limits[1]}.")
    if settings.keep_checkpoints == 1:
        raise setting_error(
            "keep-checkpoints", 1, "a damaged one needs a spare; use 2 or more, or 0."
        )
    if settings.classes and not (settings.has_user_data or settings.init):
        raise setting_error("classes", settings.classes, f"{settings.dataset} has its own.")
    for key in ("fraction-attackers", "hostile-edges"):
        if settings.attack == "none" and (value := settings.as_config()[key]):
            raise setting_error(key, value, "say what they do, as in attack = 'sign-flip'.")
    if settings.hostile_edges > settings.edges:
        raise setting_error(
            "hostile-edges", settings.hostile_edges, f"there are {settings.edges} edges."
        )
    attacks = list(map(name_of, steps_of(settings.attack)))
    is_on_labels = set(attacks) <= {"label-flip", "swap-labels"}
    if settings.hostile_edges and (is_on_labels or "backdoor" in attacks):
        raise setting_error(
            "attack", settings.attack, "an edge has no labels; choose another attack."
        )
    if settings.fraction_dropouts + settings.fraction_stragglers > 1:
        advice = f"with fraction-dropouts = {settings.fraction_dropouts}, that is more than all."
        raise setting_error("fraction-stragglers", settings.fraction_stragglers, advice)


def require_compatible(settings: Any, feature: str, compatible: Compatible) -> None:
    """Refuse the first setting that cannot go with a feature."""
    values = settings.as_config()
    for key, (allowed, reason) in compatible.items():
        value = values[key]
        if (name_of(value) if isinstance(value, str) else value) not in allowed:
            choices = " or ".join(map(str, allowed))
            raise setting_error(key, value, f"with {feature}, {reason}; use {choices}.")


def require_fit_for_data(settings: Any, classes: int, values_in_an_image: int) -> None:
    """Refuse a batch or a number of clients that is too large for such images and classes."""
    if settings.clients > (most := MAX_CLIENTS_BY_CLASSES // max(classes, 1)):
        advice = f"with {classes:,} classes, the limit is {most:,}."
        raise setting_error("clients", settings.clients, advice)
    most = MAX_VALUES_IN_A_BATCH // values_in_an_image
    for key in ("batch-size", "server-batch-size"):
        if (size := settings.as_config()[key] or 0) > most:
            raise setting_error(key, size, f"with images of this size, the limit is {most:,}.")


def require_few_epochs(settings: Any, largest_client: int, at_server: int) -> None:
    """Refuse more epochs than can be planned over this many samples."""
    _require_few_samples("local-epochs", settings.local_epochs, largest_client)
    _require_few_samples("server-epochs", settings.server_epochs, at_server)


def _require_few_samples(key: str, count: float | None, samples_in_each: int) -> None:
    if count and count * samples_in_each > MAX_SAMPLES_AT_A_TIME:
        most = MAX_SAMPLES_AT_A_TIME // samples_in_each
        advice = f"with {samples_in_each:,} samples in each, the limit is {most:,}."
        raise setting_error(key, count, advice)

"""A run's saved settings, and what a resume may change in them."""

from collections.abc import Mapping
from pathlib import Path

from fedflower.config.defaults import DERIVED
from fedflower.config.paths import NO_DATA
from fedflower.config.resolution import normalise, read_toml, resolve
from fedflower.config.settings import Settings, Tag, tagged
from fedflower.errors import InputError, setting_error
from fedflower.runs import migrate
from fedflower.runs.contents import CONFIG, INIT, PARTITION, require_run


def saved_settings(folder: Path) -> dict[str, object]:
    """Return the values in a run's ``config.toml``, in today's format."""
    require_run(folder)
    stored = read_toml(folder / CONFIG, "config")
    written = migrate.format_of(stored, folder)
    stored = {key: stored[key] for key in stored if key not in ("format", DERIVED)}
    try:
        return normalise(migrate.settings(stored, written, folder))
    except InputError as error:
        raise InputError(f"{folder / CONFIG}: {error}") from None


def run_settings(folder: Path, changes: Mapping[str, object]) -> Settings:
    """Return a run's settings as they held for it, with ``changes``."""
    saved, changes = saved_settings(folder), normalise(changes)
    if changes.get("dataset", NO_DATA) != NO_DATA:
        saved.pop("classes", None)  # other data names its own
    if "init" in saved and (folder / INIT).exists():  # its own copy, as the original may have gone
        saved["init"] = str(folder / INIT)
    return resolve(saved | changes)


def resumed_settings(
    folder: Path, changes: Mapping[str, object], *, repeats_allowed: bool = False
) -> Settings:
    """Return a run's settings, with those ``changes`` that a resume may make."""
    changes, before = normalise(changes), resolve(saved_settings(folder)).as_config()
    for key, value in changes.items():
        if key not in tagged(Tag.RESUMABLE) and not (repeats_allowed and before.get(key) == value):
            advice = f"a resume can change only {', '.join(tagged(Tag.RESUMABLE))}."
            if repeats_allowed:
                advice = f"{folder} holds a run with {before.get(key)!r}, and {advice}"
            raise setting_error(key, value, advice)
    settings = run_settings(folder, {k: changes[k] for k in tagged(Tag.RESUMABLE) if k in changes})
    if settings.saved_partition and (folder / PARTITION).exists():
        # The run has its own copy of a saved partition, so the original may have gone.
        return settings.changed({"partition": folder / PARTITION})
    return settings


def with_reader_of_partition(settings: Settings) -> Settings:
    """Have a saved partition's indices count the user's images as they did when it was saved."""
    if not (path := settings.saved_partition) or not settings.has_user_data or settings.init:
        return settings
    folder = path if path.is_dir() else path.parent
    if (folder / CONFIG).exists() and (path.is_dir() or path.name == PARTITION):
        return settings.with_defaults({"data-reader": saved_settings(folder)["data-reader"]})
    return settings.with_defaults(migrate.settings_of_partition(path))

"""A run's saved settings, and what a resume may change in them."""

from collections.abc import Mapping
from pathlib import Path

from fedflower.config.paths import NO_DATA
from fedflower.config.resolution import normalise, read_file, resolve
from fedflower.config.settings import Settings, Tag, tagged
from fedflower.core.import_paths import is_plugin
from fedflower.errors import setting_error
from fedflower.runs.result import INIT, PARTITION, saved_settings


def run_settings(folder: Path, changes: Mapping[str, object]) -> Settings:
    """Return a run's settings as they held for it, with ``changes``."""
    saved = saved_settings(folder)
    stated, held, changes = read_file(saved), dict[str, object](), normalise(changes)
    if "classes" in stated and changes.get("dataset", NO_DATA) != NO_DATA:
        del stated["classes"]  # other data names its own
    settings = resolve(stated | changes)
    if "data-reader" not in stated:
        held["data_reader"] = 1
    if is_plugin(settings.model) and "send-frozen" not in stated:
        held["send_frozen"] = "yes"  # it has sent whole models, which its momentum spans
    if settings.init and (folder / INIT).exists():  # its own copy, as the original may have gone
        held["init"] = str(folder / INIT)
    return settings.model_copy(update=held)


def resumed_settings(
    folder: Path, changes: Mapping[str, object], *, repeats_allowed: bool = False
) -> Settings:
    """Return a run's settings, with those ``changes`` that a resume may make."""
    changes, saved = normalise(changes), saved_settings(folder)
    before = resolve({}, saved).as_config()
    for key, value in changes.items():
        if key not in tagged(Tag.RESUMABLE) and not (repeats_allowed and before.get(key) == value):
            advice = f"a resume can change only {', '.join(tagged(Tag.RESUMABLE))}."
            had = f"{folder} holds a run with {before.get(key)!r}, and " * repeats_allowed
            raise setting_error(key, value, had + advice)
    settings = run_settings(folder, {k: changes[k] for k in tagged(Tag.RESUMABLE) if k in changes})
    if settings.saved_partition and (folder / PARTITION).exists():
        # The run has its own copy of a saved partition, so the original may have gone.
        return settings.model_copy(update={"partition": str(folder / PARTITION)})
    return settings

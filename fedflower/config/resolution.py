"""Where settings come from: defaults, presets, a file and flags, of which the later wins."""

import functools
import re
import shlex
import tomllib
import typing
from pathlib import Path

from fedflower.config import defaults
from fedflower.config.paths import run_folder_of, split_weights
from fedflower.config.settings import (
    ALTERNATIVES,
    FIELDS,
    RECORDED,
    UNSET,
    Layer,
    Settings,
    overlay,
)
from fedflower.core.files import absolute
from fedflower.errors import InputError, choose_from, nearest, setting_error, shortened

PRESETS = Path(__file__).parent / "presets"
OF_A_MODEL = ("model", "trainable", "image-size", "resize")
MAX_FILE_BYTES, MAX_TEXT, MAX_JOINED = 2**20, 200_000, 256
# tomllib takes time and memory in the square of the parts of a key such as a.b.c.
DEEP_KEY = re.compile(r"""(?:\.[ \t]*(?:[\w-]++|'[^'\n]*+'|"(?:[^"\\\n]|\\.)*+")[ \t]*){32}""")


def preset_names() -> list[str]:
    """Return the names that ``preset`` accepts."""
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def resolve(given: Layer, config: str | Path | None = None) -> Settings:
    """Return the settings that flags, arguments or a run-config ask for, or raise ``InputError``.

    ``given`` and the file may each name presets. ``None`` and ``""`` mean unset.
    """
    layers = [read_file(absolute(config)) if config else {}, normalise(given)]
    presets = [preset for layer in layers for preset in _presets(layer.pop("preset", ()))]
    inits = [str(layer["init"]) for layer in layers if "init" in layer]
    if inits and (folder := run_folder_of(inits[-1])):
        if not any("model" in layer for layer in layers):
            _require_same_model(folder, presets)
        taken = set(OF_A_MODEL) - {"trainable"}  # which the preset's method may depend on
        presets = [{k: v for k, v in preset.items() if k not in taken} for preset in presets]
    for layer in layers:
        for first, second in ALTERNATIVES:
            if first in layer and second in layer:
                raise setting_error(second, layer[second], f"give this or {first}, not both.")
    merged = functools.reduce(overlay, [*presets, *layers])
    return Settings.of(merged, defaults.for_settings(merged))


def _require_same_model(folder: Path, presets: list[Layer]) -> None:
    """Refuse a preset whose model is not that of the run in ``init``."""
    if wanted := [preset["model"] for preset in presets if "model" in preset]:
        had = str(read_toml(folder / "config.toml", "init").get("model"))
        if split_weights(had)[0] != wanted[-1]:
            advice = (
                f"its model is {had}, and the preset's is {wanted[-1]}. Leave out init or the "
                f"preset, or apply the preset's other settings with --model {shlex.quote(had)}"
            )
            raise setting_error("init", str(folder), advice)


def _presets(value: object) -> list[Layer]:
    """Return the values of the presets that a text joins by ``+``, or that a list names."""
    texts = value if isinstance(value, list | tuple) else [value]
    names, known = [name.strip() for text in texts for name in str(text).split("+")], preset_names()
    for name in names:
        if name not in known:
            raise setting_error("preset", name, choose_from(name, known))
    return list(map(_preset, names))


@functools.cache
def _preset(name: str) -> Layer:
    return read_file(PRESETS / f"{name}.toml")


def key_of(name: str) -> str:
    """Return a setting's key, however its words are joined or capitalised."""
    return name.strip().lower().replace("_", "-")


def normalise(given: Layer) -> dict[str, object]:
    """Write keys in kebab-case, leave out unset ones, and refuse unknown or repeated ones."""
    layer: dict[str, object] = {}
    for name, written in given.items():
        key, value = key_of(name), written.strip() if isinstance(written, str) else written
        _require_plain(name, value)
        if key not in FIELDS and key != "preset":
            hint = nearest(key, [*FIELDS, "preset"]) or " See fedflower run --help."
            raise setting_error(name, value, f"there is no such setting.{hint}")
        if value is None or (isinstance(value, str) and value == UNSET):
            continue
        if key in FIELDS and "yes" in typing.get_args(FIELDS[key].annotation):
            value = {"true": "yes", "false": "no"}.get(str(value).lower(), value)
        if isinstance(value, bool) and key in FIELDS:
            raise setting_error(key, value, f"this is no switch. {FIELDS[key].description}")
        if key in layer and layer[key] != value:
            raise setting_error(name, value, f"{key} is given twice; keep one.")
        layer[key] = value
    return layer


def _require_plain(name: str, value: object) -> None:
    """Refuse a table, and a value far larger than any setting needs. A list is a sweep's axis."""
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict):
            raise InputError(f"[{shortened(name)}]: settings are flat keys; remove this table.")
        if isinstance(item, list):
            raise InputError(f"{shortened(name)}: a list cannot hold lists.")
        if isinstance(item, int) and item.bit_length() > 128:
            raise InputError(f"{shortened(name)}: this number is far too large.")
        if isinstance(item, str) and (len(item) > MAX_TEXT or item.count("+") >= MAX_JOINED):
            advice = f"the limit is {MAX_TEXT:,} characters, and {MAX_JOINED:,} parts joined by +."
            raise setting_error(name, item, advice)
        if isinstance(item, str) and "\0" in item:
            raise setting_error(name, item, "it holds a NUL character; remove that.")


def refuse_recorded(given: dict[str, object]) -> None:
    """Refuse a flag or an argument for what only a run's own folder may set."""
    for name, value in given.items():
        if key_of(name) in RECORDED:
            advice = "a new run reads its files by today's rules, and a resume by its own; omit it."
            raise setting_error(name, value, advice)


def read_file(path: Path) -> dict[str, object]:
    """Read a file of settings. Of a run's, the derived values count only if they were edited."""
    values = read_toml(path, "config")
    derived = values.pop(defaults.DERIVED, None)
    if isinstance(derived, list):
        values = {key: value for key, value in values.items() if f"{key}={value}" not in derived}
    try:
        return normalise({key: values[key] for key in values if key not in RECORDED})
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def read_toml(path: Path, key: str) -> dict[str, object]:
    """Read the TOML file that ``key`` names, in UTF-8 or in the UTF-16 that PowerShell saves."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise setting_error(key, str(path), f"cannot read it ({error.strerror}).") from None
    if len(raw) > MAX_FILE_BYTES:
        raise setting_error(key, str(path), "the limit for a file of settings is 1 MiB.")
    import charset_normalizer  # here, so that --help need not wait for it

    decoded = charset_normalizer.from_bytes(raw, cp_isolation=["utf_8", "utf_16"]).best()
    if decoded is None:
        raise InputError(f"{path} is not UTF-8 text; save the file as UTF-8.")
    text = re.sub(r"\r\n?", "\n", str(decoded))
    too_deep = InputError(f"{path} is nested too deeply: settings are flat keys.")
    if DEEP_KEY.search(text):
        raise too_deep
    try:
        values = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = ": " + repr(text.split("\n")[int(place[1]) - 1]) if place else ""
        raise InputError(
            f"{path} is not TOML: {shortened(f'{error}{line}')}. Write a setting a line, like "
            "rounds = 10 or dataset = 'mnist', with text and Windows paths in straight single "
            "quotes."
        ) from None
    if not values:
        raise InputError(f"{path} is empty; write settings in it, like rounds = 10.")
    return values

"""Where settings come from: defaults, a preset, a file and flags, of which the later wins."""

import codecs
import tomllib
import typing
from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from fedflower.config.paths import run_folder_of
from fedflower.config.settings import ALTERNATIVES, FIELDS, UNSET, Settings
from fedflower.core.files import absolute
from fedflower.errors import InputError, choose_from, nearest, setting_error

PRESETS = Path(__file__).parent / "presets"
OF_A_MODEL = ("model", "trainable", "image-size", "resize")


def preset_names() -> list[str]:
    """Return the names that ``preset`` accepts."""
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def resolve(given: Mapping[str, object], config: str | Path | None = None) -> Settings:
    """Return the settings that flags, arguments or a run-config ask for, or raise ``InputError``.

    ``given`` and the file may each name a ``preset``. ``None`` and ``""`` mean unset.
    """
    layers = [read_file(absolute(config)) if config else {}, normalise(given)]
    presets = [str(layer.pop("preset")) for layer in layers if "preset" in layer]
    if presets:
        if presets[-1] not in preset_names():
            raise setting_error("preset", presets[-1], choose_from(presets[-1], preset_names()))
        layers.insert(0, read_file(PRESETS / f"{presets[-1]}.toml"))
        inits = [str(layer["init"]) for layer in layers if "init" in layer]
        if inits and run_folder_of(inits[-1]):  # that run's own values go before a preset's
            taken = set(OF_A_MODEL) - {"trainable"}  # which the preset's method may depend on
            layers[0] = {key: value for key, value in layers[0].items() if key not in taken}
    merged: dict[str, object] = {}
    for layer in layers:
        for first, second in ALTERNATIVES:
            if first in layer and second in layer:
                raise setting_error(second, layer[second], f"give this or {first}, not both.")
            if first in layer or second in layer:
                merged = {k: v for k, v in merged.items() if k not in (first, second)}
        merged |= layer
    try:
        return Settings.model_validate(merged)
    except ValidationError as error:
        raise InputError("\n".join(map(_explain, error.errors()))) from None


def normalise(given: Mapping[str, object]) -> dict[str, object]:
    """Write keys in kebab-case, leave out unset ones, and refuse unknown ones."""
    layer: dict[str, object] = {}
    for name, value in given.items():
        key = name.strip().lower().replace("_", "-")
        if isinstance(value, dict):
            raise InputError(f"[{name}]: settings are flat keys; remove this table heading.")
        if key not in FIELDS and key != "preset":
            hint = nearest(key, [*FIELDS, "preset"]) or " See fedflower run --help."
            raise setting_error(name, value, f"there is no such setting.{hint}")
        if value is None or (isinstance(value, str) and value.strip() == UNSET):
            continue
        if key in layer:
            raise setting_error(name, value, f"{key} is given twice; keep one.")
        if key in FIELDS and typing.get_args(FIELDS[key].annotation) == ("yes", "no"):
            value = {"true": "yes", "false": "no"}.get(str(value).lower(), value)
        if isinstance(value, bool) and key in FIELDS:
            raise setting_error(key, value, f"this is no switch. {FIELDS[key].description}")
        layer[key] = value.strip() if isinstance(value, str) else value
    return layer


def read_file(path: Path) -> dict[str, object]:
    """Read a file of settings."""
    values = read_toml(path, "config")
    try:
        return normalise(values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def read_toml(path: Path, key: str) -> dict[str, object]:
    """Read the TOML file that ``key`` names, in the encodings that editors and shells save."""
    try:
        raw = path.read_bytes()
        utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise setting_error(key, str(path), f"cannot read it ({error.strerror}).") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line} is not UTF-8; save the file as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not TOML: {error}. Write a setting a line, like rounds = 10 or "
            "dataset = 'mnist', with text and Windows paths in straight single quotes."
        ) from None


def _explain(error: ErrorDetails) -> str:
    if not error["loc"]:  # a check across settings, which words its own message
        return str(error["ctx"]["error"])
    key, value = str(error["loc"][0]), error["input"]
    if error["type"] == "literal_error":
        advice = choose_from(str(value), typing.get_args(FIELDS[key].annotation))
    elif error["type"] == "value_error":
        advice = f"{error['ctx']['error']}."
    else:
        advice = error["msg"].replace("Input should be", "it must be").split(", ")[0] + "."
    return str(setting_error(key, value, advice))

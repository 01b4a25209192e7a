"""The types of the settings whose text needs reading: paths, plug-ins and ranges."""

import math
import os
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from fedflower.core.files import absolute
from fedflower.core.import_paths import is_plugin, pinned
from fedflower.core.specs import name_of, pairs_of, tables_of

NO_DATA = "none"
NAMED_SETS = ("digits", "mnist", "fashion-mnist", "emnist", "cifar10", "cifar100", "svhn")


def _absolute(path: object) -> object:
    """Fix a path now, because workers and a later resume may run in another directory."""
    return str(absolute(path)) if isinstance(path, str | Path) else path


def _set_or_path(value: object) -> object:
    """Take a known name for the set that it names, and what looks like a path for one."""
    text = str(value)
    if isinstance(value, str) and (name_of(text) in NAMED_SETS or text == NO_DATA):
        return value
    if is_plugin(text) and not os.path.lexists(text):
        return pinned(text)
    is_path = isinstance(value, Path) or Path(text).name != text or Path(text).suffix
    return _absolute(value) if is_path or os.path.lexists(text) else value


def _partition_or_path(value: object) -> object:
    if is_plugin(text := str(value)):
        return pinned(text)
    is_path = Path(name_of(text)).name != name_of(text) or text.lower().endswith(".npz")
    return _absolute(value) if is_path or isinstance(value, Path) else value


def _pinned(value: object) -> object:
    if isinstance(value, list | tuple):
        raise ValueError("join several by +, in one text, with your own named as FILE.py:NAME")
    if not isinstance(value, str | bytes | int | float | Path):
        raise ValueError("a resume must find it again, so name it as FILE.py:NAME")
    return pinned(value) if isinstance(value, str) else value


def split_weights(model: str) -> tuple[str, str | None]:
    """Return a timm model's spec without the file that its weights come from, and that file."""
    pairs = pairs_of(model) if name_of(model) == "timm" else []
    for pair in pairs:
        option, _, file = (piece.strip() for piece in pair.partition("="))
        if option.lower() == "weights" and file != "none":
            return ",".join(["timm", *(other for other in pairs if other is not pair)]), file
    return model, None


def _model(value: object) -> object:
    spec, file = split_weights(value) if isinstance(value, str) else (value, None)
    return f"{spec},weights={absolute(file)}" if file else _pinned(value)


def _label_files(value: object) -> object:
    if not isinstance(value, str | Path):
        return value
    tables, options = tables_of(str(value))
    return "+".join(str(absolute(table)) for table in tables) + options


def run_folder_of(init: str | Path) -> Path | None:
    """Return the run folder that ``init`` names, or whose model or checkpoint it names."""
    path = absolute(init)
    near = {"model.safetensors": path.parent}.get(path.name, path)
    near = path.parents[1] if path.parent.name == "checkpoints" else near
    return near if (near / "config.toml").is_file() else None


def parse_range(text: str) -> tuple[float, float]:
    """Return the two ends of LOW/HIGH."""
    try:
        low, high = map(float, text.split("/"))
    except ValueError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise ValueError("write the lower and the higher number, as in 0/4095")
    return low, high


def _range(text: str) -> str:
    parse_range(text)
    return text


LabelFiles = Annotated[str, BeforeValidator(_label_files)]
Model = Annotated[str, BeforeValidator(_model)]
Location = Annotated[str, BeforeValidator(_absolute)]
Pluggable = Annotated[str, BeforeValidator(_pinned)]
SetOrPath = Annotated[str, BeforeValidator(_set_or_path)]
PartitionOrPath = Annotated[str, BeforeValidator(_partition_or_path)]
Range = Annotated[str, AfterValidator(_range)]

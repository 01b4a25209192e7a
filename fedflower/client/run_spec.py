"""The run spec, which a parent sends with each message: a restarted node needs nothing else.

A node takes only plain values from it. Where the cloud has a plug-in or a path, the run spec
has a mark, and the node's own operator must name the code or the files.
"""

import functools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, cast

from flwr.app import ConfigRecord, Message
from flwr.serverapp import Grid
from pydantic import BaseModel, ConfigDict, ValidationError

from fedflower.config.paths import NAMED_SETS, split_weights
from fedflower.config.resolution import resolve
from fedflower.config.settings import FIELDS, Settings, Tag, Value, tagged
from fedflower.core.import_paths import is_plugin, pinned
from fedflower.core.specs import name_of, pairs_of, steps_of
from fedflower.errors import InputError, plain
from fedflower.strategies import messaging

RECORD, VERSION = "brief", 3  # version 3 adds privacy, which an older node would pass over
# A node that speaks version 1 would pass over other values of these, and a method's hooks.
IN_VERSION_1 = {"optimizer": "sgd", "resize": "stretch", "trainable": "all"}
OWN = "own "  # and then a plug-in's name without its folder, or "files"
PLAIN = re.compile(r"[\w ,=+./-]*")  # without a colon, no text names a plug-in


class RunSpec(BaseModel):
    """The training settings, and what the model and its images look like.

    ``data`` is the fingerprint of a named set, and ``arrays`` a digest of the model's shapes.
    ``frozen`` is a digest of the tensors that each node builds itself, if there are any.
    """

    model_config = ConfigDict(frozen=True)

    settings: dict[str, Value]
    classes: tuple[str, ...]
    shape: tuple[int, int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    mirror: bool
    data: str
    arrays: str
    buffers: tuple[str, ...]
    frozen: str = ""
    pixel_range: tuple[float, float] | None = None

    def record(self) -> ConfigRecord:
        """Return the run spec as a message carries it, under the lowest version that serves."""
        is_plain = all(self.settings.get(key, v) == v for key, v in IN_VERSION_1.items())
        is_plain = is_plain and self.pixel_range in (None, (0, 65535))
        is_plain = is_plain and not str(self.settings.get("method")).startswith(OWN)
        is_private = self.settings.get("privacy", "none") != "none"
        version = 3 if is_private else 1 if is_plain else 2
        return ConfigRecord({"version": version, "json": self.model_dump_json()})

    def settings_for(self, tags: Tag, own: Mapping[str, object]) -> Settings:
        """Return the parent's settings with these tags, and the node's ``own`` in their place."""
        own = {key: value for key, value in own.items() if value not in (None, "")}
        taken: dict[str, object] = {}
        for key in tagged(tags):
            value = self.settings.get(key, "")
            if key in own and FIELDS[key].annotation is str:  # a component must be the same
                if marked(key, pinned(str(own[key]))) != value:
                    theirs = plain(str(value).removeprefix(OWN))
                    raise InputError(f"{key} = {own[key]!r}, but the cloud's is {theirs}.")
            elif key not in own and not _is_plain(key, value):
                theirs = plain(str(value).removeprefix(OWN))
                what = key if key in tagged(Tag.CLIENT | Tag.EDGE) else "data"
                raise InputError(
                    f"the cloud's {key} is its own ({theirs}), and a node loads no code or path "
                    f"because a message names it. Give this node its {what} with --{what}."
                )
            taken[key] = value
        return resolve(taken | own)


def public_settings(settings: Settings) -> dict[str, Value]:
    """Return the settings that nodes need, without any of the cloud's paths."""
    values = settings.as_config()
    return {key: marked(key, values[key]) for key in tagged(Tag.CLIENT | Tag.EDGE | Tag.PARTITION)}


def marked(key: str, value: Value) -> Value:
    """Return a value as it is, or the mark that stands for a plug-in or for files."""
    if key == "model":  # each node has its own source of the weights, and a digest must agree
        value = split_weights(str(value))[0]
    if _is_plain(key, value):
        return value
    steps = steps_of(str(value))
    if not any(map(is_plugin, steps)):
        return f"{OWN}files"
    names = (re.sub(r".*[./\\]", "", name_of(step).replace(".py:", ":")) for step in steps)
    specs = (",".join([n, *pairs_of(s)]) for n, s in zip(names, steps, strict=True))
    return OWN + "+".join(specs)


def text_of(message: Message) -> str | None:
    """Return a message's run spec as text, by which what was built from it can be cached."""
    record = messaging.records_of(message.content, ConfigRecord).get(RECORD)
    if record is not None and record.get("version") not in range(1, VERSION + 1):
        raise InputError(
            f"the parent speaks version {plain(record.get('version'))[:20]} of fedflower's "
            f"protocol and this node version {VERSION}. Install the same fedflower on both."
        )
    return None if record is None else str(record.get("json"))


@functools.lru_cache(maxsize=1)
def read(text: str | None) -> RunSpec:
    """Return the run spec that ``text_of`` found."""
    try:
        return RunSpec.model_validate_json(text or "")
    except ValidationError:
        raise InputError("the parent's message has no settings that fedflower can read.") from None


class _WithRecords:
    def __init__(self, grid: Grid, records: Mapping[str, ConfigRecord]) -> None:
        self._grid, self._records = grid, records

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        for message in (messages := list(messages)):
            message.content.update(self._records)
        return self._grid.push_messages(messages)


def attached(grid: Grid, records: Mapping[str, ConfigRecord]) -> Grid:
    """Return the Grid, with these records added to each message that is pushed."""
    return cast("Grid", _WithRecords(grid, records))


def _is_plain(key: str, value: Value) -> bool:
    if not isinstance(value, str):
        return True
    if key == "pixel-range":
        return bool(PLAIN.fullmatch(value))
    if key == "dataset" and name_of(value) not in NAMED_SETS:
        return False
    if key == "model" and split_weights(value)[1] is not None:
        return False
    is_path = Path(name_of(value)).name != name_of(value) or ".npz" in value.lower()
    return bool(PLAIN.fullmatch(value)) and not is_path and not value.startswith(OWN)

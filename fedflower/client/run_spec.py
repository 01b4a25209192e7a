"""The spec that a parent sends with each message, so that a restarted node needs nothing else.

A node takes only plain values from it. Where the cloud has a plug-in or a path, the spec has a
placeholder, and the node's operator must name the code or the files.
"""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from flwr.app import ConfigRecord, Message
from flwr.serverapp import Grid
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from fedflower.config.paths import NAMED_SETS, split_weights
from fedflower.config.resolution import resolve
from fedflower.config.settings import FIELDS, Settings, Tag, Value, tagged
from fedflower.core.import_paths import is_plugin, pinned
from fedflower.core.specs import name_of, pairs_of, steps_of
from fedflower.engines.grpc.codec import ROOM
from fedflower.errors import InputError, plain
from fedflower.strategies import messaging

RECORD = "fedflower-run"
USER_PREFIX = "user's "  # and then a plug-in's name without its folder, or "files"
PLAIN = re.compile(r"[\w ,=+./-]*")  # without a colon, no text names a plug-in


class TrainingSpec(BaseModel):
    """The training settings, and what the model and its images look like.

    ``data`` is the fingerprint of a named set, and ``arrays`` a digest of the model's shapes.
    ``frozen`` is a digest of the tensors that each node builds itself, if there are any.
    """

    model_config = ConfigDict(frozen=True)

    settings: dict[str, Value]
    classes: tuple[str, ...]
    shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    mirror: bool
    data: str
    arrays: str
    buffers: tuple[str, ...]
    frozen: str = ""
    kept_classes: int = 0
    pixel_range: tuple[float, float] | None = None

    def settings_for(self, tags: Tag, local: Mapping[str, object]) -> Settings:
        """Return the cloud's settings with these tags, and the node's ``local`` ones over them."""
        local = {key: value for key, value in local.items() if value not in (None, "")}
        taken: dict[str, object] = {}
        for key in tagged(tags):
            value = taken[key] = self.settings.get(key, "")
            shown = plain(str(value).removeprefix(USER_PREFIX))
            if key in local and FIELDS[key].annotation is str:  # a component must be the same
                if public_value(key, pinned(str(local[key]))) != value:
                    raise InputError(f"{key} = {local[key]!r}, but the cloud's is {shown}.")
            elif key not in local and not _is_plain(key, value):
                flag = key if key in tagged(Tag.CLIENT) else "data"
                raise InputError(
                    f"the cloud's {key} is not built in ({shown}), and a node loads no code or "
                    f"path because a message names it. Give this node its {flag} with --{flag}."
                )
        return resolve(taken | local)


class AppSpec(BaseModel):
    """A user's Flower app: its name, if it has one, and its run config."""

    name: str | None
    run_config: dict[str, Value]


class NodeSpec(BaseModel):
    """What every node knows of a run: fedflower's ``training``, or else a user's ``app``."""

    run_id: int
    max_clients: int | None
    deadline: float
    training: TrainingSpec | None = None
    app: AppSpec | None = None

    @classmethod
    def of(cls, message: Message) -> "NodeSpec":
        """Return a message's spec, or raise ``InputError``."""
        return _parsed(_text_of(message))

    def records(self) -> dict[str, ConfigRecord]:
        """Return the records that carry it, and that give an app room for large replies."""
        records = {RECORD: ConfigRecord({"json": self.model_dump_json()})}
        return (records | {ROOM: ConfigRecord()}) if self.app else records


def training_spec_of(message: Message) -> TrainingSpec | None:
    """Return the training spec in a deployment's message. A simulation's has none."""
    return NodeSpec.of(message).training if RECORD in message.content else None


def public_settings(settings: Settings) -> dict[str, Value]:
    """Return the settings that nodes need, without any of the cloud's paths."""
    values = settings.as_config()
    return {
        key: public_value(key, values[key]) for key in tagged(Tag.CLIENT | Tag.EDGE | Tag.PARTITION)
    }


def public_value(key: str, value: Value) -> Value:
    """Return a value as it is, or the placeholder for a plug-in or for files."""
    if key == "model":  # each node has its own source of the weights, and a digest must agree
        value = split_weights(str(value))[0]
    if _is_plain(key, value):
        return value
    steps = steps_of(str(value))
    if not any(map(is_plugin, steps)):
        return f"{USER_PREFIX}files"
    names = (re.sub(r".*[./\\]", "", name_of(step).replace(".py:", ":")) for step in steps)
    specs = (",".join([n, *pairs_of(s)]) for n, s in zip(names, steps, strict=True))
    return USER_PREFIX + "+".join(specs)


def _text_of(message: Message) -> str:
    record = messaging.records_of(message.content, ConfigRecord).get(RECORD, ConfigRecord())
    return str(record.get("json"))


@functools.lru_cache(maxsize=1)
def _parsed(text: str) -> NodeSpec:
    try:
        return NodeSpec.model_validate_json(text)
    except ValidationError:
        raise InputError("the parent's message has no settings that fedflower can read.") from None


class GridWithRecords(messaging.GridWrapper):
    """Adds records, such as the spec, to each message that is pushed."""

    def __init__(
        self, grid: Grid, records_for: Callable[[Message], Mapping[str, ConfigRecord]]
    ) -> None:
        super().__init__(grid)
        self._records_for = records_for

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Add the records, and send the messages."""
        messages = list(messages)
        for message in messages:
            message.content.update(self._records_for(message))
        return self.grid.push_messages(messages)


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
    return bool(PLAIN.fullmatch(value)) and not is_path

"""Flags made from the definition of the settings."""

import typing
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import click

from fedflower.config.paths import LabelFiles, Location, Range
from fedflower.config.resolution import key_of, preset_names, refuse_recorded
from fedflower.config.settings import FIELDS, RECORDED
from fedflower.errors import InputError, setting_error

F = TypeVar("F", bound=Callable[..., object])

# Unknown flags reach the settings, whose message offers the nearest key.
PASS_UNKNOWN = {"ignore_unknown_options": True, "allow_extra_args": True}
METAVARS: dict[object, str] = {int: "N", float: "X", Range: "LOW/HIGH"}
METAVARS |= {Location: "PATH", LabelFiles: "PATH"}


def setting_flags(keys: Iterable[str], *, defaults: bool = True) -> Callable[[F], F]:
    """Add a flag for each setting. Values stay text: the settings read and check them."""

    def decorate(command: F) -> F:
        for key in reversed([key for key in keys if key not in RECORDED]):
            field = FIELDS[key]
            text = field.description or ""
            if defaults and field.default is not None:
                text += f"  [default: {field.default}]"
            option = click.option(f"--{key}", metavar=metavar(field.annotation), help=text)
            command = option(command)
        return command

    return decorate


def source_flags(command: F) -> F:
    """Add ``--preset`` and ``--config``."""
    preset = click.option(
        "--preset",
        metavar="NAME",
        multiple=True,
        callback=lambda _context, _option, names: "+".join(filter(None, names)) or None,
        help=f"{', '.join(preset_names())}. Repeat it or join several by +; a later one wins.",
    )
    return preset(
        click.option("--config", metavar="FILE", help="A TOML file of settings.")(command)
    )


round_flag = click.option(
    "--round",
    "server_round",
    type=int,
    metavar="N",
    help="Use this round's checkpoint; unset: the run's model.",
)


def model_flags(command: F) -> F:
    """Add ``--round`` and ``--device``, for commands that use a trained model."""
    device = click.option(
        "--device", default="auto", metavar="auto|cpu|cuda|mps", help="Where the model runs."
    )
    return round_flag(device(command))


def output_flags(command: F) -> F:
    """Add ``--verbose`` and ``--quiet``."""
    verbose = click.option("--verbose", is_flag=True, help="Show Flower's and Ray's messages.")
    return verbose(click.option("--quiet", is_flag=True, help="Print warnings only.")(command))


def with_unknown(
    flags: dict[str, typing.Any], words: list[str], others: list[str] | None = None
) -> dict[str, typing.Any]:
    """Return the flags that were given, together with those that click did not know.

    Words that belong to no flag go into ``others``, and without it are refused.
    """
    given = {name: value for name, value in flags.items() if value is not None}
    words = list(words)
    while words:
        word = words.pop(0)
        if not word.startswith("--"):
            if others is None:
                raise InputError(f"unexpected {word!r}: write each setting as --key value.")
            others.append(word)
            continue
        key, equals, value = word[2:].partition("=")
        if not equals and words and not words[0].startswith("--"):
            value = words.pop(0)
        elif not equals and key_of(key) in FIELDS:
            raise InputError(f"{word} needs a value.")
        if key_of(key) == "preset":
            key, value = "preset", "+".join(filter(None, [given.get("preset"), value]))
        given[key] = value
    refuse_recorded(given)
    return given


def refuse_repeats(command: click.Command, words: Sequence[str]) -> None:
    """Refuse a flag that is given twice with different values, of which click keeps the last."""
    options = [each for each in command.params if isinstance(each, click.Option)]
    switches = {name for each in options if each.is_flag for name in each.opts} | {"--help"}
    repeatable = {name for each in options if each.multiple for name in each.opts} | {"--preset"}
    seen: dict[str, str] = {}
    remaining = iter(words)
    for word in remaining:
        if word == "--":
            break
        if not word.startswith("--") or word in switches:
            continue
        name, equals, value = word.partition("=")
        flag, value = key_of(name), value if equals else next(remaining, "")
        if flag not in repeatable and seen.setdefault(flag, value) != value:
            raise setting_error(flag, value, f"it is also given as {seen[flag]!r}; keep one.")


def metavar(annotation: object) -> str:
    """Return the word that stands for a setting's value, or the values that it can take."""
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        return "|".join(arguments)
    return METAVARS.get(arguments[0] if arguments else annotation, "TEXT")

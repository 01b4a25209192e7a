"""The one spelling of a rule, model, method or partition: ``NAME[,key=value...]``.

A part is a function or class in a catalogue. Its keyword-only parameters are its options,
their annotations say how to read them, and it refuses a value by raising ``ValueError``.
"""

import inspect
import math
import re
import typing
from collections.abc import Callable, Mapping
from typing import TypeVar

from fedflower.errors import InputError, choose_from, setting_error

T = TypeVar("T")
Registry = Mapping[str, Callable[..., T]]

# The folders of a plug-in's file may have a comma or a plus in their names.
FILE = r"\s*(?:[.~]*/|[A-Za-z]:\\).*?\.py:[\w.]+"
STEP = re.compile(rf"(?:{FILE})?(?:[^+]|(?<=\d[eE])\+(?=\d))*")


def name_of(spec: str) -> str:
    """Return a part's name without its options."""
    file = re.match(FILE, spec)
    return (file[0] if file else spec.split(",")[0]).strip()


def pairs_of(spec: str) -> list[str]:
    """Return a part's options, each as ``key=value``."""
    rest = spec.strip().removeprefix(name_of(spec))
    return [pair for pair in rest.split(",") if pair.strip()]


def steps_of(spec: str) -> list[str]:
    """Return the parts that a ``+`` joins. The plus of 1e+3 joins nothing."""
    steps, start = [], 0
    while start <= len(spec) and (step := STEP.match(spec, start)):
        steps.append(step[0].strip())
        start = step.end() + 1
    return steps


def build(key: str, spec: str, catalogue: Registry[T], *args: object) -> T:
    """Call the part that the setting ``key`` spells, with ``args`` and its options."""
    options = check(key, spec, catalogue)
    try:
        return catalogue[name_of(spec)](*args, **options)
    except InputError:
        raise
    except ValueError as error:
        raise setting_error(key, spec, str(error)) from None


def check(key: str, spec: str, catalogue: Registry[object]) -> dict[str, object]:
    """Return a part's options, after checking its name and theirs."""
    name = name_of(spec)
    if name not in catalogue:
        hint = " A plug-in is written FILE.py:NAME." if ".py" in name and ":" not in name else ""
        raise setting_error(key, spec, choose_from(name, catalogue) + hint)
    try:
        return _options(name, catalogue[name], pairs_of(spec))
    except ValueError as error:
        raise setting_error(key, spec, str(error)) from None


def _options(name: str, part: Callable[..., object], pairs: list[str]) -> dict[str, object]:
    known = {
        parameter.name.replace("_", "-"): parameter
        for parameter in inspect.signature(part).parameters.values()
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    options: dict[str, object] = {}
    for pair in pairs:
        option, equals, text = (piece.strip() for piece in pair.partition("="))
        option = option.lower().replace("_", "-")
        if not known:
            raise ValueError(f"{name} takes no options.")
        if not equals:
            raise ValueError(f"write each option as key=value; {name} has {', '.join(known)}.")
        if option not in known:
            raise ValueError(f"{name} has no option {option!r}; {choose_from(option, known)}")
        if known[option].name in options:
            raise ValueError(f"give {option} once.")
        options[known[option].name] = _read(option, text, known[option].annotation)
    for option, parameter in known.items():
        if parameter.default is parameter.empty and parameter.name not in options:
            raise ValueError(f"{name} needs the option {option}: write {name},{option}=...")
    return options


def _read(option: str, text: str, annotation: object) -> object:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        if text not in arguments:
            raise ValueError(f"for {option}, {choose_from(text, arguments)}")
        return text
    if origin is tuple:  # commas already separate options, so a list is written 1/2/3
        return tuple(_read(option, item, arguments[0]) for item in text.split("/"))
    if arguments:  # X | None
        return _read(option, text, arguments[0])
    if annotation is str:
        return text
    try:
        number = int(text) if annotation is int else float(text)
    except ValueError:
        number = math.nan
    if isinstance(number, float) and not math.isfinite(number):
        kind = "a whole number" if annotation is int else "a number"
        raise ValueError(f"{option} must be {kind}, not {text!r}.")
    return number

"""The spec that names a component, built in or a plug-in: ``NAME[,key=value...]``."""

import contextlib
import csv
import inspect
import io
import math
import os
import re
import typing
from collections.abc import Iterable, Mapping

from fedflower.errors import choose_from

WORDS = {"true": True, "false": False, "none": None}
# The folders of a plug-in's file may have a comma or a plus in their names.
FILE = r"\s*(?:[.~]*/|[A-Za-z]:\\).*?\.py:[\w.]+"
STEP = re.compile(rf"(?:^|\+)((?:{FILE})?(?:[^+]|(?<=\d[eE])\+(?=\d))*)")


def name_of(spec: str) -> str:
    """Return a component's name without its options."""
    file = re.match(FILE, spec)
    return (file[0] if file else spec.split(",")[0]).strip()


def pairs_of(spec: str) -> list[str]:
    """Return a component's options, each as ``key=value``."""
    rest = spec.strip().removeprefix(name_of(spec))
    return [pair for pair in rest.split(",") if pair.strip()]


def steps_of(spec: str) -> list[str]:
    """Return the specs that a ``+`` joins. The plus of 1e+3 joins nothing."""
    return [step.strip() for step in STEP.findall(spec)]


def options_of(
    spec: str, parameters: Mapping[str, inspect.Parameter], *, typed: bool
) -> dict[str, object]:
    """Return a spec's options as keyword arguments for these parameters, or raise ``ValueError``.

    Built-in components are ``typed``: each value must be what its annotation says.
    """
    name, known = name_of(spec) if typed else "it", [key.replace("_", "-") for key in parameters]
    open_ended = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    options: dict[str, object] = {}
    for pair in pairs_of(spec):
        option, equals, text = (piece.strip() for piece in pair.partition("="))
        key = (option.lower() if typed else option).replace("-", "_")
        if not known:
            raise ValueError(f"{name} takes no options.")
        if not equals:
            raise ValueError(f"write each option as key=value; {name} has {', '.join(known)}.")
        if key not in parameters and not open_ended:
            raise ValueError(f"{name} has no option {option!r}; {choose_from(option, known)}")
        if key in options:
            raise ValueError(f"give {option} once.")
        if typed:
            options[key] = _as_annotated(option, text, parameters[key].annotation)
        else:
            options[key] = _as_written(option, text, parameters.get(key))
    return options


def _as_annotated(option: str, text: str, annotation: object) -> object:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        if text not in arguments:
            raise ValueError(f"for {option}, {choose_from(text, arguments)}")
        return text
    if origin is tuple:  # commas already separate options, so a list is written 1/2/3
        return tuple(_as_annotated(option, item, arguments[0]) for item in text.split("/"))
    if arguments:  # X | None
        return _as_annotated(option, text, arguments[0])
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


def _as_written(option: str, text: str, parameter: inspect.Parameter | None) -> object:
    """Read a value as its parameter's annotation or default says, or else as what it looks like."""
    hints = (parameter.annotation, type(parameter.default)) if parameter else ()
    if str in hints or "str" in hints:
        return text
    value = _guess(text)
    if isinstance(value, str) and any(kind in hints for kind in (int, float, "int", "float")):
        raise ValueError(f"{option} must be a number, not {text!r}.")
    return value


def _guess(text: str) -> object:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    items = tuple(map(_guess, text.split("/"))) if "/" in text else ()
    if items and all(isinstance(item, int | float) for item in items):
        return items
    return WORDS.get(text.lower(), text)


def tables_of(spec: str) -> tuple[list[str], str]:
    """Return the files of ``FILE[+FILE...][,key=value...]``, and the text after them."""
    start = None if os.path.lexists(spec) else re.search(r",\s*[\w-]+\s*=", spec)
    files, options = (spec[: start.start()], spec[start.start() :]) if start else (spec, "")
    return re.split(
        r"(?:(?<=\.csv|\.tsv|\.txt)|(?<=\.xls[xm]))\+", files.strip(), flags=re.I
    ), options


def as_list(names: Iterable[str]) -> str:
    """Return names joined by commas, with double quotes around any that needs them."""
    csv.writer(text := io.StringIO(), lineterminator="").writerow(names)
    return text.getvalue()

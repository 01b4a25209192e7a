"""Registries of built-in components, such as rules, models, methods and partitions.

A component is a function or a class. Its keyword-only parameters are its options, their
annotations say how to read them, and it refuses a value by raising ``ValueError``.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import TypeVar

from fedflower.core.specs import name_of, options_of
from fedflower.errors import InputError, choose_from, setting_error

T = TypeVar("T")
Registry = Mapping[str, Callable[..., T]]


def build(key: str, spec: str, registry: Registry[T], *args: object) -> T:
    """Call the component that the setting ``key`` names, with ``args`` and its options."""
    options = check(key, spec, registry)
    try:
        return registry[name_of(spec)](*args, **options)
    except InputError:
        raise
    except ValueError as error:
        raise setting_error(key, spec, str(error)) from None


def check(key: str, spec: str, registry: Registry[object]) -> dict[str, object]:
    """Return a component's options, after checking its name and theirs."""
    name = name_of(spec)
    if name not in registry:
        hint = " A plug-in is written FILE.py:NAME." if ".py" in name and ":" not in name else ""
        raise setting_error(key, spec, choose_from(name, registry) + hint)
    parameters = inspect.signature(registry[name]).parameters.values()
    known = {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY}
    try:
        options = options_of(spec, known, typed=True)
    except ValueError as error:
        raise setting_error(key, spec, str(error)) from None
    for option in (each.name for each in known.values() if each.default is each.empty):
        if option not in options:
            option = option.replace("_", "-")
            raise setting_error(
                key, spec, f"{name} needs the option {option}: write {name},{option}=..."
            )
    return options

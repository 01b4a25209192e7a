"""Noticing that a plug-in remembers something which no checkpoint holds."""

import contextlib
import functools
import hashlib
import inspect
import pickle
import random
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

PLAIN_DATA = (
    *(int, float, list, dict, set, deque, np.ndarray, np.generic, type(None)),
    *(np.random.Generator, np.random.RandomState, random.Random),
)


class Watch:
    """Compares the instances of a plug-in with what it was before it first ran.

    It sees an instance's and its class's attributes, a function's defaults, closure and
    attributes, and the plain data at the top of the plug-in's module. ``saved`` names what a
    checkpoint does hold.
    """

    def __init__(self, key: str, plugin: object, saved: Collection[str] = ()) -> None:
        self.key, self.name = key, getattr(plugin, "__name__", type(plugin).__name__)
        self._offers_state = hasattr(plugin, "state_dict") and hasattr(plugin, "load_state_dict")
        torch = sys.modules.get("torch")
        if torch and getattr(type(plugin), "state_dict", None) is torch.nn.Module.state_dict:
            self._offers_state = False  # a torch module's holds only what is registered
            saved = (*saved, "_parameters", "_buffers", "_modules")
        self._saved = saved
        self._first = {} if self._offers_state else self._digests(plugin)
        self._changed: list[str] = []

    def changed(self, instances: Iterable[object]) -> list[str]:
        """Return the names of what has changed. Once something has, it looks no further."""
        for instance in () if self._changed or self._offers_state else instances:
            now = self._digests(instance)
            if names := sorted(name for name in now if now[name] != self._first.get(name)):
                self._changed = names
                break
        return self._changed

    def _digests(self, plugin: object) -> dict[str, bytes]:
        digests = {}
        for name, value in _contents(plugin):
            with contextlib.suppress(Exception):  # a lock, a file or a lambda: it holds no state
                if name not in self._saved:  # the pickle is only hashed, and never read
                    digests[name] = hashlib.sha256(pickle.dumps(value)).digest()
        return digests


def _contents(plugin: Any) -> Iterator[tuple[str, object]]:
    if isinstance(plugin, functools.partial):
        plugin = plugin.func
    plugin = plugin.__self__ if inspect.ismethod(plugin) else plugin
    for kind in type(plugin).__mro__:
        for name, value in vars(kind).items():
            if inspect.ismemberdescriptor(value) and not name.startswith("__"):  # a slot
                yield name, getattr(plugin, name, None)
            elif isinstance(value, PLAIN_DATA) and not name.startswith("_"):
                yield f"{kind.__name__}.{name}", value
    yield from getattr(plugin, "__dict__", {}).items()
    if inspect.isfunction(plugin):
        yield "its default arguments", (plugin.__defaults__, plugin.__kwdefaults__)
        yield from inspect.getclosurevars(plugin).nonlocals.items()
    module = inspect.getmodule(plugin)
    if module and "site-packages" not in str(getattr(module, "__file__", "")):
        for name, value in vars(module).items():
            if isinstance(value, PLAIN_DATA) and not name.startswith("__"):
                yield name, value

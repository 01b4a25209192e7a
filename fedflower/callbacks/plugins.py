"""The ``callbacks`` setting: TensorBoard, and the user's callbacks."""

import copy
import dataclasses
import functools
import inspect

from fedflower.callbacks.tensorboard import TensorBoard
from fedflower.core import registry
from fedflower.core.files import Record
from fedflower.core.import_paths import is_plugin
from fedflower.core.plugins import Plugin, described, load, misfit_of
from fedflower.core.specs import steps_of
from fedflower.errors import RunError, nearest
from fedflower.runs.result import Run
from fedflower.server.callback import Callback

CALLBACKS: registry.Registry[Callback] = {"none": Callback, "tensorboard": TensorBoard}
HOOKS = {"on_run_start": ("run",), "on_round_end": ("run", "metrics"), "on_run_end": ("run",)}
EXPECTED = "a class with any of on_run_start(run), on_round_end(run, metrics), on_run_end(run)"


def chosen_callbacks(spec: str) -> list[Callback]:
    """Return the callbacks that the setting joins with ``+``."""
    return [
        _PluginCallback(load("callbacks", step))
        if is_plugin(step)
        else registry.build("callbacks", step, CALLBACKS)
        for step in dict.fromkeys(steps_of(spec))
    ]


class _PluginCallback(Callback):
    """The user's callback: a class, a function that makes one, or an object."""

    def __init__(self, plugin: Plugin) -> None:
        self._name, self._started, target = plugin.name, False, plugin.target
        if inspect.isroutine(target) and misfit_of(functools.partial(target, **plugin.options), ()):
            raise plugin.refusal(f"this is a single function; name {EXPECTED}.")
        if inspect.isclass(target) or inspect.isroutine(target):
            target = plugin.call()
        elif plugin.options:
            raise plugin.refusal("it is an object already, so it takes no options.")
        self._hooks = {name: getattr(target, name) for name in HOOKS if hasattr(target, name)}
        for name in (name for name in dir(target) if name.startswith("on_") and name not in HOOKS):
            if hint := nearest(name, HOOKS):
                raise plugin.refusal(f"{name} would never be called.{hint}")
        if not self._hooks:
            raise plugin.refusal(f"it must be {EXPECTED}.")
        for name, hook in self._hooks.items():
            if inspect.iscoroutinefunction(hook) or inspect.isgeneratorfunction(hook):
                raise plugin.refusal(
                    f"its {name} must be a plain function, without async or yield."
                )
            if misfit := misfit_of(hook, HOOKS[name]):
                raise plugin.refusal(f"its {name} must take ({', '.join(HOOKS[name])}): {misfit}.")

    def on_run_start(self, run: Run) -> None:
        self._lines = copy.deepcopy(run.metrics)  # a copy, which the plug-in may change
        self._call("on_run_start", run)
        self._started = True

    def on_round_end(self, run: Run, metrics: Record) -> bool:
        self._lines.append(copy.deepcopy(metrics))
        return self._call("on_round_end", run, self._lines[-1])

    def on_run_end(self, run: Run) -> None:
        if self._started:
            self._call("on_run_end", run)

    def _call(self, name: str, run: Run, *more: Record) -> bool:
        snapshot = dataclasses.replace(
            run, summary=copy.deepcopy(run.summary), metrics=[*self._lines]
        )
        try:
            result = self._hooks[name](snapshot, *more) if name in self._hooks else None
            return name == "on_round_end" and bool(result)
        except Exception as error:
            raise RunError(
                f"{name} of the callback {self._name} raised {described(error)}"
            ) from error

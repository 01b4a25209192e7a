"""Calling a method's hooks, alike for built-in methods and plug-ins.

Hooks work on tensors, while messages and checkpoints hold arrays.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import nn

from fedflower.core.import_paths import is_plugin
from fedflower.core.plugins import described
from fedflower.core.specs import name_of
from fedflower.errors import FedflowerError, RunError, setting_error
from fedflower.learning import training
from fedflower.learning.augment.views import Views
from fedflower.learning.devices import Weights, to_device
from fedflower.learning.objectives import Objective, PseudoLabels
from fedflower.methods import build_method
from fedflower.methods.base import LocalData, Method, MethodContext, Release, Tensors, Values

CPU = torch.device("cpu")


class LocalResult(NamedTuple):
    """What local training gives beside the model. A ``state`` of ``None`` is unchanged."""

    metrics: dict[str, float]
    statistics: Weights
    state: Weights | None
    pseudo_labels: PseudoLabels | None


class ClientHooks:
    """A method at a client, for one message: with its ``broadcast`` and the client's ``state``."""

    def __init__(
        self, method: Method, model: nn.Module, broadcast: Weights, state: Weights
    ) -> None:
        self._method, self._model = _fresh_copy(method), model
        device = next(model.parameters()).device
        with _named_errors(method):
            self._initial_state = self._state()
            if state:
                self._method.load_state_dict(_as_tensors(self._initial_state | state, device))
            self._method.on_train_start(model, _as_tensors(broadcast, device))

    def objective(self, data: LocalData, views: Views, rng: Generator) -> Objective:
        """Return the client's loss."""
        with _named_errors(self._method):
            return self._method.objective(self._model, data, views, rng)

    def train(
        self,
        objective: Objective,
        recipe: training.Recipe,
        rng: Generator,
        rate: Callable[[float], float] = lambda _: 1.0,
    ) -> LocalResult:
        """Train the model on that loss."""
        method, model = self._method, self._model
        if is_plugin(method.spec):
            recipe = dataclasses.replace(recipe, needs_autograd=True)
        with _named_errors(method):
            metrics = training.train(model, objective, recipe, rng, rate, method.on_step_end)
            metrics["num-examples"] = method.aggregation_weight(objective)
            if not metrics["num-examples"]:
                return LocalResult(metrics, {}, None, objective.pseudo_labels())
            statistics = _as_arrays(method.on_train_end(model), "on_train_end", method)
            for name, array in statistics.items():
                if array.dtype.kind != "f":  # such as counts, whose mean is no whole number
                    statistics[name] = array.astype(np.float32)
            return LocalResult(metrics, statistics, self._changes(), objective.pseudo_labels())

    def _state(self) -> Weights:
        return _as_arrays(self._method.state_dict(), "state_dict", self._method)

    def _changes(self) -> Weights | None:
        """Return the state that has changed, so that no fixed teacher is kept for each client."""
        state, initial = self._state(), self._initial_state
        if not (state or initial):
            return None
        return {
            name: array
            for name, array in state.items()
            if not (name in initial and np.array_equal(array, initial[name]))
        }


class ServerHooks:
    """A method at the server."""

    def __init__(self, method: Method, context: MethodContext) -> None:
        self._method, self._context = method, context

    def statistic_ranges(self, state: Weights) -> dict[str, tuple[tuple[int, ...], float, float]]:
        """Return the shape and the range of each statistic that a client sends."""
        with self._fresh() as method:
            method.context = dataclasses.replace(self._context, state=_as_tensors(state, CPU))
            ranges = method.statistic_ranges(self._context.model) or {}
        try:
            return {
                str(name): (tuple(map(int, shape)), float(low), float(high))
                for name, (shape, low, high) in ranges.items()
            }
        except (AttributeError, TypeError, ValueError) as error:
            advice = f"statistic_ranges must give {{name: (shape, low, high)}} ({error})."
            raise setting_error("method", method.spec, advice) from error

    def initial_state(self) -> Weights:
        """Return the server's state for round 1."""
        with self._fresh() as method:
            state = method.initial_server_state(self._context.model)
        return _as_arrays(state, "initial_server_state", method)

    def broadcast(self, state: Weights) -> Weights:
        """Return what clients get of the server's state."""
        with self._fresh() as method:
            return _as_arrays(method.broadcast(_as_tensors(state, CPU)), "broadcast", method)

    def next_state(self, state: Weights, sums: Weights, clients: int) -> Weights:
        """Return the server's state after a cloud round."""
        tensors = _as_tensors(state, CPU), _as_tensors(sums, CPU)
        with self._fresh() as method:
            updated = method.update_server_state(*tensors, clients)
        return _as_arrays(updated, "update_server_state", method)

    @contextlib.contextmanager
    def _fresh(self) -> Iterator[Method]:
        method = _fresh_copy(self._method)
        method.context = self._context
        with _named_errors(method):
            yield method


def releases_of(method: Method, broadcast: Weights) -> dict[str, Release]:
    """Return what a round with this broadcast releases under image privacy."""
    return method.releases(_as_tensors(broadcast, CPU))


def _fresh_copy(method: Method) -> Method:
    try:
        return copy.deepcopy(method)
    except Exception:  # a plug-in that holds a file, a lock or a tensor with a history
        if not is_plugin(method.spec):  # a private method would come back without its bounds
            raise
        return build_method(method.spec)


def _title(method: Method) -> str:
    return f"the method {Path(name_of(method.spec)).name}"


@contextlib.contextmanager
def _named_errors(method: Method) -> Iterator[None]:
    """Name a plug-in that raises, with the line of its code."""
    try:
        yield
    except Exception as error:
        if isinstance(error, FedflowerError | torch.OutOfMemoryError) or not is_plugin(method.spec):
            raise
        raise RunError(f"{_title(method)} raised {described(error)}") from error


def _as_tensors(arrays: Weights, device: torch.device) -> Tensors:
    return {name: to_device(array, device) for name, array in arrays.items()}


def _as_arrays(values: Values, hook: str, method: Method) -> Weights:
    """Copy what a hook has returned, and leave out values that are ``None``."""
    if not isinstance(values, Mapping):
        raise RunError(f"{hook} of {_title(method)} returned {type(values).__name__}, not a dict")
    arrays = {}
    for name, value in values.items():
        if value is None:
            continue
        try:
            arrays[str(name)] = np.array(torch.as_tensor(value).numpy(force=True), order="C")
        except (TypeError, ValueError, RuntimeError):
            advice = f"has {name!r}, which is no tensor or number; keep the dict flat"
            raise RunError(f"{hook} of {_title(method)} {advice}") from None
    return arrays

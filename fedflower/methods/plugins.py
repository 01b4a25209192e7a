"""A method from a plug-in: the user's ``loss(model, weak, strong, labels)``, and any of its hooks.

Each message gets a fresh copy of the plug-in, so no client sees what another left behind.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from fedflower.core.hidden_state import Watch
from fedflower.core.plugins import METHOD_ARGUMENTS, Plugin, described, load
from fedflower.errors import RunError
from fedflower.learning.augment.views import Views
from fedflower.learning.devices import Weights, to_device
from fedflower.learning.objectives import Batch, CrossEntropy, Objective, WithLabels
from fedflower.learning.samples import Samples
from fedflower.methods.base import LocalData, Method, Ranges, ServerSide

UNSAVED = "unsaved-state"  # the metric by which a client says that the plug-in has some


def method_plugin(spec: str) -> Method:
    """Return the method whose loss is the user's ``(model, weak, strong, labels) -> loss``."""
    plugin = load("method", spec)
    loss = plugin.bound(METHOD_ARGUMENTS)
    if not callable(loss):
        raise plugin.refusal("it must be a function (model, weak, strong, labels) -> loss.")
    if hasattr(loss, "on_train_end") != hasattr(loss, "statistic_ranges"):
        raise plugin.refusal("to send statistics, it needs both on_train_end and statistic_ranges.")
    kind = _OwnSupervised if getattr(loss, "supervised", False) else _OwnUnlabelled
    return kind(plugin=plugin, loss=loss, watch=Watch("method", loss))


class _Instance:
    """A copy of the plug-in. What it raises is named, and its hooks are optional."""

    def __init__(self, method: "_Own") -> None:
        self.what = f"the method {method.plugin.name}"
        try:
            self.own = copy.deepcopy(method.loss)
        except Exception:  # it holds a file, a lock or a tensor with a history
            self.own = method.plugin.bound(METHOD_ARGUMENTS)

    def has(self, hook: str) -> bool:
        return callable(getattr(self.own, hook, None))

    def call(self, hook: str, *arguments: object) -> Any:
        try:
            return getattr(self.own, hook)(*arguments) if self.has(hook) else None
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise RunError(f"{self.what} raised {described(error)}") from error

    def arrays(self, hook: str, *arguments: object) -> Weights:
        """Call a hook that returns tensors, arrays, numbers or ``None`` by name."""
        given = self.call(hook, *arguments) if self.has(hook) else {}
        if not isinstance(given, Mapping):
            raise RunError(f"{hook} of {self.what} returned {type(given).__name__}, not a dict")
        arrays = {}
        for name, value in given.items():
            if value is not None:
                try:
                    tensor = torch.as_tensor(value).detach().cpu()
                    arrays[str(name)] = np.array(tensor.numpy(), order="C")
                except (TypeError, ValueError, RuntimeError):
                    advice = f"has {name!r}, which is no tensor or number; keep the dict flat"
                    raise RunError(f"{hook} of {self.what} {advice}") from None
        return arrays


def _tensors(arrays: Weights, device: torch.device) -> dict[str, Tensor]:
    return {name: to_device(array, device) for name, array in arrays.items()}


@dataclass(frozen=True, kw_only=True)
class _Own(Method):
    plugin: Plugin
    loss: Any
    watch: Watch

    def statistic_ranges(self, model: nn.Module, classes: int) -> Ranges:
        given = _Instance(self).call("statistic_ranges", model) or {}
        with self.plugin.wrap_errors("statistic_ranges must give {name: (shape, low, high)}; it"):
            return {
                str(name): (tuple(map(int, shape)), float(low), float(high))
                for name, (shape, low, high) in given.items()
            }

    def initial_server_state(self, server: ServerSide) -> Weights:
        return _Instance(self).arrays("initial_server_state", server.model)

    def broadcast(self, state: Weights) -> Weights:
        if not hasattr(self.loss, "broadcast"):
            return state
        return _Instance(self).arrays("broadcast", _tensors(state, torch.device("cpu")))

    def update_server(self, server: ServerSide, state: Weights, sums: Weights) -> Weights:
        if not hasattr(self.loss, "update_server_state"):
            return state
        tensors = (_tensors(each, torch.device("cpu")) for each in (state, sums))
        return _Instance(self).arrays("update_server_state", *tensors, server.clients)


@dataclass(frozen=True, kw_only=True)
class _OwnSupervised(_Own):
    clients_have_all_labels = True

    def objective(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        instance = _Instance(self)
        loss = _OwnLoss(instance, data.labelled, data.targets, views)
        return _WithHooks(loss, instance, self.watch, model, data)


@dataclass(frozen=True, kw_only=True)
class _OwnUnlabelled(_Own):
    uses_unlabelled = True

    def objective(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        instance, labelled = _Instance(self), CrossEntropy(data.labelled, data.targets, views.weak)
        loss: Objective = _OwnLoss(instance, data.unlabelled, None, views)
        loss = WithLabels(loss, labelled) if labelled.size else loss
        return _WithHooks(loss, instance, self.watch, model, data)


class _WithHooks(Objective):
    """One message's loss, with the plug-in's hooks and the client's state around it."""

    def __init__(
        self, inner: Objective, instance: _Instance, watch: Watch, model: nn.Module, data: LocalData
    ) -> None:
        self.images, self._inner, self._instance, self._watch = inner.images, inner, instance, watch
        self._initial, device = instance.arrays("state_dict"), inner.images.device
        if data.state:
            instance.call("load_state_dict", _tensors(self._initial | data.state, device))
        instance.call("on_train_start", model, _tensors(data.broadcast, device))

    @property
    def size(self) -> int:
        return self._inner.size

    def inputs(self, index: Tensor, rng: Generator) -> Batch:
        return self._inner.inputs(index, rng)

    def loss(self, model: nn.Module, batch: Batch, rng: Generator) -> Tensor:
        return self._inner.loss(model, batch, rng)

    def after_step(self, model: nn.Module, lr: float) -> None:
        with torch.no_grad():
            self._instance.call("on_step_end", model, lr)

    def statistics(self, model: nn.Module) -> Weights:
        return self._instance.arrays("on_train_end", model)

    def state(self) -> Weights:
        """Return what has changed, so that a fixed teacher is not kept once for each client."""
        now, initial = self._instance.arrays("state_dict"), self._initial
        return {
            n: a for n, a in now.items() if not (n in initial and np.array_equal(a, initial[n]))
        }

    def metrics(self) -> dict[str, float]:
        # With on_train_start, a plug-in knows that its attributes last for one message.
        watched = [] if self._instance.has("on_train_start") else [self._instance.own]
        return {UNSAVED: 1} if self._watch.changed(watched) else {}


class _OwnLoss(Objective):
    def __init__(
        self, instance: _Instance, images: Samples, labels: Tensor | None, views: Views
    ) -> None:
        self.images, self._labels, self._views, self._instance = images, labels, views, instance

    def inputs(self, index: Tensor, rng: Generator) -> Batch:
        images = self.images[index]
        views = self._views.weak(images, rng), self._views.strong(images, rng)
        return views if self._labels is None else (*views, self._labels[index])

    def loss(self, model: nn.Module, batch: Batch, rng: Generator) -> Tensor:
        no_labels = [None] if self._labels is None else []
        loss = self._instance.call("__call__", model, *batch, *no_labels)
        if isinstance(loss, Tensor | int | float) and _is_constant_zero(loss):  # nothing to learn
            return 0 * next(each for each in model.parameters() if each.requires_grad).sum()
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            found = (
                f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            )
            raise RunError(
                f"{self._instance.what} returned {found}, not one number with a gradient"
            )
        return loss.reshape(())


def _is_constant_zero(loss: Tensor | float) -> bool:
    value = torch.as_tensor(loss)
    return not value.requires_grad and value.numel() == 1 and value.item() == 0

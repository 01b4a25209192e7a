"""A method from a plug-in: the user's ``loss(model, weak, strong, labels)``."""

from dataclasses import dataclass
from typing import Any

import torch
from numpy.random import Generator
from torch import Tensor, nn

from fedflower.core.plugins import METHOD_ARGUMENTS, Plugin, described, load
from fedflower.errors import RunError
from fedflower.learning.augment.views import Views
from fedflower.learning.objectives import Objective
from fedflower.methods.base import LocalData, Method


def method_plugin(spec: str) -> Method:
    """Return the method whose loss is the user's ``(model, weak, strong, labels) -> loss``."""
    plugin = load("method", spec)
    loss = plugin.bound(METHOD_ARGUMENTS)
    if not callable(loss):
        raise plugin.refusal("it must be a function (model, weak, strong, labels) -> loss.")
    kind = _OwnSupervised if getattr(loss, "supervised", False) else _OwnUnlabelled
    return kind(plugin=plugin, loss=loss)


def _is_constant_zero(loss: Tensor | float) -> bool:
    value = torch.as_tensor(loss)
    return not value.requires_grad and value.numel() == 1 and value.item() == 0


@dataclass(frozen=True, kw_only=True)
class _Own(Method):
    plugin: Plugin
    loss: Any


@dataclass(frozen=True, kw_only=True)
class _OwnSupervised(_Own):
    clients_have_all_labels = True

    def objective(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        return _OwnLoss(self, data.labelled, data.targets, views)


@dataclass(frozen=True, kw_only=True)
class _OwnUnlabelled(_Own):
    uses_unlabelled = True

    def _unlabelled(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        return _OwnLoss(self, data.unlabelled, None, views)


class _OwnLoss(Objective):
    def __init__(self, method: _Own, images: Tensor, labels: Tensor | None, views: Views) -> None:
        self.images, self._labels, self._views, self._method = images, labels, views, method

    def inputs(self, index: Tensor, rng: Generator) -> tuple[Tensor, ...]:
        images = self.images[index]
        views = self._views.weak(images, rng), self._views.strong(images, rng)
        return views if self._labels is None else (*views, self._labels[index])

    def loss(self, model: nn.Module, batch: tuple[Tensor, ...], rng: Generator) -> Tensor:
        what = f"the method {self._method.plugin.name}"
        try:
            loss = self._method.loss(model, *batch, *([None] if self._labels is None else []))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise RunError(f"{what} raised {described(error)}") from error
        if isinstance(loss, Tensor | int | float) and _is_constant_zero(loss):  # nothing to learn
            return 0 * next(each for each in model.parameters() if each.requires_grad).sum()
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            found = (
                f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            )
            raise RunError(f"{what} returned {found}, not one number with a gradient")
        return loss.reshape(())

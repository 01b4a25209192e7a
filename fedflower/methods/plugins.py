"""A method from a plug-in: a ``Method``, or a ``loss(model, weak, strong, labels)`` with hooks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from numpy.random import Generator
from torch import Tensor, nn

from fedflower.core.plugins import METHOD_ARGUMENTS, load
from fedflower.errors import RunError
from fedflower.learning.augment.views import Views
from fedflower.learning.objectives import Batch, LossFunction, Objective
from fedflower.learning.samples import Samples
from fedflower.methods.base import LocalData, Method

HOOKS = (
    *("load_state_dict", "on_train_start", "on_step_end", "on_train_end", "state_dict"),
    *("statistic_ranges", "initial_server_state", "broadcast", "update_server_state"),
)
ATTRIBUTES = ("supervised", "statistics_norm", "statistics_reducer", "compresses_statistics")


def method_plugin(spec: str) -> Method:
    """Return the user's method."""
    plugin = load("method", spec)
    made = plugin.bound(METHOD_ARGUMENTS)
    if callable(made):
        if hasattr(made, "on_train_end") != hasattr(made, "statistic_ranges"):
            advice = "to send statistics, it needs both on_train_end and statistic_ranges."
            raise plugin.refusal(advice)
        return _LossMethod(made, plugin.name)
    if not isinstance(made, Method):
        raise plugin.refusal(
            "it must be a function (model, weak, strong, labels) -> loss, or a subclass of "
            "fedflower.methods.Method."
        )
    return made


class _LossMethod(Method):
    """The method that minimises the user's loss. It takes the loss's hooks and attributes."""

    def __init__(self, loss: Callable[..., Any], name: str) -> None:
        self._loss, self._name = loss, name
        for attribute in ATTRIBUTES:
            if hasattr(loss, attribute):
                setattr(self, attribute, getattr(loss, attribute))
        self.uses_unlabelled = not self.supervised
        for hook in HOOKS:
            if callable(getattr(loss, hook, None)):
                setattr(self, hook, getattr(loss, hook))

    def objective(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        if self.supervised:
            return _TwoViews(data.labelled, data.targets, views, self._checked_loss)
        return super().objective(model, data, views, rng)

    def unlabelled_objective(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        return _TwoViews(data.unlabelled, None, views, self._checked_loss)

    def _checked_loss(
        self, model: nn.Module, weak: Tensor, strong: Tensor, labels: Tensor | None = None
    ) -> Tensor:
        loss = self._loss(model, weak, strong, labels)
        if isinstance(loss, Tensor | int | float) and _is_constant_zero(loss):  # nothing to learn
            return 0 * next(each for each in model.parameters() if each.requires_grad).sum()
        if isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad:
            return loss.reshape(())
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise RunError(f"the method {self._name} returned {found}, not one number with a gradient")


@dataclass
class _TwoViews(Objective):
    """A loss on a weak and a strong view of each image, and on any labels."""

    is_replayable = False

    images: Samples
    labels: Tensor | None
    views: Views
    function: Callable[..., Tensor]

    def inputs(self, index: Tensor, rng: Generator) -> Batch:
        images = self.images[index]
        views = self.views.weak(images, rng), self.views.strong(images, rng)
        return views if self.labels is None else (*views, self.labels[index])

    def loss_function(self) -> LossFunction:
        return lambda model, batch: (self.function(model, *batch), None)


def _is_constant_zero(loss: Tensor | float) -> bool:
    value = torch.as_tensor(loss)
    return not value.requires_grad and value.numel() == 1 and value.item() == 0

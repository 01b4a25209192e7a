"""Models and training methods from plug-ins."""

from dataclasses import dataclass
from typing import Any

import torch
from numpy.random import Generator
from torch import Tensor, nn

from fedflower.core.plugins import METHOD_ARGUMENTS, Plugin, described, load, parameters_of
from fedflower.data.dataset import Shape
from fedflower.errors import RunError
from fedflower.learning.augment.views import Views
from fedflower.learning.methods import LocalData, Method
from fedflower.learning.training import Objective


def model_plugin(spec: str, shape: Shape, classes: int) -> nn.Module:
    """Build the user's model, and check that it turns a batch of images into logits."""
    plugin = load("model", spec)
    facts = {"shape": shape, "classes": classes, "num_classes": classes, "in_channels": shape[0]}
    named = {name: fact for name, fact in facts.items() if plugin.takes(name)}
    if plugin.spec.startswith("torchvision."):  # its builders hide this in **kwargs
        named["num_classes"] = classes
    parameters = parameters_of(plugin.target).values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    if len(required) == 2 and not set(required) <= named.keys() | plugin.options.keys():
        model = plugin.call(shape, classes)
    else:
        model = plugin.call(**named)
    if not isinstance(model, nn.Module):
        raise plugin.refusal(f"it returned a {type(model).__name__}, not a torch.nn.Module.")
    model.register_forward_pre_hook(_in_the_usual_layout)
    with plugin.wrap_errors(f"on a batch of shape {(2, *shape)}, it"), torch.no_grad():
        logits = model.eval()(torch.zeros(2, *shape))
    if getattr(logits, "shape", None) != (2, classes):
        found = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise plugin.refusal(f"for 2 images it returned {found}, not logits of {(2, classes)}.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise plugin.refusal("it has no parameter to train.")
    return model.train()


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


def _in_the_usual_layout(_model: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Undo channels_last, under which the ``x.view(...)`` of many a model fails."""
    return tuple(each.clone(memory_format=torch.contiguous_format) for each in inputs)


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

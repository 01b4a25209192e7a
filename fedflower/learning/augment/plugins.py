"""Augmentation from a plug-in: the user's ``augment(image, strong)``."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from numpy.random import Generator
from torch import Tensor

from fedflower.core import registry
from fedflower.core.import_paths import is_plugin
from fedflower.core.plugins import Plugin, load
from fedflower.core.seeds import seeded_globals, stream
from fedflower.data.dataset import Dataset
from fedflower.learning.augment.views import AUGMENTATIONS, Views


@dataclass(frozen=True)
class _PluginViews(Views):
    """One call for each image, since torchvision's transforms draw once for a whole batch."""

    plugin: Plugin
    augment: Any

    def weak(self, images: Tensor, rng: Generator) -> Tensor:
        return self._views(images, rng, False)

    def strong(self, images: Tensor, rng: Generator) -> Tensor:
        return self._views(images, rng, True)

    def _views(self, images: Tensor, rng: Generator, strong: bool) -> Tensor:
        with seeded_globals(rng), self.plugin.wrap_errors():
            views = [self.augment(image, strong) for image in images.cpu() / 255]
        for view in views:
            if not (isinstance(view, Tensor) and view.is_floating_point()):
                found = view.dtype if isinstance(view, Tensor) else f"a {type(view).__name__}"
                raise self.plugin.refusal(f"it returned {found}, not a tensor from 0 to 1.")
            if view.shape != images.shape[1:]:
                shapes = f"{tuple(view.shape)} for an image of {tuple(images.shape[1:])}"
                raise self.plugin.refusal(f"it returned {shapes}; keep the shape.")
        return self._normalise(torch.stack(views).to(images.device, torch.float32))


def build_views(spec: str) -> Callable[[Dataset], Views]:
    """Check the setting ``augment``, and return what makes its views for a data set."""
    make: Callable[..., Views]
    if is_plugin(spec):
        plugin = load("augment", spec)
        if not callable(augment := plugin.bound(("image", "strong"))):
            raise plugin.refusal("it must be a function (image, strong) -> image.")
        make = functools.partial(_PluginViews, plugin=plugin, augment=augment)
    else:
        registry.check("augment", spec, AUGMENTATIONS)
        make = functools.partial(registry.build, "augment", spec, AUGMENTATIONS)

    def views_of(data: Dataset) -> Views:
        views = make(data.mean, data.std, data.mirror)
        if isinstance(views, _PluginViews):  # one that does not fit is refused before training
            for view in (views.weak, views.strong):
                view(torch.full((1, *data.shape), 128, dtype=torch.uint8), stream(0, "trial"))
        return views

    return views_of

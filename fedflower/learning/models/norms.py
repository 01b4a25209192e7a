"""The normalisation layers that a model can be built with."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedflower.core.import_paths import is_plugin
from fedflower.core.specs import name_of
from fedflower.learning.cuda_graphs import graph_safe

Norm = Literal["batch", "static-batch", "group", "filter-response"]


@graph_safe
class StaticBatchNorm(nn.BatchNorm2d):
    """BatchNorm that tracks nothing in training (SemiFL); ``calibrate`` sets its statistics."""

    calibrating = False

    def forward(self, x: Tensor) -> Tensor:
        """Normalise by the batch in training, and by the stored statistics otherwise."""
        if self.training and not self.calibrating:
            return functional.batch_norm(x, None, None, self.weight, self.bias, True, eps=self.eps)
        return super().forward(x)


@graph_safe
class GroupNorm(nn.GroupNorm):
    """torch's GroupNorm, with Triton kernels for bfloat16 on CUDA."""

    def forward(self, x: Tensor) -> Tensor:
        """Normalise each group of channels in each image."""
        # Our kernels take channels in blocks of 16, 32 or 64, which must hold whole groups.
        fits = self.num_channels % 16 == 0 and 64 % (self.num_channels // self.num_groups) == 0
        if x.is_cuda and x.dtype == torch.bfloat16 and fits and (kernel := _group_norm_kernel()):
            return kernel(x, self.num_groups, self.weight, self.bias, self.eps)
        return super().forward(x)


@graph_safe
class FilterResponseNorm(nn.Module):
    """max(weight * x / sqrt(mean(x²) + 1e-6) + bias, threshold), for each image and channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.threshold = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        """Normalise, and apply the learnt threshold."""
        x = x * torch.rsqrt(x.square().mean(dim=(2, 3), keepdim=True) + 1e-6)
        x = x * self.weight.view(-1, 1, 1) + self.bias.view(-1, 1, 1)
        return torch.maximum(x, self.threshold.view(-1, 1, 1))


def norm_layer(norm: Norm, channels: int, groups: int = 32) -> nn.Module:
    """Return a normalisation layer. GroupNorm has ``groups``, or fewer if they must divide."""
    if norm == "group":
        return GroupNorm(math.gcd(groups, channels), channels)
    if norm == "filter-response":
        return FilterResponseNorm(channels)
    if norm == "static-batch":
        return StaticBatchNorm(channels, momentum=None)  # the plain average over batches
    return nn.BatchNorm2d(channels)


def activation(norm: Norm) -> nn.Module:
    """Return the ReLU that follows a norm, unless the norm's threshold replaces it."""
    return nn.Identity() if norm == "filter-response" else nn.ReLU()


def uses_batch_statistics(model: nn.Module) -> bool:
    """Tell whether training normalises across the samples of a batch."""
    return any(
        isinstance(each, nn.modules.batchnorm._BatchNorm) and each.training
        for each in model.train().modules()
    )


def without_batch_norm(spec: str) -> str:
    """Return the advice that rids this model of a BatchNorm that trains."""
    freeze = "freeze those layers with trainable = 'head' or 'lora'"
    if is_plugin(spec):
        return f"build it with GroupNorm, or {freeze}"
    if name_of(spec) == "timm":
        return f"name a model without it, such as convnext_tiny, or {freeze}"
    return "give the model norm=group"


def static_layers(model: nn.Module) -> list[StaticBatchNorm]:
    """Return the layers that need ``calibrate``."""
    layers = (layer for layer in model.modules() if isinstance(layer, StaticBatchNorm))
    return [layer for layer in layers if layer.weight.requires_grad]


@torch.no_grad()
def calibrate(model: nn.Module, batches: Iterable[Tensor]) -> None:
    """Set each static layer's mean and variance to their average over these batches."""
    if not (layers := static_layers(model)):
        return
    model.eval()
    for layer in layers:
        layer.reset_running_stats()
        layer.training = layer.calibrating = True
    for batch in batches:
        model(batch)
    for layer in layers:
        layer.training = layer.calibrating = False


def layer_kinds(model: nn.Module) -> dict[str, str]:
    """Tell of each parameter whether it is in a norm, a linear layer or another: by type."""
    norms = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, FilterResponseNorm)
    kinds = {}
    for name, _ in model.named_parameters():
        layer = model.get_submodule(name.rpartition(".")[0])
        linear = "linear" if isinstance(layer, nn.Linear) else "other"
        kinds[name] = "norm" if isinstance(layer, norms) else linear
    return kinds


@functools.cache
def _group_norm_kernel() -> Callable[[Tensor, int, Tensor, Tensor, float], Tensor] | None:
    """Return the Triton kernel if it runs here: Triton may be missing, or lack a C compiler."""
    try:
        from fedflower.learning.models.group_norm import group_norm

        x, ones = torch.ones(1, 32, 4, 4, device="cuda").bfloat16(), torch.ones(32, device="cuda")
        group_norm(x, 2, ones, ones, 1e-5)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        warnings.warn(f"GroupNorm is slower, since Triton does not run: {error}", stacklevel=1)
        return None
    return group_norm

"""LoRA with a frozen, shared A (FFA-LoRA: Sun et al. 2024, arXiv 2403.12313).

A layer's output gains B(A x), and only B is trained, from zero. The mean of products is not the
product of means, so a trained A would give rules and compression something that is not linear.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedflower.core.seeds import stream


def can_adapt(layer: nn.Module) -> bool:
    """Tell whether a layer is linear, or a convolution over all its channels."""
    if isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return False  # it belongs to torch's attention, whose other weights are no layers
    return isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)


def adapt(layer: nn.Linear | nn.Conv2d, path: str, rank: int) -> None:
    """Give a layer ``lora_a`` and ``lora_b``, unless it has them. Its tensors keep their names."""
    if hasattr(layer, "lora_b"):
        return
    outputs, *inputs = layer.weight.shape
    limit = math.sqrt(3 / math.prod(inputs))  # so that A keeps its input's variance
    # NumPy draws the same bits on any processor, as the digest of the frozen part needs.
    a = stream(0, f"lora {path}").uniform(-limit, limit, (rank, *inputs)).astype(np.float32)
    layer.lora_a = nn.Parameter(torch.from_numpy(a).to(layer.weight), requires_grad=False)
    layer.lora_b = nn.Parameter(layer.weight.new_zeros(outputs, rank))
    if type(layer) in ADAPTED and "weight" in layer._parameters:
        layer.__class__ = ADAPTED[type(layer)]  # as torch's parametrizations do
    else:  # a subclass may do anything with its weight
        layer.register_forward_hook(_with_adapter)


def _adapted_weight(layer: Any) -> Tensor:
    """Return W + BA, for a model that reads a layer's weight and never calls the layer."""
    weight: Tensor = layer._parameters["weight"] + torch.tensordot(layer.lora_b, layer.lora_a, 1)
    return weight


class _AdaptedLinear(nn.Linear):
    weight = property(_adapted_weight)

    def forward(self, input: Tensor) -> Tensor:
        output = functional.linear(input, self._parameters["weight"], self.bias)  # type: ignore[arg-type]
        return _with_adapter(self, (input,), output)


class _AdaptedConv2d(nn.Conv2d):
    weight = property(_adapted_weight)

    def forward(self, input: Tensor) -> Tensor:
        output = self._conv_forward(input, self._parameters["weight"], self.bias)  # type: ignore[arg-type]
        return _with_adapter(self, (input,), output)


ADAPTED: dict[type, Any] = {nn.Linear: _AdaptedLinear, nn.Conv2d: _AdaptedConv2d}


def _with_adapter(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    a: Tensor = layer.lora_a
    b: Tensor = layer.lora_b  # no parameter while fl2 perturbs it
    if not isinstance(layer, nn.Conv2d):
        return output + functional.linear(functional.linear(inputs[0], a), b)
    # A layer that pads by itself, as for TensorFlow, gives more rows than its options say.
    x, padding = inputs[0], layer.padding
    if padding == (0, 0):
        sizes = zip(
            output.shape[2:], x.shape[2:], layer.stride, layer.dilation, a.shape[2:], strict=True
        )
        rows, columns = (max(0, (o - 1) * s + d * (k - 1) + 1 - i) for o, i, s, d, k in sizes)
        x = functional.pad(x, (columns // 2, (columns + 1) // 2, rows // 2, (rows + 1) // 2))
    low = functional.conv2d(x, a, None, layer.stride, padding, layer.dilation)
    return output + functional.conv2d(low, b[..., None, None])

"""Training linear layers and ReLUs by matrix products alone.

On a linear head or a small dense network, autograd's bookkeeping takes longer than the arithmetic.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedflower.learning.layers import layers_in_sequence
from fedflower.learning.optimizers import LocalOptimizer

_relu_backward = torch.ops.aten.threshold_backward.default


class _Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class DenseNetwork:
    """Linear layers with a ReLU between each two, whose loss is the mean cross-entropy."""

    def __init__(self, layers: list[_Layer]) -> None:
        self._layers = layers

    @classmethod
    def of(cls, model: nn.Module, input_dims: int) -> "DenseNetwork | None":
        """Return the model as such a network, if it is one and all of it is trained in float32."""
        modules = layers_in_sequence(model) or []
        first = modules[0] if modules else None
        if isinstance(first, nn.Flatten) and (first.start_dim, first.end_dim) == (1, -1):
            modules = modules[1:]
        elif input_dims != 2:
            return None
        layers = [_Layer(each.weight, each.bias) for each in modules if type(each) is nn.Linear]
        if not layers or list(map(type, modules)) != ([nn.ReLU, nn.Linear] * len(layers))[1:]:
            return None
        parameters = [p for layer in layers for p in layer if p is not None]
        is_tied = len(set(map(id, parameters))) < len(parameters)
        return cls(layers) if all(map(_is_ordinary, parameters)) and not is_tied else None

    @torch.no_grad()
    def step(self, optimizer: LocalOptimizer, batch: tuple[Tensor, ...], lr: float) -> Tensor:
        """Take a step of any optimiser, and return the loss."""
        loss, inputs, errors = self._backpropagate(*batch)
        for (weight, bias), layer_input, error in zip(self._layers, inputs, errors, strict=True):
            weight.grad = torch.mm(error.t(), layer_input)
            if bias is not None:
                bias.grad = error.sum(0)
        optimizer.descend(lr)
        return loss

    @torch.no_grad()
    def plain_step(self, weight_decay: float, batch: tuple[Tensor, ...], lr: float) -> Tensor:
        """Take a step of SGD without momentum or clipping, which needs no gradient in memory."""
        loss, inputs, errors = self._backpropagate(*batch)
        kept, ones = 1 - lr * weight_decay, loss.new_ones(len(batch[0]))
        for (weight, bias), layer_input, error in zip(self._layers, inputs, errors, strict=True):
            transposed = error.t()
            weight.addmm_(transposed, layer_input, beta=kept, alpha=-lr)
            if bias is not None:
                bias.addmv_(transposed, ones, beta=kept, alpha=-lr)
        return loss

    def _backpropagate(
        self, images: Tensor, labels: Tensor
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Return the loss, each layer's input, and the loss's gradient at each layer's output."""
        inputs = [images.flatten(1)]
        for layer in self._layers[:-1]:
            inputs.append(functional.linear(inputs[-1], *layer).relu_())
        log_probabilities = functional.linear(inputs[-1], *self._layers[-1]).log_softmax(1)
        loss = functional.nll_loss(log_probabilities, labels)
        error = log_probabilities.exp_().scatter_(1, labels.unsqueeze(1), -1.0, reduce="add")
        errors = [error.div_(len(labels))]
        for layer, layer_input in zip(self._layers[:0:-1], inputs[:0:-1], strict=True):
            errors.insert(0, _relu_backward(torch.mm(errors[0], layer.weight), layer_input, 0))
        return loss, inputs, errors


def _is_ordinary(parameter: Tensor) -> bool:
    has_hooks = parameter._backward_hooks or parameter._post_accumulate_grad_hooks
    is_plain = parameter.dtype is torch.float32 and parameter.is_contiguous()
    return parameter.requires_grad and is_plain and not has_hooks

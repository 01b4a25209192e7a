"""Training linear layers and ReLUs by batched matrix products, many networks in one step.

On a linear head or a small dense network, autograd and the calls into torch take longer than the
arithmetic. Every tensor here has a first dimension with one entry for each network.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedflower.learning.layers import layers_in_sequence
from fedflower.learning.optimizers import LocalSGD, StepOptions

_relu_backward = torch.ops.aten.threshold_backward.default
StackStep = Callable[[tuple[Tensor, ...], float], Tensor]  # a batch and a rate give the losses


class _Layer(NamedTuple):
    weight: Tensor  # networks, outputs, inputs
    bias: Tensor | None  # networks, 1, outputs


def dense_parameters(model: nn.Module, input_dims: int) -> dict[str, Tensor] | None:
    """Return the parameters in order, if the model is linear layers with a ReLU between each two.

    All of it must be trained, in float32.
    """
    modules = layers_in_sequence(model) or []
    first = modules[0] if modules else None
    if isinstance(first, nn.Flatten) and (first.start_dim, first.end_dim) == (1, -1):
        modules = modules[1:]
    elif input_dims != 2:
        return None
    linear = [each for each in modules if type(each) is nn.Linear]
    if not linear or list(map(type, modules)) != ([nn.ReLU, nn.Linear] * len(linear))[1:]:
        return None
    used = [p for layer in linear for p in (layer.weight, layer.bias) if p is not None]
    parameters: dict[str, Tensor] = dict(model.named_parameters())
    is_each_used_once = list(map(id, used)) == list(map(id, parameters.values()))
    return parameters if is_each_used_once and all(map(_is_ordinary, used)) else None


def _is_ordinary(parameter: Tensor) -> bool:
    has_hooks = parameter._backward_hooks or parameter._post_accumulate_grad_hooks
    is_plain = parameter.dtype is torch.float32 and parameter.is_contiguous()
    return parameter.requires_grad and is_plain and not has_hooks


class DenseStack:
    """Networks of one shape, each with its own weights and its own batch's mean cross-entropy.

    ``parameters`` are those of ``dense_parameters``, stacked. Steps change them in place.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = list(parameters)
        self._layers = self._next_to_read = _layers_of(parameters)

    @classmethod
    def of_copies(cls, parameters: Sequence[Tensor], networks: int) -> "DenseStack":
        """Return copies of one network. Their first step reads that one, which stays in cache."""
        shared = [each.expand(networks, *each.shape) for each in parameters]
        stack = cls([each.clone(memory_format=torch.contiguous_format) for each in shared])
        stack._next_to_read = _layers_of(shared)
        return stack

    def gradients(self, batch: tuple[Tensor, ...]) -> tuple[Tensor, list[Tensor]]:
        """Return the losses, and the gradient of each parameter."""
        losses, inputs, errors = self._backpropagate(*batch)
        gradients = []
        for layer, layer_input, error in zip(self._layers, inputs, errors, strict=True):
            gradients.append(torch.bmm(error.mT, layer_input))
            if layer.bias is not None:
                gradients.append(error.sum(1))
        return losses, gradients

    def sgd(self, options: StepOptions) -> StackStep:
        """Return the step of a fresh ``LocalSGD`` for each network."""
        if not (options.momentum or options.clip_norm):
            return functools.partial(self._plain_step, options.weight_decay)
        # But for clipping, SGD treats each number alone, so one optimiser serves the whole stack.
        stack = nn.ParameterList(nn.Parameter(each, False) for each in self.parameters)
        optimizer = LocalSGD(stack, options._replace(clip_norm=0))

        def step(batch: tuple[Tensor, ...], lr: float) -> Tensor:
            losses, gradients = self.gradients(batch)
            if options.clip_norm:
                _clip_each([each.flatten(1) for each in gradients], options.clip_norm)
            optimizer.move(list(stack), gradients, lr)
            return losses

        return step

    def _plain_step(self, weight_decay: float, batch: tuple[Tensor, ...], lr: float) -> Tensor:
        """Take a step without momentum or clipping, which needs no gradient in memory."""
        losses, inputs, errors = self._backpropagate(*batch)
        kept, ones = 1 - lr * weight_decay, losses.new_ones(len(losses), 1, batch[1].shape[1])
        for (weight, bias), layer_input, error in zip(self._layers, inputs, errors, strict=True):
            # The rate is not ``alpha``, by whose value the library would choose a kernel.
            weight.baddbmm_(error.mul_(-lr).mT, layer_input, beta=kept)
            if bias is not None:
                bias.baddbmm_(ones, error, beta=kept)
        return losses

    def _backpropagate(
        self, images: Tensor, labels: Tensor
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Return the losses, each layer's input, and the loss's gradient at each layer's output."""
        layers, self._next_to_read = self._next_to_read, self._layers
        inputs, labels = [images.flatten(2)], labels.unsqueeze(2)
        for layer in layers[:-1]:
            inputs.append(_linear(inputs[-1], layer).relu_())
        log_probabilities = _linear(inputs[-1], layers[-1]).log_softmax(2)
        losses = -log_probabilities.gather(2, labels).mean((1, 2))
        error = log_probabilities.exp_().scatter_(2, labels, -1.0, reduce="add")
        errors = [error.div_(labels.shape[1])]
        for layer, layer_input in zip(layers[:0:-1], inputs[:0:-1], strict=True):
            errors.insert(0, _relu_backward(torch.bmm(errors[0], layer.weight), layer_input, 0))
        return losses, inputs, errors


def _layers_of(parameters: Sequence[Tensor]) -> list[_Layer]:
    layers: list[_Layer] = []
    for tensor in parameters:
        if tensor.dim() == 3:
            layers.append(_Layer(tensor, None))
        else:
            layers[-1] = _Layer(layers[-1].weight, tensor.unsqueeze(1))
    return layers


def _linear(inputs: Tensor, layer: _Layer) -> Tensor:
    outputs = torch.bmm(inputs, layer.weight.mT)
    return outputs if layer.bias is None else outputs.add_(layer.bias)


def _clip_each(gradients: list[Tensor], most: float) -> None:
    """Do as ``clip_grad_norm_`` does, for each row."""
    parts = [torch.linalg.vector_norm(each, dim=1) for each in gradients]
    norms = torch.linalg.vector_norm(torch.stack(parts, 1), dim=1, keepdim=True)
    torch._foreach_mul_(gradients, [(most / (norms + 1e-6)).clamp_(max=1.0)] * len(gradients))


@functools.cache
def stacks_exactly(
    shapes: tuple[torch.Size, ...], networks: int, batch_size: int, options: StepOptions
) -> bool:
    """Tell whether each of so many stacked networks gets the bits that it would get alone.

    A library may choose its kernel, and so its order of additions, by the stack's size. It does
    not look at the values, so a few steps on random ones show what it does on this machine.
    """
    generator, steps = torch.Generator().manual_seed(0), 3
    start = [torch.randn(shape, generator=generator) / (9 * shape[-1]) ** 0.5 for shape in shapes]
    for bias in (each for each in start if each.dim() == 1):
        bias += 2 / len(bias)  # or a narrow layer's ReLUs may all be off, and hide the kernels
    inputs = torch.randn(steps, networks, batch_size, shapes[0][1], generator=generator)
    labels = torch.randint(shapes[-1][0], inputs.shape[:3], generator=generator)
    # Clipping must act, and a step must be large enough to show the last bit of its gradient.
    # At the last rate, weight decay rounds to none, for which there is another kernel.
    clip_norm, lr = (0.05, 17.0) if options.clip_norm else (0.0, 0.7)
    options = options._replace(clip_norm=clip_norm, weight_decay=1e-7 * bool(options.weight_decay))

    def trained(part: slice) -> Tensor:
        stack = DenseStack.of_copies(start, len(range(networks)[part]))
        step = stack.sgd(options)
        batches = zip(inputs[:, part], labels[:, part], (lr, lr, lr / 7), strict=True)
        losses = [step((x.clone(), y.clone()), rate) for x, y, rate in batches]
        return torch.cat([each.view(len(each), -1) for each in (*stack.parameters, *losses)], 1)

    alone = [trained(slice(k, k + 1)) for k in range(networks)]
    return torch.equal(trained(slice(None)), torch.cat(alone))

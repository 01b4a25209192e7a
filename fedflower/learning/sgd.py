"""One step of SGD with Nesterov momentum, from a loss to new weights."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

# The class torch.optim.SGD calls this function, but first imports torch's compiler: seconds
# in every worker.
from torch.optim.sgd import sgd


class SGDOptions(NamedTuple):
    """What stays the same from step to step. See ``Recipe``."""

    momentum: float
    weight_decay: float
    clip_norm: float
    proximal_mu: float


class LocalSGD:
    """An optimiser's state for one model."""

    def __init__(self, model: nn.Module, options: SGDOptions) -> None:
        self._parameters, self._options = list(model.parameters()), options
        self._velocities: dict[Tensor, Tensor | None] = {}
        self._anchors = [p.detach().clone() for p in self._parameters if options.proximal_mu]

    @torch.no_grad()
    def restart(self) -> None:
        """Begin afresh from the model's present weights, with every tensor where it was."""
        if velocities := [each for each in self._velocities.values() if each is not None]:
            torch._foreach_zero_(velocities)
        if self._anchors:
            torch._foreach_copy_(self._anchors, list(self._parameters))

    def step(self, loss: Tensor, lr: float | Tensor) -> Tensor:
        """Take a step, and return the loss with any proximal term.

        With ``lr`` on the device, one fused kernel reads it there, as a CUDA graph needs.
        """
        options = self._options
        if self._anchors:
            pairs = zip(self._parameters, self._anchors, strict=True)
            squares = [(p - w0).square().sum() for p, w0 in pairs]
            loss = loss + options.proximal_mu / 2 * torch.stack(squares).sum()
        for parameter in self._parameters:
            parameter.grad = None
        torch.autograd.backward(loss)
        if gradients := {p: p.grad for p in self._parameters if p.grad is not None}:
            self._move(list(gradients), list(gradients.values()), lr)
        return loss.detach()

    @torch.no_grad()
    def _move(self, parameters: list[Tensor], gradients: list[Tensor], lr: float | Tensor) -> None:
        options, fused = self._options, isinstance(lr, Tensor)
        if options.clip_norm:
            nn.utils.clip_grad_norm_(parameters, options.clip_norm)
        if fused and options.momentum:  # the fused kernel starts all velocities or none
            self._velocities |= {
                p: torch.zeros_like(p) for p in parameters if p not in self._velocities
            }
        velocities = [self._velocities.get(p) for p in parameters]
        sgd(
            parameters,
            gradients,
            velocities,
            has_sparse_grad=any(gradient.is_sparse for gradient in gradients),
            foreach=not fused,
            fused=fused,
            lr=lr,  # type: ignore[arg-type, unused-ignore]
            momentum=options.momentum,
            nesterov=options.momentum > 0,
            weight_decay=options.weight_decay,
            dampening=0.0,
            maximize=False,
        )
        self._velocities.update(zip(parameters, velocities, strict=True))

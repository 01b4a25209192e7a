"""Local optimisers: one step from a loss to new weights. Each message starts a fresh one."""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

# The classes in torch.optim call these functions, but first import torch's compiler: seconds
# in every worker.
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from fedflower.core import registry
from fedflower.core.import_paths import is_plugin
from fedflower.core.plugins import Plugin, described, load
from fedflower.errors import RunError
from fedflower.learning.heads import new_parameters


class StepOptions(NamedTuple):
    """What stays the same from step to step. See ``Recipe``."""

    momentum: float
    weight_decay: float
    clip_norm: float
    proximal_mu: float
    classes: int = 0  # by which the head is found


class LocalOptimizer(ABC):
    """An optimiser's state for one model. It adds any proximal term, and clips the gradient."""

    def __init__(self, model: nn.Module, options: StepOptions) -> None:
        self._parameters, self._options = list(model.parameters()), options
        self._anchors = [p.detach().clone() for p in self._parameters if options.proximal_mu]

    @property
    def optimized(self) -> set[Tensor]:
        """The parameters that a step moves, if they have a gradient."""
        return set(self._parameters)

    def step(self, loss: Tensor, lr: float | Tensor) -> Tensor:
        """Take a step, and return the loss with any proximal term."""
        options = self._options
        if self._anchors:
            pairs = zip(self._parameters, self._anchors, strict=True)
            squares = [(p - w0).square().sum() for p, w0 in pairs]
            loss = loss + options.proximal_mu / 2 * torch.stack(squares).sum()
        for parameter in self._parameters:
            parameter.grad = None
        torch.autograd.backward(loss)
        self.descend(lr)
        return loss.detach()

    @torch.no_grad()
    def descend(self, lr: float | Tensor) -> None:
        """Take a step along the gradients that the parameters have."""
        if gradients := {p: p.grad for p in self._parameters if p.grad is not None}:
            if self._options.clip_norm:
                nn.utils.clip_grad_norm_(list(gradients), self._options.clip_norm)
            self.move(list(gradients), list(gradients.values()), lr)

    @abstractmethod
    def move(self, parameters: list[Tensor], gradients: list[Tensor], lr: float | Tensor) -> None:
        """Change these parameters by their gradients, which are not clipped here."""


class LocalSGD(LocalOptimizer):
    """SGD with Nesterov momentum. With ``lr`` on the device, a CUDA graph can replay its step."""

    def __init__(self, model: nn.Module, options: StepOptions) -> None:
        super().__init__(model, options)
        self._velocities: dict[Tensor, Tensor | None] = {}

    @torch.no_grad()
    def restart(self) -> None:
        """Begin afresh from the model's present weights, with every tensor where it was."""
        if velocities := [each for each in self._velocities.values() if each is not None]:
            torch._foreach_zero_(velocities)
        if self._anchors:
            torch._foreach_copy_(self._anchors, list(self._parameters))

    def move(self, parameters: list[Tensor], gradients: list[Tensor], lr: float | Tensor) -> None:
        """Take SGD's step on these gradients."""
        options, fused = self._options, isinstance(lr, Tensor)
        if fused and options.momentum:  # the fused kernel starts all velocities or none
            self._velocities |= {
                p: torch.zeros_like(p) for p in parameters if p not in self._velocities
            }
        velocities = [self._velocities.get(p) for p in parameters]
        sgd(
            parameters,
            [gradient.to_dense() for gradient in gradients],  # an embedding's may be sparse
            velocities,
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


class _AdamW(LocalOptimizer):
    def __init__(self, adam: "AdamW", model: nn.Module, options: StepOptions) -> None:
        super().__init__(model, options)
        self._adam = adam
        self._state: dict[Tensor, tuple[Tensor, Tensor, Tensor]] = {}
        self._new = set(new_parameters(model, options.classes))

    def move(self, parameters: list[Tensor], gradients: list[Tensor], lr: float | Tensor) -> None:
        self._move_group([p for p in parameters if p in self._new], lr)
        self._move_group([p for p in parameters if p not in self._new], lr * self._adam.backbone)

    def _move_group(self, parameters: list[Tensor], lr: float | Tensor) -> None:
        if not parameters:
            return
        for p in (p for p in parameters if p not in self._state):
            self._state[p] = torch.zeros_like(p), torch.zeros_like(p), torch.tensor(0.0)
        means, squares, steps = map(list, zip(*(self._state[p] for p in parameters), strict=True))
        gradients = [p.grad.to_dense() for p in parameters if p.grad is not None]
        adamw(
            *(parameters, gradients, means, squares, [], steps),
            foreach=True,
            amsgrad=False,
            beta1=self._adam.beta1,
            beta2=self._adam.beta2,
            lr=lr,
            weight_decay=self._options.weight_decay,
            eps=self._adam.eps,
            maximize=False,
        )


@dataclass(frozen=True, kw_only=True)
class AdamW:
    """Adam with decoupled weight decay (Loshchilov and Hutter 2019, arXiv 1711.05101).

    ``backbone`` is a factor on the learning rate of all but the head and LoRA's adapters.
    """

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    backbone: float = 1.0

    def __post_init__(self) -> None:
        if not (0 <= self.beta1 < 1 and 0 <= self.beta2 < 1):
            raise ValueError("beta1 and beta2 must be at least 0 and below 1.")
        if not (1e-30 <= self.eps <= 1e6 and 0 < self.backbone <= 1):
            raise ValueError("eps must be from 1e-30 to 1e6, and backbone above 0 and at most 1.")

    def __call__(self, model: nn.Module, options: StepOptions) -> LocalOptimizer:
        """Return a fresh optimiser for the model."""
        return _AdamW(self, model, options)


class _PluginOptimizer(LocalOptimizer):
    """The user's ``torch.optim.Optimizer``. It is built with lr = 1, which each step scales."""

    def __init__(self, plugin: Plugin, model: nn.Module, options: StepOptions) -> None:
        super().__init__(model, options)
        given = {
            name: getattr(options, name)
            for name in ("momentum", "weight_decay")
            if plugin.takes(name)
        }
        trainable = [p for p in self._parameters if p.requires_grad]
        self._name, self._optimizer = plugin.name, plugin.call(trainable, lr=1.0, **given)
        if not isinstance(self._optimizer, torch.optim.Optimizer):
            raise plugin.refusal(
                f"it gave a {type(self._optimizer).__name__}, not a torch.optim.Optimizer."
            )
        closure = inspect.signature(self._optimizer.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise plugin.refusal("its step() needs a closure; choose one that works on a gradient.")
        self._factors = [group["lr"] for group in self._optimizer.param_groups]

    @property
    def optimized(self) -> set[Tensor]:
        return {p for group in self._optimizer.param_groups for p in group["params"]}

    def move(self, parameters: list[Tensor], gradients: list[Tensor], lr: float | Tensor) -> None:
        for group, factor in zip(self._optimizer.param_groups, self._factors, strict=True):
            group["lr"] = lr * factor
        try:
            self._optimizer.step()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise RunError(f"the optimizer {self._name} raised {described(error)}") from error


MakeOptimizer = Callable[[nn.Module, StepOptions], LocalOptimizer]


OPTIMIZERS: registry.Registry[MakeOptimizer] = {"sgd": lambda: LocalSGD, "adamw": AdamW}


def build_optimizer(spec: str) -> MakeOptimizer:
    """Return what makes the optimiser that the setting names, for a model."""
    if not is_plugin(spec):
        return registry.build("optimizer", spec, OPTIMIZERS)
    plugin = load("optimizer", spec)
    if "lr" in plugin.options:
        raise plugin.refusal(
            "give the learning rate by the setting lr, so that its schedule applies."
        )
    return functools.partial(_PluginOptimizer, plugin)

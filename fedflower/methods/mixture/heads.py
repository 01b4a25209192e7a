"""A linear head that is fitted from sums, where other methods train one."""

import torch
from numpy.random import Generator
from torch import Tensor, nn

from fedflower.learning.objectives import Batch, Objective, PseudoLabels
from fedflower.methods.base import EarlierModel, LocalData, MethodContext
from fedflower.methods.mixture.model import Head


def head_in(model: nn.Module) -> nn.Linear:
    """Return the head of a model that works on features."""
    return next(layer for layer in model.modules() if isinstance(layer, nn.Linear))


def features_of(data: LocalData) -> Tensor:
    """Return a client's features, with the unlabelled images first."""
    return torch.cat([data.unlabelled[:], data.labelled[:]]).cpu().double()


@torch.no_grad()
def write_head(context: MethodContext, fitted: Head, is_known: Tensor) -> None:
    """Put a head into the server's model."""
    weight, bias = fitted
    if context.earlier:
        _carry_over(context.earlier, is_known, weight, bias)
    head = head_in(context.model)
    head.weight.copy_(weight)
    head.bias.copy_(bias)


def _carry_over(earlier: EarlierModel, is_known: Tensor, weight: Tensor, bias: Tensor) -> None:
    """Give a class without images the margins that it had over the classes of both models."""
    anchors = [k for k in earlier.shared if is_known[k]]
    lacking = [*earlier.kept, *(k for k in earlier.shared if not is_known[k])]
    if anchors and earlier.head:
        for new, old in zip((weight, bias), earlier.head, strict=True):
            new[lacking] = old[lacking] + (new[anchors] - old[anchors]).mean(dim=0)


class NoSteps(Objective):
    """The objective of a client that takes no step, and reports ``size`` as its weight."""

    def __init__(
        self,
        size: int,
        guesses: PseudoLabels | None = None,
        metrics: dict[str, float] | None = None,
    ) -> None:
        self.images, self._size = torch.empty(0), size
        self._guesses, self._metrics = guesses, metrics or {}

    @property
    def size(self) -> int:
        """The number of samples to report."""
        return self._size

    def inputs(self, index: Tensor, rng: Generator) -> Batch:
        """Return no samples."""
        return (self.images[index],)

    def pseudo_labels(self) -> PseudoLabels | None:
        """Return the images that have entered the sums by a guess, and their likeliest classes."""
        return self._guesses

    def metrics(self) -> dict[str, float]:
        """Return what the client reports."""
        return self._metrics

"""Losses as pure functions.

A formula holds no data, draws nothing and reads nothing back from the device. Equal formulas
therefore launch the same kernels, and a CUDA graph captured for one client serves the next.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

Batch = tuple[Tensor, ...]
Draws = Sequence[float | Tensor]
# The loss, and for a formula that makes pseudo-labels, a mask of those that it accepted.
Outcome = tuple[Tensor, Tensor | None]
Formula = Callable[[nn.Module, Batch, Draws], Outcome]


def cross_entropy(model: nn.Module, batch: Batch, _draws: Draws) -> Outcome:
    """Return the mean cross-entropy of views with their labels."""
    return functional.cross_entropy(model(batch[0]).float(), batch[1]), None


def with_blends(model: nn.Module, batch: Batch, draws: Draws) -> Outcome:
    """Return the loss on strong views, plus that on blends from a separate forward pass."""
    loss, _ = cross_entropy(model, batch, draws)
    (_, labels, weak, partners, partner_labels), (share,) = batch, draws
    logits = model(share * weak + (1 - share) * partners).float()
    own, other = (functional.cross_entropy(logits, each) for each in (labels, partner_labels))
    return loss + share * own + (1 - share) * other, None


@dataclass(frozen=True)
class Consistency:
    """Confident guesses on weak views teach strong ones."""

    threshold: float

    def __call__(self, model: nn.Module, batch: Batch, _draws: Draws) -> Outcome:
        """Return the loss, from one forward pass over both views."""
        guessing, learning = model(torch.cat(batch[:2])).chunk(2)
        return _against_guesses(guessing, learning, self.threshold, *batch[2:])


@dataclass(frozen=True)
class SelfTraining:
    """Confident guesses teach the views that they were made on."""

    threshold: float

    def __call__(self, model: nn.Module, batch: Batch, _draws: Draws) -> Outcome:
        """Return the loss of the model in training mode against its guesses in evaluation mode."""
        with torch.no_grad():
            guessing = model.eval()(batch[0])
        return _against_guesses(guessing, model.train()(batch[0]), self.threshold, *batch[1:])


@dataclass(frozen=True)
class Sum:
    """A loss on the first two tensors, views and labels, plus another on the rest."""

    labelled: Formula
    unlabelled: Formula

    def __call__(self, model: nn.Module, batch: Batch, draws: Draws) -> Outcome:
        """Return the sum, and what the second loss accepted."""
        first, _ = self.labelled(model, batch[:2], ())
        second, accepted = self.unlabelled(model, batch[2:], draws)
        return first + second, accepted


def _against_guesses(
    guessing: Tensor, learning: Tensor, threshold: float, relabel: Tensor | None = None
) -> Outcome:
    confidence, guesses = guessing.detach().float().softmax(dim=1).max(dim=1)
    if relabel is not None:  # for each sample, the target that each guess stands for
        guesses = relabel.gather(1, guesses[:, None]).flatten()
    accepted = confidence >= threshold
    losses = functional.cross_entropy(learning.float(), guesses, reduction="none")
    return (losses * accepted).mean(), accepted

"""Pseudo-labels for clients that each hold a few of the classes: the method ``label-shift``.

It joins three known parts. A client estimates its own class shares by EM (Saerens et al. 2002),
which sharpens its pseudo-labels y = argmax(q):

    q = softmax(model(weak(x)) + offsets + log(shares)),    shares = mean(q)

Its loss is logit-adjusted (Menon et al. 2021, arXiv 2007.07314), so that the model does not
learn those shares. With n the counts of the client's pseudo-classes,

    loss = cross_entropy(model(strong(x)) + log(n + 1), y)

The server aligns the distribution of all clients' pseudo-labels (Berthelot et al. 2020, arXiv
1911.09785), so that no class swallows another. With C classes, after each cloud round

    offsets -= align * log(C * the clients' mean shares)

Privacy needs ``align=0``: with noise on the shares, aligning did worse than not aligning.
"""

from dataclasses import dataclass

import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from fedflower.learning.augment.views import Views
from fedflower.learning.heads import as_logits
from fedflower.learning.objectives import Batch, LossFunction, Objective, Outcome, class_loss
from fedflower.methods.base import LocalData, Method, Ranges, Tensors, Values
from fedflower.methods.pseudo_labels import FixedPseudoLabels, responsibilities, weak_logits

MAX_RATIO = 3.0  # of a share to an even one, which bounds an offset's move in a round


@dataclass(kw_only=True)
class LabelShift(Method):
    """The method. ``align`` takes the classes to be about equally common over all clients."""

    uses_unlabelled = True
    statistics_reducer = "shares"
    # No statistics_norm, so privacy needs align=0: aligning by noisy shares cost accuracy.

    align: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.align <= 1:
            raise ValueError("align must be from 0 (off) to 1.")

    def on_train_start(self, model: nn.Module, broadcast: Tensors) -> None:
        """Take the server's offsets."""
        self._offsets = broadcast.get("offsets", 0.0)
        self._statistics: Tensors = {}

    def unlabelled_objective(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        """Return the logit-adjusted loss on a pseudo-label for every image."""
        q = responsibilities(weak_logits(model, data, views, rng) + self._offsets)
        shares = q.float().mean(dim=0)
        if data.relabel is not None:
            shares = torch.zeros_like(shares).index_add(0, data.relabel, shares)
        if self.align:
            self._statistics = {"shares": shares}
        return _LogitAdjusted(q, data, views)

    def on_train_end(self, model: nn.Module) -> Values:
        """Return the client's class shares, if it has unlabelled images."""
        return self._statistics

    def statistic_ranges(self, model: nn.Module) -> Ranges:
        """Declare the class shares, whose range bounds what one client can do."""
        return {"shares": ((self.context.classes,), 0, 1)} if self.align else {}

    def update_server_state(self, state: Tensors, sums: Tensors, clients: int) -> Values:
        """Lower the offsets of the classes that got more than an even share."""
        shares = sums["shares"]
        expected = torch.ones_like(shares, dtype=torch.bool)
        if self.context.earlier:  # a class that the data lacks is owed no share
            expected[self.context.earlier.kept] = False
        if not shares[expected].any():
            return state
        ratios = (shares / shares[expected].mean()).clamp(1 / MAX_RATIO, MAX_RATIO)
        ratios[~expected] = 1
        offsets = state.get("offsets", 0) - self.align * ratios.log()
        return {"offsets": offsets - offsets.mean()}


def _adjusted_loss(model: nn.Module, batch: Batch) -> Outcome:
    images, labels, adjustment = batch
    return class_loss(model, as_logits(model(images)).float() + adjustment, labels), None


class _LogitAdjusted(FixedPseudoLabels):
    def __init__(self, q: Tensor, data: LocalData, views: Views) -> None:
        super().__init__(q, torch.ones_like(q[:, 0], dtype=torch.bool), data, views, balance=0)
        self._adjustment = functional.one_hot(self.labels, q.shape[1]).sum(dim=0).float().log1p()

    def inputs(self, index: Tensor, rng: Generator) -> Batch:
        return *super().inputs(index, rng), self._adjustment.repeat(len(index), 1)

    def loss_function(self) -> LossFunction:
        return _adjusted_loss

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
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from fedflower.learning.augment.views import Views
from fedflower.learning.devices import Weights, to_device
from fedflower.learning.logits import as_logits
from fedflower.learning.objectives import Batch, Draws, LossFunction, Objective, Outcome
from fedflower.methods.base import LocalData, Method, Ranges, ServerSide
from fedflower.methods.pseudo_labels import FixedPseudoLabels, responsibilities, weak_logits

LARGEST_RATIO = 3.0  # to an even share: no round, whoever it sampled, moves an offset further


@dataclass(frozen=True, kw_only=True)
class LabelShift(Method):
    """The method. ``align`` takes the classes to be about equally common over all clients."""

    uses_unlabelled = True

    align: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.align <= 1:
            raise ValueError("align must be from 0 (off) to 1.")

    def statistic_ranges(self, model: nn.Module, classes: int) -> Ranges:
        """Return the class shares, whose range bounds what one client can do."""
        return {"shares": ((classes,), 0, 1)} if self.align else {}

    def update_server(self, server: ServerSide, state: Weights, sums: Weights) -> Weights:
        """Lower the offsets of the classes that got more than an even share."""
        if not (shares := sums["shares"]).any():
            return state
        ratios = (shares / shares.mean()).clip(1 / LARGEST_RATIO, LARGEST_RATIO)
        offsets = state.get("offsets", 0) - self.align * np.log(ratios)
        return {"offsets": offsets - offsets.mean()}

    def _unlabelled(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        logits = weak_logits(model, data, views, rng)
        if "offsets" in data.broadcast:
            logits = logits + to_device(data.broadcast["offsets"], logits.device)
        return _Adjusted(responsibilities(logits), data, views, sends_shares=self.align > 0)


def _adjusted_loss(model: nn.Module, batch: Batch, _draws: Draws) -> Outcome:
    images, labels, adjustment = batch
    return functional.cross_entropy(as_logits(model(images)).float() + adjustment, labels), None


class _Adjusted(FixedPseudoLabels):
    def __init__(self, q: Tensor, data: LocalData, views: Views, *, sends_shares: bool) -> None:
        super().__init__(q, torch.ones_like(q[:, 0], dtype=torch.bool), data, views, balance=0)
        self._adjustment = functional.one_hot(self.labels, q.shape[1]).sum(dim=0).float().log1p()
        self._shares = q.float().mean(dim=0) if sends_shares else None
        if self._shares is not None and data.relabel is not None:
            self._shares = torch.zeros_like(self._shares).index_add(0, data.relabel, self._shares)

    def inputs(self, index: Tensor, rng: Generator) -> Batch:
        return *super().inputs(index, rng), self._adjustment.repeat(len(index), 1)

    def loss_function(self) -> LossFunction:
        return _adjusted_loss

    def statistics(self, model: nn.Module) -> Weights:
        return {} if self._shares is None else {"shares": self._shares.cpu().numpy()}

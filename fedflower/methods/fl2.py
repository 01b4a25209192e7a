"""(FL)² (Lee et al. 2024, arXiv 2410.23227): the method ``fl2``.

It adds two things to ``adaptive``. The first is sharpness-aware consistency. Let g be the
gradient of that loss on the batch's images with max(q) >= threshold, and M be |w| + 0.01 for
weights and 1 for biases. With p(w) the probabilities for the same strong view,

    e = rho * M² g / |M g|

    loss += mean((max(q) >= threshold) * KL(p(w) || p(w + e)))    with p(w) held constant

The second is status-aware aggregation: a client counts in proportion to 1 - tau.

A batch without an image at the threshold takes the plain loss, where the paper's is undefined.
"""

from dataclasses import dataclass

import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from fedflower.learning.augment.views import Views
from fedflower.learning.heads import as_logits
from fedflower.learning.objectives import Batch, LossFunction, Objective, Outcome, class_loss
from fedflower.methods.adaptive import Adaptive, AdaptivePseudoLabels
from fedflower.methods.base import LocalData
from fedflower.methods.pseudo_labels import weak_probabilities

MIN_WEIGHT = 1e-6  # a client that is sure of every image does not abstain


@dataclass(kw_only=True)
class FL2(Adaptive):
    """The method. ``rho`` is the perturbation's size, and ``threshold`` picks the images for it."""

    rho: float = 0.1
    threshold: float = 0.95

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0 <= self.rho <= 1000 and 0 <= self.threshold <= 1):
            raise ValueError("rho must be from 0 to 1000, and threshold from 0 to 1.")

    def aggregation_weight(self, objective: Objective) -> float:
        """Return 1 - tau. A client with only labelled images has no tau, and counts 1."""
        tau = objective.metrics().get("threshold", 0.0)
        return max(1 - tau, MIN_WEIGHT) if objective.size else 0

    def unlabelled_objective(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        """Return the loss of ``adaptive`` with the sharpness-aware term."""
        return _SharpnessAware(self, weak_probabilities(model, data, views, rng), data, views)


def perturbed(model: nn.Module, loss: Tensor, rho: float) -> dict[str, Tensor]:
    """Return w + e for each trained parameter that the loss depends on."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    found = torch.autograd.grad(loss, list(trained.values()), retain_graph=True, allow_unused=True)
    gradients = {name: g for name, g in zip(trained, found, strict=True) if g is not None}
    scales = {
        name: 1.0 if name.endswith("bias") else trained[name].detach().abs() + 0.01
        for name in gradients
    }
    norm = torch.stack([(scales[name] * g).norm() for name, g in gradients.items()]).norm()
    size = rho / norm.clamp(min=1e-12)
    return {name: trained[name] + size * scales[name] ** 2 * g for name, g in gradients.items()}


class _SharpnessAware(AdaptivePseudoLabels):
    is_replayable = False  # the loss reads a value back from the device

    def __init__(self, method: FL2, probabilities: Tensor, data: LocalData, views: Views) -> None:
        super().__init__(probabilities, data, views, method.balance)
        self._rho, self._sure = method.rho, self._confidence[self._accepted] >= method.threshold

    def inputs(self, index: Tensor, rng: Generator) -> Batch:
        return *super().inputs(index, rng), self._sure[index]

    def loss_function(self) -> LossFunction:
        return self._loss

    def _loss(self, model: nn.Module, batch: Batch) -> Outcome:
        strong, labels, sure = batch
        logits = as_logits(model(strong)).float()
        losses = class_loss(model, logits, labels, reduction="none")
        if not (self._rho and sure.any()):
            return losses.mean(), None
        # The second pass gets copies of the buffers, so that it moves no BatchNorm statistics.
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        moved = perturbed(model, losses[sure].mean(), self._rho) | buffers
        nearby = as_logits(torch.func.functional_call(model, moved, (strong,))).float()
        divergence = functional.kl_div(
            nearby.log_softmax(1), logits.detach().log_softmax(1), reduction="none", log_target=True
        )
        return losses.mean() + (divergence.sum(dim=1) * sure).mean(), None

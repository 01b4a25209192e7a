"""Temperature scaling (Guo et al. 2017, arXiv 1706.04599), by leave-one-out on the labels."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from fedflower.methods.mixture.model import Mixture

TEMPERATURES = 2 ** torch.linspace(-1, 5, 25, dtype=torch.float64)
# A few labels say little, so the temperature has a log-normal prior. It is high, since a label has
# also drawn unlabelled images to its class, which leaving it out does not undo.
USUAL_TEMPERATURE, PRIOR_DEVIATION = 12.0, 0.5
MAX_LOSS = 8.0  # of one label, which may be wrong


def losses(mixture: Mixture, points: Tensor, labels: Tensor) -> Tensor:
    """Return the labels' total loss at each temperature, each left out of its class's mean."""
    others = mixture.counts[labels] - mixture.label_weight
    points, labels, others = (each[others >= 1] for each in (points, labels, others))
    residuals = (points - mixture.means[labels]) * (1 + mixture.label_weight / others[:, None])
    logits = mixture.logits(points)
    logits[range(len(labels)), labels] = (points.square() - residuals.square()).sum(dim=1) / 2
    each = [functional.cross_entropy(logits / t, labels, reduction="none") for t in TEMPERATURES]
    return torch.stack(each).clamp(max=MAX_LOSS).sum(dim=1)


def temperature(total_losses: Tensor) -> Tensor:
    """Return the temperature whose logarithm is the posterior's mean."""
    prior = ((TEMPERATURES.log() - math.log(USUAL_TEMPERATURE)) / PRIOR_DEVIATION).square() / 2
    return ((-total_losses - prior).softmax(dim=0) @ TEMPERATURES.log()).exp()

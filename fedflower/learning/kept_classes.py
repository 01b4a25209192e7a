"""Keeping the classes of an earlier model that the data lacks.

Training distils the earlier model's outputs, as in Learning without Forgetting (Li and Hoiem).
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedflower.learning.heads import as_logits

KEPT_CLASSES = "fedflower_kept_classes"  # on a model: how many of its last classes the data lacks
TEACHER = "fedflower_teacher"  # on such a model, a ``Teacher``
WEIGHT, TEMPERATURE = 1.0, 2.0


@dataclass(frozen=True)
class Teacher:
    """The model that the run started from, and which of the classes it had not learnt."""

    model: nn.Module
    is_new: Tensor

    def loss(self, student: nn.Module, images: Tensor) -> Tensor:
        """Return the divergence of the student from the teacher, over the earlier classes."""

        def log_probabilities(model: nn.Module) -> Tensor:
            logits = as_logits(model(images)).float()[:, ~self.is_new]
            return (logits / TEMPERATURE).log_softmax(dim=1)

        with torch.no_grad():
            wanted = log_probabilities(self.model)
        divergence = functional.kl_div(
            log_probabilities(student), wanted, reduction="batchmean", log_target=True
        )
        return WEIGHT * TEMPERATURE**2 * divergence


def sparing_kept_classes(model: nn.Module, logits: Tensor, labels: Tensor) -> Tensor:
    """Return logits whose cross-entropy does not train a kept class away.

    Unless the batch has a label of such a class, it is left out of the softmax. Only a sample of a
    new class must still outdo it, or the earlier model's answer for that sample would stand.
    """
    if not (kept := getattr(model, KEPT_CLASSES, 0)):
        return logits
    classes = torch.arange(logits.shape[1], device=logits.device)
    is_absent = (classes >= len(classes) - kept) & (labels[:, None] != classes).all(dim=0)
    spared = logits.masked_fill(is_absent, -torch.inf)
    if teacher := getattr(model, TEACHER, None):
        return torch.where(is_absent & teacher.is_new[labels, None], logits.detach(), spared)
    return spared

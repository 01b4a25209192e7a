"""Evaluating a model."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedflower.data.dataset import Indices
from fedflower.learning.logits import as_logits

BATCH = 256
NEARLY_ALL = 0.98


@dataclass(frozen=True)
class Evaluation:
    """The mean cross-entropy, and counts by true class (row) and predicted class (column)."""

    loss: float
    confusion: Indices

    @property
    def accuracy(self) -> float:
        """The share of samples that were classified correctly."""
        return float(self.confusion.trace() / self.confusion.sum())

    @property
    def per_class(self) -> list[float | None]:
        """The accuracy within each class, or ``None`` for one without samples."""
        pairs = zip(self.confusion.diagonal(), self.confusion.sum(axis=1), strict=True)
        return [float(right / size) if size else None for right, size in pairs]

    @property
    def only_prediction(self) -> int | None:
        """The class that the model gives to nearly every sample, if it has collapsed."""
        predicted = self.confusion.sum(axis=0) / self.confusion.sum()
        true = self.confusion.sum(axis=1) / self.confusion.sum()
        favourite = int(predicted.argmax())
        return favourite if predicted[favourite] >= NEARLY_ALL > true[favourite] else None


@torch.no_grad()
def logits_of(model: nn.Module, images: Tensor, view: Callable[[Tensor], Tensor]) -> Tensor:
    """Run the model in evaluation mode over a view of any number of images."""
    model.eval()
    batches = (images[i : i + BATCH] for i in range(0, len(images), BATCH))
    return torch.cat([as_logits(model(view(batch))) for batch in batches])


def evaluate(logits: Tensor, labels: Tensor) -> Evaluation:
    """Compare a model's outputs with the true labels."""
    classes = logits.shape[1]
    cells = (labels * classes + logits.argmax(dim=1)).cpu().numpy()
    confusion = np.bincount(cells, minlength=classes**2).reshape(classes, classes)
    return Evaluation(functional.cross_entropy(logits, labels).item(), confusion)

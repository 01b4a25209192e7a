"""Evaluating a model."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedflower.core.class_metrics import class_metrics
from fedflower.core.files import Record
from fedflower.data.dataset import Indices
from fedflower.learning.heads import as_logits
from fedflower.learning.samples import Samples, values_in_one

BATCH = 256
# A model's activations are hundreds of times its input, so a pass takes fewer images than a view.
VALUES_IN_A_VIEW, PIXELS_IN_A_PASS = BATCH * 3 * 224 * 224, BATCH * 64 * 64
SEEN_PIXELS = "fedflower_seen_pixels"  # an attribute of a model that resizes its input itself
NEARLY_ALL = 0.98
CONFIDENCE_BINS = 15


@dataclass(frozen=True)
class Evaluation:
    """The mean cross-entropy, and counts by true class (row) and predicted class (column).

    ``calibration_error`` is the mean gap between confidence and accuracy.
    """

    loss: float
    confusion: Indices
    calibration_error: float

    @property
    def accuracy(self) -> float:
        """The share of samples that were classified correctly."""
        return float(self.confusion.trace() / self.confusion.sum())

    @property
    def per_class(self) -> list[float | None]:
        """The accuracy within each class, or ``None`` for one without samples."""
        return list(self.class_metrics["per_class_recall"])

    @functools.cached_property
    def class_metrics(self) -> Record:
        """Each class's precision, recall and F1, macro F1 and balanced accuracy."""
        return class_metrics(self.confusion)

    @property
    def only_prediction(self) -> int | None:
        """The class that the model gives to nearly every sample, if it has collapsed."""
        predicted = self.confusion.sum(axis=0) / self.confusion.sum()
        true = self.confusion.sum(axis=1) / self.confusion.sum()
        favourite = int(predicted.argmax())
        return favourite if predicted[favourite] >= NEARLY_ALL > true[favourite] else None


def batch_size(images: Samples, most: int = BATCH) -> int:
    """Return how many images to take a view of at once."""
    return max(1, min(most, VALUES_IN_A_VIEW // values_in_one(images)))


@torch.no_grad()
def logits_of(model: nn.Module, images: Samples, view: Callable[[Tensor], Tensor]) -> Tensor:
    """Run the model in evaluation mode over a view of any number of images, in bounded memory."""
    model.eval()
    size, pixels = batch_size(images), getattr(model, SEEN_PIXELS, math.prod(images.shape[2:]))
    views = (view(images[i : i + size]) for i in range(0, len(images), size))
    at_once = max(2, PIXELS_IN_A_PASS // pixels)
    batches = (each[i : i + at_once] for each in views for i in range(0, len(each), at_once))
    return torch.cat([batch_logits(model, batch) for batch in batches])


def batch_logits(model: nn.Module, images: Tensor) -> Tensor:
    """Return a batch's logits. A single image goes twice, or squeeze() would drop its row."""
    if images.shape[0] == 1:
        return as_logits(model(torch.cat([images, images])))[:1]
    return as_logits(model(images))


def evaluate(logits: Tensor, labels: Tensor) -> Evaluation:
    """Compare a model's outputs with the true labels."""
    classes = logits.shape[1]
    cells = (labels * classes + logits.argmax(dim=1)).cpu().numpy()
    confusion = np.bincount(cells, minlength=classes**2).reshape(classes, classes)
    loss = functional.cross_entropy(logits, labels).item()
    return Evaluation(loss, confusion, _calibration_error(logits, labels))


def _calibration_error(logits: Tensor, labels: Tensor) -> float:
    """Return the expected calibration error over equal bins of confidence (Guo et al. 2017)."""
    confidence = logits.detach().float().softmax(dim=1).amax(dim=1).cpu().double().numpy()
    is_right = (logits.argmax(dim=1) == labels).cpu().numpy()
    bins = np.digitize(confidence, np.linspace(0, 1, CONFIDENCE_BINS + 1), right=True)
    return float(np.abs(np.bincount(bins, confidence - is_right)).sum() / len(labels))

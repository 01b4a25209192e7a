"""Accuracy with its 95% interval, and precision, recall and F1 as scikit-learn defines them."""

import math
import statistics

import numpy as np
from numpy.typing import ArrayLike

from fedflower.core.files import Record

Z_95 = statistics.NormalDist().inv_cdf(0.975)
MOST_CONFUSED = 20
MEANS = ("macro_f1", "balanced_accuracy")
KEYS = (
    *(*MEANS, "examples", "accuracy_interval", "balanced_accuracy_interval", "most_confused"),
    *("per_class_examples", "per_class_precision", "per_class_recall", "per_class_f1"),
)


def class_metrics(confusion: ArrayLike) -> Record:
    """Return each class's metrics and their means, from counts with a row for each true class.

    A class that is neither present nor predicted has no value, and counts in no mean. One that is
    present and never predicted has a precision of 0. ``most_confused`` lists the commonest
    mistakes, each as [true class, predicted class, count].
    """
    matrix = np.asarray(confusion)
    right, present, predicted = (
        each.tolist() for each in (matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0))
    )
    counts = list(zip(right, present, predicted, strict=True))
    recall = [hits / true if true else None for hits, true, _ in counts]
    f1 = [2 * hits / (true + guessed) if true + guessed else None for hits, true, guessed in counts]
    mistakes = [[i, j, int(matrix[i, j])] for i, j in np.argwhere(matrix).tolist() if i != j]
    return {
        "examples": sum(present),
        "accuracy_interval": interval(sum(right) / sum(present), sum(present)),
        "macro_f1": statistics.fmean(each for each in f1 if each is not None),
        "balanced_accuracy": statistics.fmean(each for each in recall if each is not None),
        "balanced_accuracy_interval": _interval_of_mean(
            [(hits / true, true) for hits, true, _ in counts if true]
        ),
        "per_class_examples": present,
        "per_class_precision": [
            hits / max(guessed, 1) if true + guessed else None for hits, true, guessed in counts
        ],
        "per_class_recall": recall,
        "per_class_f1": f1,
        "most_confused": sorted(mistakes, key=lambda mistake: -mistake[2])[:MOST_CONFUSED],
    }


def interval(accuracy: float | None, examples: int | None) -> list[float] | None:
    """Return Wilson's 95% interval for an accuracy on this many images, if both are known."""
    if accuracy is None or not examples or not 0 <= accuracy <= 1:
        return None
    weight = Z_95**2 / examples
    centre = accuracy + weight / 2
    half = math.sqrt(weight * (accuracy * (1 - accuracy) + weight / 4))
    return [max(0.0, (centre - half) / (1 + weight)), min(1.0, (centre + half) / (1 + weight))]


def _interval_of_mean(accuracies: list[tuple[float, int]]) -> list[float]:
    """Join Wilson's intervals of independent accuracies, by the method of variance recovery."""
    values = np.array([accuracy for accuracy, _ in accuracies])
    ends = np.array([interval(*each) for each in accuracies])
    below, above = np.linalg.norm(ends - values[:, None], axis=0) / len(values)
    return [float(values.mean() - below), float(values.mean() + above)]


def shown_share(share: float | None, examples: int | None) -> str:
    """Return a percentage with no more digits than this many images can tell apart."""
    digits = 2 if not examples or examples >= 10_000 else 1 if examples >= 100 else 0
    return "unknown" if share is None else f"{share:.{digits}%}"


def shown_interval(ends: list[float] | None, examples: int | None) -> str:
    """Return an interval with its count, as ``95% CI 79.6-86.5%, n=450``; or nothing."""
    if ends is None:
        return ""
    low, high = (shown_share(end, examples) for end in ends)
    return f"95% CI {low.removesuffix('%')}-{high}, n={examples:,}"


def shown_accuracy(
    accuracy: float | None, examples: int | None, ends: list[float] | None = None
) -> str:
    """Return an accuracy with its count and its interval, which is Wilson's unless given."""
    share = shown_share(accuracy, examples)
    bounds = shown_interval(ends or interval(accuracy, examples), examples)
    return f"{share} ({bounds})" if bounds else share


def shown_gain(accuracy: float, baseline: float, examples: int | None = None) -> str:
    """Return the difference between two accuracies, and say if so few images leave it in doubt."""
    gain, ends = f"{100 * (accuracy - baseline):+.1f} points", interval(baseline, examples)
    is_in_doubt = ends is not None and ends[0] <= accuracy <= ends[1]
    return f"{gain}, which is within that interval" if is_in_doubt else gain


def shown_means(metrics: Record) -> str:
    """Return the macro F1 and the balanced accuracy of ``class_metrics`` in words."""
    examples, ends = metrics["examples"], metrics["balanced_accuracy_interval"]
    balanced = shown_accuracy(metrics["balanced_accuracy"], examples, ends)
    return f"Macro F1 {shown_share(metrics['macro_f1'], examples)}, balanced accuracy {balanced}"

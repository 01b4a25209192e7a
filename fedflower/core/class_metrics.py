"""Precision, recall and F1 from a confusion matrix, as scikit-learn defines them."""

import statistics
from collections.abc import Sequence

from fedflower.core.files import Record


def class_metrics(confusion: Sequence[Sequence[int]]) -> Record:
    """Return each class's metrics and their means, from counts with a row for each true class.

    A class that is neither present nor predicted has no value, and counts in no mean. One that is
    present and never predicted has a precision of 0.
    """
    right = [row[k] for k, row in enumerate(confusion)]
    present, predicted = [*map(sum, confusion)], [*map(sum, zip(*confusion, strict=True))]
    counts = list(zip(right, present, predicted, strict=True))
    recall = [hits / true if true else None for hits, true, _ in counts]
    f1 = [2 * hits / (true + said) if true + said else None for hits, true, said in counts]
    return {
        "macro_f1": statistics.fmean(each for each in f1 if each is not None),
        "balanced_accuracy": statistics.fmean(each for each in recall if each is not None),
        "per_class_precision": [
            hits / max(said, 1) if true + said else None for hits, true, said in counts
        ],
        "per_class_recall": recall,
        "per_class_f1": f1,
    }


MEANS = ("macro_f1", "balanced_accuracy")
KEYS = (*MEANS, "per_class_precision", "per_class_recall", "per_class_f1")

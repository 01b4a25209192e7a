"""Predictions as a table, for ``predict --out`` and a site's ``predictions.csv``."""

import csv
import io
from collections.abc import Sequence

from fedflower.core.files import as_text
from fedflower.runs.contents import Prediction


def as_csv(classes: Sequence[str], results: Sequence[Prediction]) -> bytes:
    """Return a row for each image, with each class's probability and any novelty."""
    file = io.StringIO()
    writer = csv.writer(file)
    novelty = ["novelty"] if any(each.novelty is not None for each in results) else []
    writer.writerow(map(as_text, ["path", "class", "confidence", *classes, *novelty]))
    for each in results:
        numbers = (each.confidence, *each.probabilities.values(), each.novelty)
        cells = (f"{number:.6f}" for number in numbers if number is not None)
        writer.writerow([as_text(str(each.path)), as_text(each.label), *cells])
    text = file.getvalue()
    return text.encode("ascii" if text.isascii() else "utf-8-sig")  # Excel needs the mark

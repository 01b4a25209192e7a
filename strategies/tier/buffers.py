"""Normalisation statistics take no step beyond the rule's, or a variance could turn negative."""

import re

from ..messaging import Arrays

# BatchNorm's, as PyTorch and MLX, Keras, Flax and Paddle name them.
USUAL_NAMES = re.compile(
    r"(running|moving)_(mean|var|variance)(:\d+)?$|batch_stats[./]|\._(mean|variance)$"
)


def usual_buffers(model: Arrays) -> list[str]:
    """Return the arrays whose names say that they are normalisation statistics."""
    return [name for name in model if USUAL_NAMES.search(name)]


def turned_negative(before: Arrays, after: Arrays) -> list[str]:
    """Return a warning for each array that could have been a variance, and no longer can."""
    return [
        f"array {name!r} was positive and now is not. If it holds a variance, name the "
        "normalisation statistics in buffers=; if the model has none, pass buffers=()"
        for name, array in before.items()
        if array.ndim == 1 and (array > 0).all() and (after[name] < 0).any()
    ]

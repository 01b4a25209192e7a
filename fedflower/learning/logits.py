"""Finding the logits in what a model returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def as_logits(output: Any) -> Tensor:
    """Return a tensor as it is, the ``logits`` of a dict or an object, or a tuple's first entry."""
    if isinstance(output, Mapping):
        output = output.get("logits", output)
    output = getattr(output, "logits", output)
    logits: Tensor = output[0] if isinstance(output, tuple | list) and output else output
    return logits

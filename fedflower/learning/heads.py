"""Finding a model's parts: its head, and the logits in its output."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


def head_of(model: nn.Module, classes: int) -> tuple[str, nn.Module] | None:
    """Return the last linear or convolutional layer with an output for each class, and its name."""
    layers = [
        (path, layer)
        for path, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == classes
    ]
    return layers[-1] if layers else None


def head_parameters(model: nn.Module, classes: int) -> list[nn.Parameter]:
    """Return the head's parameters, if a head is found."""
    if (head := head_of(model, classes)) is None:
        return []
    # A distilled model averages two heads, and timm lists both.
    listed = getattr(model, "get_classifier", lambda: None)()
    heads: Any = listed if isinstance(listed, tuple) else [head[1]]
    return [parameter for each in heads if each is not None for parameter in each.parameters()]


def new_parameters(model: nn.Module, classes: int) -> list[Tensor]:
    """Return what a pretrained model does not bring with it: the head, and LoRA's adapters."""
    adapters = [p for name, p in model.named_parameters() if name.endswith("lora_b")]
    return [*head_parameters(model, classes), *adapters]


def as_logits(output: Any) -> Tensor:
    """Return a tensor as it is, the ``logits`` of a dict or an object, or a tuple's first entry."""
    if isinstance(output, Mapping):
        output = output.get("logits", output)
    output = getattr(output, "logits", output)
    logits: Tensor = output[0] if isinstance(output, tuple | list) and output else output
    return logits

"""Loading another run's weights into a model whose classes may differ."""

from collections.abc import Sequence

import numpy as np
from torch import nn

from fedflower.learning.devices import Weights, load_weights, weights_of
from fedflower.learning.heads import head_parameters
from fedflower.learning.models.weight_files import prefixes_of, without_prefix

LORA = ("lora_a", "lora_b")


def transfer(
    model: nn.Module, source: Weights, classes: Sequence[str], known: Sequence[str] | None
) -> list[str]:
    """Load the weights, and return the classes whose outputs came with them.

    ``known`` are the source's classes. Without them, a head of the same size is taken as it is,
    and any other is left out. Weights of another model raise ``ValueError``.
    """
    target = weights_of(model)
    heads = {id(each) for each in head_parameters(model, len(classes))}
    head = {name for name, each in model.named_parameters() if id(each) in heads}
    source = without_prefix(source, _only_prefix(source, target))
    source = _with_adapters_merged(source, target)
    if known is None:
        is_same = all(name in source and source[name].shape == target[name].shape for name in head)
        known = classes if is_same else []
        source = {name: array for name, array in source.items() if is_same or name not in head}
    new = [k for k, name in enumerate(classes) if name in known]
    old = [known.index(classes[k]) for k in new]
    if strange := sorted(source.keys() - target.keys()):
        raise ValueError(f"it has {strange[0]!r}, which this model lacks")
    for name, array in target.items():
        if (given := source.get(name)) is None:
            if not (name.endswith((*LORA, "num_batches_tracked")) or (name in head and not known)):
                raise ValueError(f"it lacks {name!r}")
        elif np.isfinite(array).all() and not np.isfinite(given).all():
            raise ValueError(f"its {name!r} is not finite")
        elif name not in head and given.shape == array.shape:
            target[name] = given
        elif given.shape == (len(known), *array.shape[1:]) and len(array) == len(classes):
            array[new] = given[old]
        else:
            raise ValueError(f"its {name!r} has the shape {given.shape}, not {array.shape}")
    load_weights(model, target)
    return [classes[k] for k in new]


def _only_prefix(source: Weights, target: Weights) -> str:
    if source.keys() & target.keys():
        return ""
    prefixes = prefixes_of(source, target)
    if len(prefixes) > 1:
        raise ValueError(f"it has one model under {prefixes[0]!r} and one under {prefixes[1]!r}")
    return prefixes[0]


def _with_adapters_merged(source: Weights, target: Weights) -> Weights:
    """Add to its layer each LoRA adapter that the new model has no place for."""
    source = dict(source)
    for name in [name for name in source if name.endswith(LORA[0])]:
        layer = name.removesuffix(LORA[0])
        has_place = name in target and target[name].shape == source[name].shape
        if not has_place and source.keys() >= {layer + LORA[1], f"{layer}weight"}:
            change = np.tensordot(source.pop(layer + LORA[1]), source.pop(name), 1)
            source[f"{layer}weight"] = source[f"{layer}weight"] + change
    return source

"""Telling whether a model's layers are all that it does, with no code of the user's in between."""

from torch import nn

TORCH_LAYERS = frozenset(each for each in vars(nn).values() if isinstance(each, type))


def is_unaltered(layer: nn.Module) -> bool:
    """Tell whether a layer does just what its class says: it has no hook and no other forward."""
    return not (
        "forward" in vars(layer)
        or layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or layer._state_dict_hooks
    )


def layers_in_sequence(model: nn.Module) -> list[nn.Module] | None:
    """Return the layers in order, if the model only applies torch's own, one after another."""
    if type(model) not in TORCH_LAYERS or not is_unaltered(model):
        return None
    if type(model) is not nn.Sequential:
        return None if model._modules else [model]
    layers = []
    for child in model:
        if (inner := layers_in_sequence(child)) is None:
            return None
        layers += inner
    return layers

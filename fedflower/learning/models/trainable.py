"""Which part of a model is trained: all of it, its head, named parts, or LoRA's adapters."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from fedflower.core import registry
from fedflower.core.specs import name_of, steps_of
from fedflower.errors import InputError, setting_error
from fedflower.learning.heads import head_parameters
from fedflower.learning.models import lora

MOST_RANK = 1024
Parts = dict[str, list[nn.Parameter]]
Choice = Callable[[nn.Module, int], Parts]


def set_trainable(model: nn.Module, spec: str, classes: int) -> None:
    """Freeze all that the setting ``trainable`` does not name, normalisation statistics too."""
    chosen = {p for part in trainable_parts(model, spec, classes).values() for p in part}
    for parameter in model.parameters():
        parameter.requires_grad_(parameter in chosen and parameter.is_floating_point())
    for _, layer in _frozen_layers(model):
        if getattr(layer, "track_running_stats", False):
            layer.eval().train = _stay_in_evaluation_mode  # type: ignore[method-assign, assignment]


def trainable_parts(model: nn.Module, spec: str, classes: int) -> Parts:
    """Return the parameters of each part that the setting names. LoRA's are added if need be."""
    steps = steps_of(spec)
    parts: Parts = {}
    try:
        for step in steps:
            parts |= _choice(step)(model, classes)
        if list(map(name_of, steps)) == ["lora"] and "the head" not in parts:
            raise ValueError(f"no layer has {classes} outputs; name the head, as in lora+fc.")
    except InputError:
        raise
    except ValueError as error:
        raise setting_error("trainable", spec, str(error)) from None
    return parts


def frozen_names(model: nn.Module) -> set[str]:
    """Return the ``state_dict``'s frozen parameters, and the buffers of layers with no other."""
    tensors = model.state_dict(keep_vars=True)
    owners = {path for path, _ in _frozen_layers(model)}
    return {
        name
        for name, tensor in tensors.items()
        if not tensor.requires_grad
        and (isinstance(tensor, nn.Parameter) or name.rpartition(".")[0] in owners)
    }


def _stay_in_evaluation_mode(_mode: bool = True) -> None:
    """Stand in for a frozen norm's ``train``, under which its statistics would move."""


def _frozen_layers(
    model: nn.Module, path: str = "", inherited: bool = False
) -> Iterator[tuple[str, nn.Module]]:
    """Yield the layers with nothing to train. One without parameters follows the layer above."""
    trained = [parameter.requires_grad for parameter in model.parameters()]
    if is_frozen := (not any(trained) if trained else inherited):
        yield path, model
    for name, layer in model._modules.items():
        if layer is not None:
            yield from _frozen_layers(layer, f"{path}.{name}" if path else name, is_frozen)


def _choice(step: str) -> Choice:
    if name_of(step) in CHOICES:
        return registry.build("trainable", step, CHOICES)
    return lambda model, _: {step: [p for _, p in _named(model, step, model.named_parameters())]}


def _named(
    model: nn.Module, prefix: str, pairs: Iterator[tuple[str, Any]]
) -> list[tuple[str, Any]]:
    """Return what lies at or below a name: layer1 does not mean layer10."""
    if found := [pair for pair in pairs if f"{pair[0]}.".startswith(f"{prefix.rstrip('.')}.")]:
        return found
    above = prefix.rpartition(".")[0]
    names = [name for name, _ in model.named_parameters()]
    near = [name for name in names if name.startswith(f"{above}.")]
    depth = above.count(".") + 2 if near else 1
    parts = dict.fromkeys(".".join(name.split(".")[:depth]) for name in near or names)
    raise ValueError(
        f"the model has no part {prefix!r}. Use all, head or lora, or join by + any of "
        f"{', '.join(parts)}."
    )


def _all(model: nn.Module, _classes: int) -> Parts:
    return {"the model": [parameter for parameter in model.parameters() if parameter.requires_grad]}


def _head(model: nn.Module, classes: int) -> Parts:
    if not (parameters := head_parameters(model, classes)):
        raise ValueError(f"no layer of the model has {classes} outputs; name the part to train.")
    return {"the head": parameters}


def _lora(*, rank: int = 8, parts: tuple[str, ...] = ()) -> Choice:
    if not 1 <= rank <= MOST_RANK:
        raise ValueError(f"rank must be from 1 to {MOST_RANK}.")

    def choose(model: nn.Module, classes: int) -> Parts:
        head = head_parameters(model, classes)
        in_head: set[Tensor] = set(head)
        named: dict[str, list[tuple[str, Any]]] = {
            part: _named(model, part, model.named_modules()) for part in parts
        }
        adapters: Parts = {}
        for part, layers in (named or {"the model": list(model.named_modules())}).items():
            for path, layer in layers:
                if lora.can_adapt(layer) and in_head.isdisjoint(layer.parameters()):
                    lora.adapt(layer, path, rank)
                    adapters.setdefault(f"LoRA in {part}", []).append(layer.lora_b)
        if not adapters:
            raise ValueError("there is no linear or convolutional layer to adapt; use head.")
        return adapters | ({"the head": head} if head else {})

    return choose


CHOICES: registry.Registry[Choice] = {"all": lambda: _all, "head": lambda: _head, "lora": _lora}

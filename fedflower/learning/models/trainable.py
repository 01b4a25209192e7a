"""Which part of a model is trained: all of it, its head, named parts, or LoRA's adapters."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from fedflower.core import registry
from fedflower.core.specs import name_of, steps_of
from fedflower.errors import InputError, setting_error
from fedflower.learning.models import lora

Choice = Callable[[nn.Module, int], list[nn.Parameter]]


def set_trainable(model: nn.Module, spec: str, classes: int) -> None:
    """Freeze all that the setting ``trainable`` does not name, normalisation statistics too."""
    try:
        chosen = {p for step in steps_of(spec) for p in _choice(step)(model, classes)}
    except InputError:
        raise
    except ValueError as error:
        raise setting_error("trainable", spec, str(error)) from None
    for parameter in model.parameters():
        parameter.requires_grad_(parameter in chosen and parameter.is_floating_point())
    for _, layer in _frozen_layers(model):
        if getattr(layer, "track_running_stats", False):
            layer.eval().train = _stay_in_evaluation_mode  # type: ignore[method-assign, assignment]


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
    own = getattr(model, "get_classifier", lambda: None)()
    heads: Any = own if isinstance(own, tuple) else [head[1]]
    return [parameter for each in heads if each is not None for parameter in each.parameters()]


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
    return lambda model, _: [each for _, each in _named(model, step, model.named_parameters())]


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


def _all(model: nn.Module, _classes: int) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _head(model: nn.Module, classes: int) -> list[nn.Parameter]:
    if not (parameters := head_parameters(model, classes)):
        raise ValueError(f"no layer of the model has {classes} outputs; name the part to train.")
    return parameters


def _lora(*, rank: int = 8, parts: tuple[str, ...] = ()) -> Choice:
    if not 1 <= rank <= 1024:
        raise ValueError("rank must be from 1 to 1024.")

    def choose(model: nn.Module, classes: int) -> list[nn.Parameter]:
        head: set[Tensor] = set(chosen := _head(model, classes))
        named = [pair for part in parts for pair in _named(model, part, model.named_modules())]
        layers: dict[str, Any] = dict(named or model.named_modules())
        layers = {p: x for p, x in layers.items() if lora.can_adapt(x) and x.weight not in head}
        if not layers:
            raise ValueError("there is no linear or convolutional layer to adapt; use head.")
        for path, layer in layers.items():
            lora.adapt(layer, path, rank)
        return chosen + [layer.lora_b for layer in layers.values()]

    return choose


CHOICES: registry.Registry[Choice] = {"all": lambda: _all, "head": lambda: _head, "lora": _lora}

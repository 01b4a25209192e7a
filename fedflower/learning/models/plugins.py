"""A model from a plug-in."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedflower.core.plugins import Plugin, load, parameters_of
from fedflower.data.dataset import Shape
from fedflower.learning.heads import as_logits
from fedflower.learning.layers import layers_in_sequence

FLOATS = (torch.float16, torch.float32, torch.float64)
INPUT_REMEDY = (
    " It must run on one argument, any number of float32 images of this shape, and under "
    "no_grad() too. If its weights have another type, return model.float()."
)


def model_plugin(spec: str, shape: Shape, classes: int) -> nn.Module:
    """Build the user's model, and check that it turns a batch of images into logits."""
    plugin = load("model", spec)
    model = _build(plugin, shape, classes)
    if isinstance(model, torch.jit.ScriptModule):  # which takes no hook
        model = nn.Sequential(OrderedDict(script=model))
    remedy = " It needs torch's train(mode) and eval(), which an exported program lacks."
    with plugin.wrap_errors("in switching between training and evaluation, it", remedy):
        if model.train() is not model or model.eval() is not model:
            raise plugin.refusal("its train() and eval() must return self, as torch's do.")
    if layers_in_sequence(model) is None:  # torch's own layers are quicker on channels_last
        model.register_forward_pre_hook(_in_the_usual_layout)
    with (
        plugin.wrap_errors(f"on a batch of shape {(2, *shape)}, it", INPUT_REMEDY),
        torch.no_grad(),
    ):
        require_logits(plugin, model(torch.zeros(2, *shape)), (2, classes))
    _require_plain_state(plugin, model)  # after a forward pass, which builds lazy layers
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise plugin.refusal(
            "it has no parameter to train. Unfreeze its head, and keep any list of layers in an "
            "nn.ModuleList."
        )
    return model.train()


def require_logits(
    plugin: Plugin, output: object, shape: tuple[int, int], mode: str = ""
) -> Tensor:
    """Return the logits in a model's output, which must have a row for each image."""
    logits = as_logits(output)
    if not (isinstance(logits, Tensor) and logits.shape == shape):
        found = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise plugin.refusal(
            f"for {shape[0]} image(s){mode} it returned {found}, not logits of {shape}. Give it "
            "one output for each class, or wrap it so that it returns the logits: alone, first in "
            "a tuple, or under the name logits."
        )
    return logits


class LoadedWeights(NamedTuple):
    """Whether a model loads any weights, and how many trained ones are loaded or ``drawn``."""

    any: bool
    trained: int
    drawn: int


def loaded_weights(build: Callable[[str], nn.Module]) -> LoadedWeights:
    """Tell loaded weights from random ones: from two random streams, they come out the same."""
    first, first_seed = build("model"), torch.initial_seed()
    second, second_seed = build("another model"), torch.initial_seed()
    loaded: list[int] = []
    drawn: list[int] = []
    for (name, p), q in zip(first.named_parameters(), second.parameters(), strict=False):
        if p.ndim > 1 and p.numel() and p.min() < p.max() and "lora_" not in name:
            kind = loaded if torch.equal(p, q) else drawn
            kind.append(p.numel() if p.requires_grad else 0)
    # A model that sets its own seed is the same in every build, whether it loads weights or not.
    return LoadedWeights(bool(loaded), sum(loaded) if first_seed != second_seed else 0, sum(drawn))


def _build(plugin: Plugin, shape: Shape, classes: int) -> nn.Module:
    if isinstance(plugin.target, nn.Module):
        raise plugin.refusal(
            "it is a model already, and each node needs its own. Name its class, or a function "
            "that builds it."
        )
    facts = {"shape": shape, "classes": classes, "num_classes": classes, "in_channels": shape[0]}
    named = {name: fact for name, fact in facts.items() if plugin.takes(name)}
    if plugin.spec.startswith("torchvision."):  # its builders hide this in **kwargs
        named["num_classes"] = classes
    parameters = parameters_of(plugin.target).values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    missing = [name for name in required if name not in named and name not in plugin.options]
    if len(required) == 2 and missing and not plugin.options.keys() & required:
        model = plugin.call(shape, classes)
    elif missing:
        raise plugin.refusal(
            f"it needs {missing[0]!r}. Add ,{missing[0]}=VALUE, or name a function "
            "build(shape, classes)."
        )
    else:
        model = plugin.call(**named)
    if not isinstance(model, nn.Module):
        raise plugin.refusal(f"it returned a {type(model).__name__}, not a torch.nn.Module.")
    return model


def _require_plain_state(plugin: Plugin, model: nn.Module) -> None:
    """Refuse a ``state_dict`` that could not be sent, or be averaged."""
    for name, value in model.state_dict().items():
        if not isinstance(value, Tensor):
            found, remedy = f"a {type(value).__name__}", "keep only tensors there"
        elif isinstance(value, nn.UninitializedParameter | nn.UninitializedBuffer):
            found, remedy = "in a lazy layer that is not used", "remove that layer"
        elif value.is_meta:
            found, remedy = "on the meta device", "build it on the CPU"
        elif value.layout != torch.strided:
            found, remedy = "sparse", "store it dense, or register it with persistent=False"
        elif value.is_complex():
            found, remedy = "complex", "store it as torch.view_as_real gives it"
        elif value.is_quantized or (value.is_floating_point() and value.dtype not in FLOATS):
            found, remedy = str(value.dtype), "keep it in float32, and set precision = bfloat16"
        else:
            continue
        raise plugin.refusal(
            f"{name!r} in its state_dict is {found}, which cannot be averaged; {remedy}."
        )


def _in_the_usual_layout(_model: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Undo channels_last, under which the ``x.view(...)`` of many a model fails."""
    return tuple(
        each.clone(memory_format=torch.contiguous_format) if isinstance(each, Tensor) else each
        for each in inputs
    )

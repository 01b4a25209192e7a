"""A model from a plug-in."""

import torch
from torch import Tensor, nn

from fedflower.core.plugins import Plugin, load, parameters_of
from fedflower.data.dataset import Shape
from fedflower.learning.devices import load_weights, weights_of
from fedflower.learning.evaluation import as_logits

FLOATS = (torch.float16, torch.float32, torch.float64)
DTYPE_REMEDY = " It must take float32 images of this shape; see image-size, and model.float()."


def model_plugin(spec: str, shape: Shape, classes: int) -> nn.Module:
    """Build the user's model, and check that it turns a batch of images into logits."""
    plugin = load("model", spec)
    facts = {"shape": shape, "classes": classes, "num_classes": classes, "in_channels": shape[0]}
    named = {name: fact for name, fact in facts.items() if plugin.takes(name)}
    if plugin.spec.startswith("torchvision."):  # its builders hide this in **kwargs
        named["num_classes"] = classes
    parameters = parameters_of(plugin.target).values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    if len(required) == 2 and not set(required) <= named.keys() | plugin.options.keys():
        model = plugin.call(shape, classes)
    else:
        model = plugin.call(**named)
    if not isinstance(model, nn.Module):
        raise plugin.refusal(f"it returned a {type(model).__name__}, not a torch.nn.Module.")
    model.register_forward_pre_hook(_in_the_usual_layout)
    with (
        plugin.wrap_errors(f"on a batch of shape {(2, *shape)}, it", DTYPE_REMEDY),
        torch.no_grad(),
    ):
        _require_logits(plugin, model.eval()(torch.zeros(2, *shape)), classes, "")
    _require_plain_state(plugin, model)  # after a forward pass, which builds lazy layers
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise plugin.refusal("it has no parameter to train.")
    return model.train()


def require_trainable(spec: str, model: nn.Module, images: Tensor, classes: int) -> None:
    """Refuse a model on which the built-in losses would fail. It is left as it was."""
    plugin, before = load("model", spec), weights_of(model)
    with plugin.wrap_errors("in a training step on 2 images, it"), torch.enable_grad():
        logits = _require_logits(plugin, model.train()(images), classes, " in training mode")
        if not logits.requires_grad:
            trained = [name for name, p in model.named_parameters() if p.requires_grad]
            raise plugin.refusal(
                "its logits have no gradient; remove any detach() or no_grad(). If they do not "
                f"depend on what is trained, such as {trained[0]}, name other parts in trainable."
            )
        torch.autograd.backward(logits.sum())
    model.zero_grad()
    load_weights(model, before)


def _require_logits(plugin: Plugin, output: object, classes: int, mode: str) -> Tensor:
    logits = as_logits(output)
    if not (isinstance(logits, Tensor) and logits.shape == (2, classes)):
        found = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise plugin.refusal(
            f"for 2 images{mode} it returned {found}, not logits of {(2, classes)}. Give it one "
            "output for each class, or wrap it so that it returns the logits: alone, first in a "
            "tuple, or under the name logits."
        )
    return logits


def _require_plain_state(plugin: Plugin, model: nn.Module) -> None:
    """Refuse a ``state_dict`` that could not travel, or be averaged."""
    for name, value in model.state_dict().items():
        if not isinstance(value, Tensor):
            found, remedy = f"a {type(value).__name__}", "keep only tensors there"
        elif isinstance(value, nn.UninitializedParameter | nn.UninitializedBuffer):
            found, remedy = "in a lazy layer that is not used", "remove that layer"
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


def _in_the_usual_layout(_model: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Undo channels_last, under which the ``x.view(...)`` of many a model fails."""
    return tuple(each.clone(memory_format=torch.contiguous_format) for each in inputs)

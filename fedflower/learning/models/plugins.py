"""A model from a plug-in."""

import torch
from torch import Tensor, nn

from fedflower.core.plugins import load, parameters_of
from fedflower.data.dataset import Shape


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
    with plugin.wrap_errors(f"on a batch of shape {(2, *shape)}, it"), torch.no_grad():
        logits = model.eval()(torch.zeros(2, *shape))
    if getattr(logits, "shape", None) != (2, classes):
        found = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise plugin.refusal(f"for 2 images it returned {found}, not logits of {(2, classes)}.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise plugin.refusal("it has no parameter to train.")
    return model.train()


def _in_the_usual_layout(_model: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Undo channels_last, under which the ``x.view(...)`` of many a model fails."""
    return tuple(each.clone(memory_format=torch.contiguous_format) for each in inputs)

"""The models that have a name. Each is built from an image shape and a number of classes."""

import torch
from torch import nn

from fedflower.core import registry
from fedflower.core.import_paths import is_plugin
from fedflower.data.dataset import Shape
from fedflower.errors import setting_error
from fedflower.learning.devices import Weights, load_weights
from fedflower.learning.models import residual, small
from fedflower.learning.models.plugins import model_plugin
from fedflower.learning.models.pretrained import TIMM, Timm, timm_model

MODELS: registry.Registry[nn.Module] = {
    "cnn": small.cnn,
    "lenet": small.lenet,
    "logistic": small.logistic,
    "mlp": small.mlp,
    "emnist-cnn": small.emnist_cnn,
    "cifar-cnn": small.cifar_cnn,
    "resnet9": residual.resnet9,
    "resnet18": residual.resnet18,
    "wrn28": residual.wrn28,
}


def check_model(spec: str) -> None:
    """Refuse an unknown name or option, without building anything."""
    if not is_plugin(spec):
        registry.check("model", spec, {**MODELS, TIMM: Timm})


def build_model(
    spec: str,
    shape: Shape,
    classes: int,
    device: torch.device,
    *,
    side: int | None = None,
    pretrained: bool = True,
) -> nn.Module:
    """Build a model on the CPU, so that every device starts from the same weights, and move it.

    The keywords are for a timm model: the side that it sees, and whether to load its weights.
    """
    if named := timm_model(spec):
        try:
            return named.build(shape, classes, side, pretrained).to(device)
        except ValueError as error:
            raise setting_error("model", spec, str(error)) from None
    if is_plugin(spec):
        return model_plugin(spec, shape, classes).to(device)
    model = registry.build("model", spec, MODELS, shape, classes)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model


def load_saved(model: nn.Module, spec: str, weights: Weights, source: object) -> None:
    """Load a run's weights into the model that ``spec`` has built, or say that they do not fit."""
    try:
        load_weights(model, weights)
    except RuntimeError:
        raise setting_error(
            "model", spec, f"the weights in {source} are another model's."
        ) from None

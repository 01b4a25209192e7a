"""The models that have a name. Each is built from an image shape and a number of classes."""

import torch
from torch import nn

from fedflower.core import registry
from fedflower.core.import_paths import is_plugin
from fedflower.core.specs import name_of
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
# The models whose dense layers grow with their options, or with the images.
GROWING = ("cnn", "lenet", "logistic", "mlp", "emnist-cnn", "cifar-cnn")
MOST_PARAMETERS = 500_000_000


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
    image_size: int | None = None,
    pretrained: bool = True,
) -> nn.Module:
    """Build a model on the CPU, so that every device starts from the same weights, and move it.

    The keywords are for a timm model: the size that it sees, and whether to load its weights.
    """
    if named := timm_model(spec):
        try:
            return named.build(shape, classes, image_size, pretrained).to(device)
        except ValueError as error:
            raise setting_error("model", spec, str(error)) from None
    if is_plugin(spec):
        return model_plugin(spec, shape, classes).to(device)
    if name_of(spec) in GROWING:
        _require_bounded_size(spec, shape, classes)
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


def _require_bounded_size(spec: str, shape: Shape, classes: int) -> None:
    with torch.device("meta"):  # which allocates and draws nothing
        outline = registry.build("model", spec, MODELS, shape, classes)
    size = sum(parameter.numel() for parameter in outline.parameters())
    if size > MOST_PARAMETERS:
        advice = (
            f"on images of {shape[1]}x{shape[2]} it would have {size:,} parameters, and the limit "
            f"is {MOST_PARAMETERS:,}. Use smaller options or images, or resnet18."
        )
        raise setting_error("model", spec, advice)

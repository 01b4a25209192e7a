"""Residual networks for small images: a 3x3 stem, and pooling that fits any size."""

from collections import OrderedDict

from torch import Tensor, nn

from fedflower.data.dataset import Shape
from fedflower.learning.cuda_graphs import graph_safe
from fedflower.learning.models.norms import Norm, activation, norm_layer
from fedflower.learning.models.small import need_side


@graph_safe
class Residual(nn.Module):
    """Adds a branch to its input, or to a projection of it."""

    def __init__(self, branch: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        """Return branch(x) + shortcut(x)."""
        total: Tensor = self.branch(x) + self.shortcut(x)
        return total


def resnet9(shape: Shape, classes: int, *, norm: Norm = "group") -> nn.Module:
    """Build SSFL's ResNet-9."""
    need_side(shape, 8)

    def pair(width: int) -> Residual:
        return Residual(nn.Sequential(*_unit(width, width, norm), *_unit(width, width, norm)))

    return nn.Sequential(
        OrderedDict(
            stem=nn.Sequential(*_unit(shape[0], 64, norm)),
            stage1=nn.Sequential(*_unit(64, 128, norm), nn.MaxPool2d(2), pair(128)),
            stage2=nn.Sequential(*_unit(128, 256, norm), nn.MaxPool2d(2)),
            stage3=nn.Sequential(*_unit(256, 512, norm), nn.MaxPool2d(2), pair(512)),
            pool=nn.AdaptiveMaxPool2d(1),
            flatten=nn.Flatten(),
            output=nn.Linear(512, classes),
        )
    )


def resnet18(shape: Shape, classes: int, *, norm: Norm = "group") -> nn.Module:
    """Build ResNet-18 as it is used on CIFAR, without the first pooling."""

    def block(before: int, width: int, stride: int) -> nn.Module:
        branch = [*_unit(before, width, norm, stride), _conv(width, width), norm_layer(norm, width)]
        shortcut = None
        if before != width:
            shortcut = nn.Sequential(_conv(before, width, stride, 1), norm_layer(norm, width))
        return nn.Sequential(Residual(nn.Sequential(*branch), shortcut), nn.ReLU())

    layers: OrderedDict[str, nn.Module] = OrderedDict(
        stem=nn.Sequential(*_unit(shape[0], 64, norm))
    )
    for stage, width in enumerate((64, 128, 256, 512), 1):
        first = block(64, 64, 1) if stage == 1 else block(width // 2, width, 2)
        layers[f"stage{stage}"] = nn.Sequential(first, block(width, width, 1))
    return nn.Sequential(layers | _head(512, classes))


def wrn28(shape: Shape, classes: int, *, width: int = 2, norm: Norm = "group") -> nn.Module:
    """Build the pre-activation WRN-28-k of SemiFL, where k is ``width``."""
    if not 1 <= width <= 32:
        raise ValueError("width must be from 1 to 32.")

    def block(before: int, after: int, stride: int) -> nn.Module:
        prepare = [norm_layer(norm, before), activation(norm)]
        convolve = [*_unit(before, after, norm, stride), _conv(after, after)]
        if before == after:
            return Residual(nn.Sequential(*prepare, *convolve))
        projected = Residual(nn.Sequential(*convolve), _conv(before, after, stride, 1))
        return nn.Sequential(*prepare, projected)

    layers: OrderedDict[str, nn.Module] = OrderedDict(stem=_conv(shape[0], 16))
    before = 16
    for stage, after in enumerate((16 * width, 32 * width, 64 * width), 1):
        rest = [block(after, after, 1) for _ in range(3)]
        layers[f"stage{stage}"] = nn.Sequential(block(before, after, min(stage, 2)), *rest)
        before = after
    layers |= {"norm": norm_layer(norm, before), "relu": activation(norm)}
    model = nn.Sequential(layers | _head(before, classes))
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return model


def _conv(before: int, after: int, stride: int = 1, size: int = 3) -> nn.Conv2d:
    return nn.Conv2d(before, after, size, stride, padding=size // 2, bias=False)


def _unit(before: int, after: int, norm: Norm, stride: int = 1) -> list[nn.Module]:
    return [_conv(before, after, stride), norm_layer(norm, after), activation(norm)]


def _head(features: int, classes: int) -> dict[str, nn.Module]:
    output = nn.Linear(features, classes)
    return {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "output": output}

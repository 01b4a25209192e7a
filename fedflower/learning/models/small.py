"""Plain networks, without residual connections."""

import math
from collections import OrderedDict

from torch import nn

from fedflower.data.dataset import Shape
from fedflower.learning.models.norms import Norm, activation, norm_layer

MOST_WIDTH = 65_536


def cnn(
    shape: Shape, classes: int, *, width: int = 16, depth: int = 2, norm: Norm = "group"
) -> nn.Module:
    """Build ``depth`` normalised convolutions, doubling from ``width``, and two dense layers."""
    if not (1 <= width <= MOST_WIDTH and 1 <= depth <= 10):
        raise ValueError(f"width must be from 1 to {MOST_WIDTH:,}, and depth from 1 to 10.")
    channels, rows, columns = shape
    need_side(shape, 2**depth)
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for block in range(1, depth + 1):
        layers[f"conv{block}"] = nn.Conv2d(channels, width, 3, padding=1)
        # Pooling first leaves a quarter of the work for the normalisation.
        layers[f"pool{block}"] = nn.MaxPool2d(2)
        layers[f"norm{block}"] = norm_layer(norm, width, groups=4)
        layers[f"relu{block}"] = activation(norm)
        channels, width, rows, columns = width, 2 * width, rows // 2, columns // 2
    layers["flatten"] = nn.Flatten()
    layers["hidden"] = nn.Linear(channels * rows * columns, 128)
    layers["relu"] = nn.ReLU()
    layers["output"] = nn.Linear(128, classes)
    return nn.Sequential(layers)


def lenet(shape: Shape, classes: int) -> nn.Module:
    """Build the LeNet of HierFAVG (arXiv 1905.06641), with 21,840 parameters on MNIST."""
    need_side(shape, 16)
    channels, *sides = shape
    features = 20 * math.prod(((side - 4) // 2 - 4) // 2 for side in sides)
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(channels, 10, 5),
            pool1=nn.MaxPool2d(2),
            relu1=nn.ReLU(),
            conv2=nn.Conv2d(10, 20, 5),
            drop2=nn.Dropout2d(0.5),
            pool2=nn.MaxPool2d(2),
            relu2=nn.ReLU(),
            flatten=nn.Flatten(),
            hidden=nn.Linear(features, 50),
            relu=nn.ReLU(),
            drop=nn.Dropout(0.5),
            output=nn.Linear(50, classes),
        )
    )


def logistic(shape: Shape, classes: int) -> nn.Module:
    """Build multinomial logistic regression on the pixels."""
    output = nn.Linear(math.prod(shape), classes)
    return nn.Sequential(OrderedDict(flatten=nn.Flatten(), output=output))


def mlp(shape: Shape, classes: int, *, hidden: tuple[int, ...] = (500, 500)) -> nn.Module:
    """Build dense layers of the ``hidden`` widths."""
    if len(hidden) > 100 or not 1 <= min(hidden) <= max(hidden) <= MOST_WIDTH:
        raise ValueError(f"hidden must be at most 100 widths, each from 1 to {MOST_WIDTH:,}.")
    layers: OrderedDict[str, nn.Module] = OrderedDict(flatten=nn.Flatten())
    before = math.prod(shape)
    for number, width in enumerate(hidden, 1):
        layers |= {f"hidden{number}": nn.Linear(before, width), f"relu{number}": nn.ReLU()}
        before = width
    return nn.Sequential(layers | {"output": nn.Linear(before, classes)})


def emnist_cnn(shape: Shape, classes: int) -> nn.Module:
    """Build SSFL's network for EMNIST, which has no padding and no normalisation."""
    need_side(shape, 6)
    channels, *sides = shape
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(channels, 32, 3),
            relu1=nn.ReLU(),
            conv2=nn.Conv2d(32, 64, 3),
            pool=nn.MaxPool2d(2),
            drop=nn.Dropout2d(0.25),
            relu2=nn.ReLU(),
            flatten=nn.Flatten(),
            hidden=nn.Linear(64 * math.prod((side - 4) // 2 for side in sides), 128),
            relu=nn.ReLU(),
            output=nn.Linear(128, classes),
        )
    )


def cifar_cnn(shape: Shape, classes: int, *, norm: Norm = "batch") -> nn.Module:
    """Build HierFAVG's network for CIFAR-10, with 5,852,170 parameters there."""
    need_side(shape, 8)

    def block(before: int, middle: int, after: int) -> nn.Module:
        return nn.Sequential(
            *(nn.Conv2d(before, middle, 3, padding=1), norm_layer(norm, middle), activation(norm)),
            *(nn.Conv2d(middle, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        )

    return nn.Sequential(
        OrderedDict(
            block1=block(shape[0], 32, 64),
            block2=block(64, 128, 128),
            drop2=nn.Dropout2d(0.05),
            block3=block(128, 256, 256),
            flatten=nn.Flatten(),
            drop3=nn.Dropout(0.1),
            hidden1=nn.Linear(256 * (shape[1] // 8) * (shape[2] // 8), 1024),
            relu1=nn.ReLU(),
            hidden2=nn.Linear(1024, 512),
            relu2=nn.ReLU(),
            drop=nn.Dropout(0.1),
            output=nn.Linear(512, classes),
        )
    )


def need_side(shape: Shape, least: int) -> None:
    """Refuse images too small for a model's pooling."""
    if min(shape[1:]) < least:
        raise ValueError(
            f"it needs images of at least {least}x{least} pixels, and these have "
            f"{shape[1]}x{shape[2]}; use a shallower model, such as mlp."
        )

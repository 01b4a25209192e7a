"""Networks that a CPU trains in minutes."""

import math
from collections import OrderedDict

from torch import nn

Shape = tuple[int, int, int]


def cnn(shape: Shape, classes: int, *, width: int = 16, depth: int = 2) -> nn.Module:
    """Build ``depth`` GroupNorm convolutions, doubling from ``width``, and two dense layers."""
    if width < 1 or depth < 1:
        raise ValueError("width and depth must be 1 or more.")
    channels, rows, columns = shape
    _need_side(shape, 2**depth)
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for block in range(1, depth + 1):
        layers[f"conv{block}"] = nn.Conv2d(channels, width, 3, padding=1)
        # Pooling first leaves a quarter of the work for the normalisation.
        layers[f"pool{block}"] = nn.MaxPool2d(2)
        layers[f"norm{block}"] = nn.GroupNorm(math.gcd(4, width), width)
        layers[f"relu{block}"] = nn.ReLU()
        channels, width, rows, columns = width, 2 * width, rows // 2, columns // 2
    layers["flatten"] = nn.Flatten()
    layers["hidden"] = nn.Linear(channels * rows * columns, 128)
    layers["relu"] = nn.ReLU()
    layers["output"] = nn.Linear(128, classes)
    return nn.Sequential(layers)


def lenet(shape: Shape, classes: int) -> nn.Module:
    """Build the LeNet of HierFAVG (arXiv 1905.06641), with 21,840 parameters on MNIST."""
    _need_side(shape, 16)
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


def _need_side(shape: Shape, least: int) -> None:
    if min(shape[1:]) < least:
        raise ValueError(
            f"it needs images of at least {least}x{least} pixels, and these have "
            f"{shape[1]}x{shape[2]}; use a shallower model."
        )

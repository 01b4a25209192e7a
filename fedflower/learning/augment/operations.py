"""RandAugment's operations. Each takes a signed strength for each image: 0.1 to 0.9."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from fedflower.learning.augment import colour, geometry
from fedflower.learning.augment.geometry import Numbers
from fedflower.learning.devices import to_device

Recolouring = Callable[[Tensor, Numbers], Tensor]


def _by_level(
    change: Callable[[Tensor, Tensor], Tensor], level: Callable[[Numbers], Numbers]
) -> Recolouring:
    def operation(images: Tensor, strength: Numbers) -> Tensor:
        amount = to_device(level(np.abs(strength)).astype(np.float32), images.device)
        return change(images, amount.view(-1, 1, 1, 1))

    return operation


def _factor(strength: Numbers) -> Numbers:
    return 0.05 + 0.9 * strength


_RECOLOURINGS: dict[str, Recolouring] = {
    "autocontrast": lambda images, _: colour.autocontrast(images),
    "equalize": lambda images, _: colour.equalize(images),
    "brightness": _by_level(colour.brightness, _factor),
    "colour": _by_level(colour.saturation, _factor),
    "contrast": _by_level(colour.contrast, _factor),
    "sharpness": _by_level(colour.sharpness, _factor),
    "posterize": _by_level(colour.posterize, lambda u: 4 + np.floor(4 * u)),
    "solarize": _by_level(colour.solarize, lambda u: 256 - np.floor(256 * u)),
}
# From strengths and the images' (width, height) to matrices, so that one call resamples all.
_WARPS: dict[str, Callable[[Numbers, tuple[int, int]], Numbers]] = {
    "rotate": lambda u, _: geometry.rotation(30 * u),
    "shear-x": lambda u, _: geometry.shear(0.3 * u, axis=0),
    "shear-y": lambda u, _: geometry.shear(0.3 * u, axis=1),
    "translate-x": lambda u, sides: geometry.translation(0.3 * u * sides[0], axis=0),
    "translate-y": lambda u, sides: geometry.translation(0.3 * u * sides[1], axis=1),
}
OPERATIONS = ("identity", *_RECOLOURINGS, *_WARPS)


def distort(images: Tensor, sampled: Numbers, strength: Numbers) -> None:
    """Apply to each image, in place, the operation that was sampled for it.

    The images are sorted by operation, so the number of kernels does not grow with the batch.
    """
    counts = np.bincount(sampled, minlength=len(OPERATIONS))
    order = np.argsort(sampled, kind="stable")[counts[0] :]
    if not len(order):
        return
    index = to_device(order, images.device)
    chosen = images.index_select(0, index)
    sides, matrices, start = (images.shape[3], images.shape[2]), [], 0
    for name, count in zip(OPERATIONS[1:], counts[1:].tolist(), strict=True):
        rows = slice(start, start + count)
        start += count
        if count and name in _WARPS:
            matrices.append(_WARPS[name](strength[order[rows]], sides))
        elif count:
            chosen[rows] = _RECOLOURINGS[name](chosen[rows], strength[order[rows]])
    if matrices:
        warped = chosen[-sum(map(len, matrices)) :]
        warped.copy_(geometry.warp(warped, np.concatenate(matrices)))
    images.index_copy_(0, index, chosen)

"""Operations on pixel values, as Pillow defines them, for a batch at a time.

Images are floats from 0 to 1 of shape (count, channels, height, width). An ``amount`` has
shape (count, 1, 1, 1), so that each image has its own.
"""

import torch
from torch import Tensor
from torch.nn import functional


def autocontrast(images: Tensor) -> Tensor:
    """Stretch each channel to the full range."""
    low = images.amin(dim=(2, 3), keepdim=True)
    span = images.amax(dim=(2, 3), keepdim=True) - low
    return torch.where(span > 0, (images - low) / span.clamp_min(1e-12), images)


def equalize(images: Tensor) -> Tensor:
    """Flatten each channel's histogram."""
    levels = (images * 255).round().long().flatten(2)
    histogram = levels.new_zeros((*levels.shape[:2], 256))
    histogram.scatter_add_(2, levels, torch.ones_like(levels))
    brightest = histogram.gather(2, levels.amax(dim=2, keepdim=True))
    step = (levels.shape[2] - brightest) // 255
    darker = histogram.cumsum(dim=2) - histogram
    table = ((darker + step // 2) // step.clamp_min(1)).clamp_max(255)
    return (torch.where(step > 0, table.gather(2, levels), levels) / 255).reshape(images.shape)


def brightness(images: Tensor, amount: Tensor) -> Tensor:
    """Blend with black: an amount of 1 changes nothing."""
    return images * amount


def saturation(images: Tensor, amount: Tensor) -> Tensor:
    """Blend with the image in grey."""
    return torch.lerp(_grey(images), images, amount)


def contrast(images: Tensor, amount: Tensor) -> Tensor:
    """Blend with the image's mean grey."""
    return torch.lerp(_grey(images).mean(dim=(1, 2, 3), keepdim=True), images, amount)


def sharpness(images: Tensor, amount: Tensor) -> Tensor:
    """Blend with the image smoothed by a 3x3 kernel of ones with a 5 in the middle."""
    if min(images.shape[2:]) < 3:
        return images
    smooth = images.clone()
    inner = (..., slice(1, -1), slice(1, -1))
    smooth[inner] = (9 * functional.avg_pool2d(images, 3, stride=1) + 4 * images[inner]) / 13
    return torch.lerp(smooth, images, amount)


def posterize(images: Tensor, bits: Tensor) -> Tensor:
    """Keep the highest ``bits`` of each 8-bit value."""
    step = torch.exp2(8 - bits)
    return ((images * 255).round() / step).floor() * step / 255


def solarize(images: Tensor, threshold: Tensor) -> Tensor:
    """Invert the values at or above a threshold of 0 to 256."""
    return torch.where((images * 255).round() >= threshold, 1 - images, images)


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images.mean(dim=1, keepdim=True)
    red, green, blue = images.chunk(3, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue

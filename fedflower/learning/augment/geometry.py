"""Operations that move pixels, for a batch at a time.

Parameters are NumPy arrays with one entry for each image. They are drawn on the host, so no
operation waits for the device, and a GPU sees the same draws as a CPU.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fedflower.learning.devices import to_device

Numbers = NDArray[Any]
GREY = 127 / 255


def shift(images: Tensor, down: Numbers, right: Numbers, mirror: Numbers) -> Tensor:
    """Mirror where asked, then crop at an offset from the image padded by reflection."""
    _, _, height, width = images.shape
    rows = _reflect(np.arange(height) + down[:, None], height)
    columns = _reflect(np.arange(width) + right[:, None], width)
    columns = np.where(mirror[:, None], width - 1 - columns, columns)
    images = images.gather(2, to_device(rows, images.device)[:, None, :, None].expand_as(images))
    return images.gather(3, to_device(columns, images.device)[:, None, None].expand_as(images))


def rotate(images: Tensor, degrees: Numbers) -> Tensor:
    """Turn anticlockwise about the centre."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return _warp(images, {(0, 0): cos, (0, 1): -sin, (1, 0): sin, (1, 1): cos})


def shear(images: Tensor, slope: Numbers, axis: int) -> Tensor:
    """Shear about the centre, along x (axis 0) or y (axis 1)."""
    return _warp(images, {(axis, 1 - axis): slope})


def translate(images: Tensor, share: Numbers, axis: int) -> Tensor:
    """Move by a share of the side, along x (axis 0) or y (axis 1)."""
    return _warp(images, {(axis, 2): -share * images.shape[3 - axis]})


def cut_out(images: Tensor, row: Numbers, column: Numbers, side: int) -> Tensor:
    """Paint a grey square around each given pixel, clipped at the border."""

    def covered(centre: Numbers, length: int) -> Tensor:
        offset = np.arange(length) - (centre[:, None] - side // 2)
        return to_device((offset >= 0) & (offset < side), images.device)

    rows, columns = covered(row, images.shape[2]), covered(column, images.shape[3])
    return images.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], GREY)


def _reflect(positions: Numbers, length: int) -> Numbers:
    reflected: Numbers = length - 1 - np.abs(length - 1 - np.abs(positions))
    return reflected


def _warp(images: Tensor, entries: dict[tuple[int, int], Numbers]) -> Tensor:
    """Resample by the 2x3 matrices, from output to input pixels, that have these entries."""
    count, _, height, width = images.shape
    matrices = np.tile(np.eye(2, 3), (count, 1, 1))
    for (row, column), values in entries.items():
        matrices[:, row, column] = values
    # affine_grid measures each axis from -1 to 1, whatever its length in pixels.
    matrices *= np.array([width / 2, height / 2, 1]) / np.array([[width / 2], [height / 2]])
    theta = to_device(matrices.astype(np.float32), images.device)
    grid = functional.affine_grid(theta, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, align_corners=False)

"""Operations that move pixels, for a batch at a time.

Parameters are NumPy arrays with one entry for each image. They are sampled on the host, so no
operation waits for the device, and a GPU sees the same values as a CPU.
Rotation, shear and translation interpolate bilinearly, and fill with black.
"""

from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fedflower.learning.devices import to_device

Numbers = NDArray[Any]
GREY = 127 / 255


def shift(images: Tensor, down: Numbers, right: Numbers, mirror: Numbers) -> Tensor:
    """Mirror where asked, then crop at an offset from the image padded by reflection."""
    _, _, height, width = images.shape
    if images.is_cpu:
        return torch.from_numpy(_shift_rows(images.numpy(), down, right, mirror))
    rows = _reflect(np.arange(height) + down[:, None], height)
    columns = _reflect(np.arange(width) + right[:, None], width)
    columns = np.where(mirror[:, None], width - 1 - columns, columns)
    images = images.gather(2, to_device(rows, images.device)[:, None, :, None].expand_as(images))
    return images.gather(3, to_device(columns, images.device)[:, None, None].expand_as(images))


def rotation(degrees: Numbers) -> Numbers:
    """Return the matrices that turn anticlockwise about the centre."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return _matrices(len(degrees), {(0, 0): cos, (0, 1): -sin, (1, 0): sin, (1, 1): cos})


def shear(slope: Numbers, axis: int) -> Numbers:
    """Return the matrices that shear about the centre, along x (axis 0) or y (axis 1)."""
    return _matrices(len(slope), {(axis, 1 - axis): slope})


def translation(pixels: Numbers, axis: int) -> Numbers:
    """Return the matrices that move along x (axis 0) or y (axis 1)."""
    return _matrices(len(pixels), {(axis, 2): -pixels})


def warp(images: Tensor, matrices: Numbers) -> Tensor:
    """Resample each image by its 2x3 matrix, which maps output pixels to input pixels."""
    _, _, height, width = images.shape
    # affine_grid measures each axis from -1 to 1, whatever its length in pixels.
    scale = np.array([width / 2, height / 2, 1]) / np.array([[width / 2], [height / 2]])
    theta = to_device((matrices * scale).astype(np.float32), images.device)
    grid = functional.affine_grid(theta, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, align_corners=False)


def cut_out(images: Tensor, row: Numbers, column: Numbers, side: int) -> Tensor:
    """Paint a grey square around each given pixel, clipped at the border, in place."""

    def covered(centre: Numbers, length: int) -> Tensor:
        offset = np.arange(length) - (centre[:, None] - side // 2)
        return to_device((offset >= 0) & (offset < side), images.device)

    rows, columns = covered(row, images.shape[2]), covered(column, images.shape[3])
    return images.masked_fill_(rows[:, None, :, None] & columns[:, None, None, :], GREY)


def _reflect(positions: Numbers, length: int) -> Numbers:
    reflected: Numbers = length - 1 - np.abs(length - 1 - np.abs(positions))
    return reflected


def _shift_rows(images: Numbers, down: Numbers, right: Numbers, mirror: Numbers) -> Numbers:
    """Shift on the host. NumPy copies whole rows, where torch's gather goes pixel by pixel."""
    tall, wide = np.abs(down).max(initial=0), np.abs(right).max(initial=0)
    padded = np.pad(images, ((0, 0), (0, 0), (tall, tall), (wide, wide)), "reflect")
    padded[mirror] = padded[mirror, :, :, ::-1]
    crops = sliding_window_view(padded, images.shape[2:], axis=(2, 3))
    return np.ascontiguousarray(crops[np.arange(len(images)), :, tall + down, wide + right])


def _matrices(count: int, entries: dict[tuple[int, int], Numbers]) -> Numbers:
    matrices = np.zeros((count, 2, 3)) + np.eye(2, 3)
    for (row, column), values in entries.items():
        matrices[:, row, column] = values
    return matrices

"""GroupNorm on channels-last images, as one Triton kernel each way. Importing needs Triton.

torch's kernel converts to float32 and to channels-first and back, which takes longer than the
convolutions around it. Here a program owns a block of whole groups in one image. It sums over
the pixels in float32, and then goes over them again to write its result.
"""

from typing import Any

import torch
import triton  # type: ignore[import-untyped]
import triton.language as tl  # type: ignore[import-untyped]
from torch import Tensor


def group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Normalise images whose channels are a multiple of 16, in groups of a power of two."""
    result: Tensor = _GroupNorm.apply(x, groups, weight, bias, eps)
    return result


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        y, moments = torch.empty_like(x), weight.new_empty((len(x), 2, x.shape[1]))
        _launch(_forward, groups, x, weight, bias, y, moments, eps)
        ctx.save_for_backward(x, weight, moments)
        ctx.groups = groups
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, moments = ctx.saved_tensors
        dy = dy.contiguous(memory_format=torch.channels_last)
        dx, sums = torch.empty_like(x), torch.empty_like(moments)
        _launch(_backward, ctx.groups, x, weight, dy, dx, moments, sums)
        dweight, dbias = sums.sum(dim=0)  # atomic adds in the kernel would not be repeatable
        return dx, None, dweight, dbias, None


def _launch(kernel: Any, groups: int, x: Tensor, *others: Tensor | float) -> None:
    count, channels, height, width = x.shape
    pixels, group = height * width, channels // groups
    block = max(16, group)  # 16 values of bfloat16 are the least that memory delivers
    rows = min(4096 // block, max(16, triton.next_power_of_2(pixels)))
    kernel[count, channels // block](
        x, *others, pixels, channels, group, block, rows, num_warps=max(1, rows * block // 512)
    )


@triton.jit  # type: ignore[untyped-decorator]
def _group_mean(
    sums: tl.tensor, pixels: tl.tensor, group: tl.tensor, block: tl.constexpr
) -> tl.tensor:
    """Turn each channel's sum over the pixels into the mean of its group."""
    member = tl.arange(0, block) // group
    together = member[:, None] == member[None, :]
    return tl.sum(tl.where(together, sums[None, :], 0.0), axis=1) / (pixels * group)


@triton.jit  # type: ignore[untyped-decorator]
def _tile(
    first: tl.tensor, pixels: tl.tensor, channels: tl.tensor, channel: tl.tensor, rows: tl.constexpr
) -> tl.tuple:
    """Return the offsets of some pixels in this program's image, and which of them exist."""
    pixel = first + tl.arange(0, rows)[:, None]
    offsets = (tl.program_id(0).to(tl.int64) * pixels + pixel) * channels + channel[None, :]
    return offsets, pixel < pixels


@triton.jit(do_not_specialize=["pixels", "group"])  # type: ignore[untyped-decorator]
def _forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    moments: tl.tensor,
    eps: tl.tensor,
    pixels: tl.tensor,
    channels: tl.tensor,
    group: tl.tensor,
    block: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    channel = tl.program_id(1) * block + tl.arange(0, block)
    total, squares = tl.zeros((rows, block), tl.float32), tl.zeros((rows, block), tl.float32)
    for first in range(0, pixels, rows):
        at, inside = _tile(first, pixels, channels, channel, rows)
        values = tl.load(x + at, inside, 0.0).to(tl.float32)
        total += values
        squares += values * values
    mean = _group_mean(tl.sum(total, axis=0), pixels, group, block)
    # The subtraction loses less in float32 than rounding the input to bfloat16 has lost.
    variance = _group_mean(tl.sum(squares, axis=0), pixels, group, block) - mean * mean
    scale = tl.rsqrt(tl.maximum(variance, 0.0) + eps)
    saved = tl.program_id(0) * 2 * channels + channel
    tl.store(moments + saved, mean)
    tl.store(moments + saved + channels, scale)
    gain, offset = scale * tl.load(weight + channel), tl.load(bias + channel)
    for first in range(0, pixels, rows):
        at, inside = _tile(first, pixels, channels, channel, rows)
        values = tl.load(x + at, inside, 0.0).to(tl.float32)
        tl.store(y + at, (values - mean[None, :]) * gain[None, :] + offset[None, :], inside)


@triton.jit(do_not_specialize=["pixels", "group"])  # type: ignore[untyped-decorator]
def _backward(
    x: tl.tensor,
    weight: tl.tensor,
    dy: tl.tensor,
    dx: tl.tensor,
    moments: tl.tensor,
    sums: tl.tensor,
    pixels: tl.tensor,
    channels: tl.tensor,
    group: tl.tensor,
    block: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    channel = tl.program_id(1) * block + tl.arange(0, block)
    saved = tl.program_id(0) * 2 * channels + channel
    mean, scale = tl.load(moments + saved)[None, :], tl.load(moments + saved + channels)[None, :]
    total, products = tl.zeros((rows, block), tl.float32), tl.zeros((rows, block), tl.float32)
    for first in range(0, pixels, rows):
        at, inside = _tile(first, pixels, channels, channel, rows)
        slopes = tl.load(dy + at, inside, 0.0).to(tl.float32)
        total += slopes
        products += slopes * (tl.load(x + at, inside, 0.0).to(tl.float32) - mean) * scale
    dweight, dbias = tl.sum(products, axis=0), tl.sum(total, axis=0)
    gain = tl.load(weight + channel)
    tl.store(sums + saved, dweight)
    tl.store(sums + saved + channels, dbias)
    # With z the normalised input and g = weight * dy: dx = scale * (g - mean(g) - z mean(g z)).
    level = _group_mean(gain * dbias, pixels, group, block)[None, :]
    tilt = _group_mean(gain * dweight, pixels, group, block)[None, :]
    for first in range(0, pixels, rows):
        at, inside = _tile(first, pixels, channels, channel, rows)
        slopes = tl.load(dy + at, inside, 0.0).to(tl.float32) * gain[None, :]
        normalised = (tl.load(x + at, inside, 0.0).to(tl.float32) - mean) * scale
        tl.store(dx + at, scale * (slopes - level - normalised * tilt), inside)

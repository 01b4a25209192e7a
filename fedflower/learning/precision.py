"""How a device computes a training step: in which precision, and the same way each time."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal

import torch
from numpy.random import Generator

from fedflower.errors import setting_error

Precision = Literal["auto", "float32", "bfloat16"]


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[object]:
    """Return the context for forward passes. ``auto`` is bfloat16 on a CUDA GPU that has it."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "float32" or (precision == "auto" and not native):
        return nullcontext()
    if device.type == "cuda" and not native:
        raise setting_error(
            "precision", precision, "this GPU has no bfloat16; use auto or float32."
        )
    # A cached cast would outlive a CUDA graph's capture, and one made without gradients
    # would cut a later pass off from the weights.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


@contextmanager
def repeatable(device: torch.device, rng: Generator) -> Iterator[None]:
    """Seed the generator that dropout draws from, and keep cuDNN to a fixed order of sums."""
    seed = int(rng.integers(2**63))
    if device.type == "cpu":
        # torch.manual_seed formats a stack trace for each kind of GPU that has not started.
        torch.default_generator.manual_seed(seed)
        yield
        return
    torch.manual_seed(seed)
    before, torch.backends.cudnn.deterministic = torch.backends.cudnn.deterministic, True
    try:
        yield
    finally:
        torch.backends.cudnn.deterministic = before

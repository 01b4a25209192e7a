"""Choosing the device and its precision, and moving arrays to and from it."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from fedflower.errors import RunError, setting_error

Weights = dict[str, NDArray[Any]]
Precision = Literal["auto", "float32", "bfloat16"]

# torch keeps pinned memory for good, so an array as large as a data set goes without.
MOST_PINNED_BYTES = 2**25


def pick_device(name: str) -> torch.device:
    """Return the device that the ``device`` setting asks for.

    ``auto`` prefers a CUDA GPU. It never takes Apple's MPS, which is untested.
    """
    if name == "cpu":
        return torch.device("cpu")
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if name == "auto":
        return torch.device("cuda" if present["cuda"] else "cpu")
    if not present[name]:
        raise setting_error(
            "device", name, "torch finds no such GPU on this machine; use cpu or auto."
        )
    return torch.device(name)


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


def seed_of(rng: Generator) -> int:
    """Draw a seed for torch's generator."""
    return int(rng.integers(2**63))


@contextmanager
def repeatable(device: torch.device, rng: Generator) -> Iterator[None]:
    """Seed the generator that dropout draws from, and keep cuDNN to a fixed order of sums."""
    seed = seed_of(rng)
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


@contextmanager
def out_of_memory_advice() -> Iterator[None]:
    """Turn torch's report of a full GPU into an error that names the settings to lower."""
    try:
        yield
    except RuntimeError as error:
        # With too little left even to start, CUDA and cuBLAS fail before torch's allocator does.
        signs = ("CUDA error: out of memory", "_ALLOC_FAILED", "MPS backend out of memory")
        if not (isinstance(error, torch.OutOfMemoryError) or any(s in str(error) for s in signs)):
            raise
        raise RunError(
            "the GPU ran out of memory. Lower batch-size, server-batch-size, workers or "
            "image-size, choose a smaller model, or set device = cpu."
        ) from error


def to_device(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy an array, which may be read-only, to the device, without waiting for a GPU."""
    if device.type != "cuda" or array.nbytes > MOST_PINNED_BYTES:
        return torch.from_numpy(np.array(array, order="C")).to(device)
    # A copy from ordinary memory would first wait for all the work that the GPU has queued.
    dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
    pinned = torch.empty(array.shape, dtype=dtype, pin_memory=True)
    pinned.numpy()[...] = array
    return pinned.to(device, non_blocking=True)


def weights_of(
    model: torch.nn.Module, without: Collection[str] = (), *, copy: bool = True
) -> Weights:
    """Return the model's ``state_dict`` as NumPy arrays. Without ``copy``, a CPU's are views."""
    state = {name: t for name, t in model.state_dict().items() if name not in without}
    if not (gpus := {t.device for t in state.values() if t.is_cuda}):
        as_array = np.array if copy else np.asarray
        return {name: as_array(t.cpu().numpy(), order="C") for name, t in state.items()}
    # These land in pinned memory, which the arrays then keep: one wait, and no second copy.
    copies = {n: t.contiguous().to("cpu", non_blocking=True, copy=True) for n, t in state.items()}
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    return {name: t.numpy() for name, t in copies.items()}


@torch.no_grad()
def load_weights(
    model: torch.nn.Module, weights: Mapping[str, NDArray[Any]], without: Collection[str] = ()
) -> None:
    """Copy arrays into the model's tensors, strictly. Those ``without`` stay as they are."""
    tensors = {name: t for name, t in tensors_of(model).items() if name not in without}
    if tensors.keys() != weights.keys() or any(
        t.shape != weights[n].shape for n, t in tensors.items()
    ):
        # torch knows of tied and unsaved tensors, and says what does not fit.
        state = {name: t for name, t in model.state_dict().items() if name in without}
        state |= {name: torch.from_numpy(np.array(a)) for name, a in weights.items()}
        model.load_state_dict(state)
        return
    for name, tensor in tensors.items():
        if tensor.is_cpu:  # torch would first copy a message's array, which is read-only
            np.copyto(tensor.detach().numpy(), weights[name], casting="unsafe")
            torch.autograd.graph.increment_version(tensor)
        else:
            tensor.copy_(to_device(weights[name], tensor.device))


def tensors_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the model's parameters and buffers, in one walk where torch's methods take two."""
    return {
        f"{path}.{name}" if path else name: tensor
        for path, layer in model.named_modules()
        for name, tensor in (*layer._parameters.items(), *layer._buffers.items())
        if tensor is not None
    }

"""Choosing the device, and moving arrays to and from it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedflower.errors import wrong

Weights = dict[str, NDArray[Any]]


def pick_device(name: str) -> torch.device:
    """Return the device that the ``device`` setting asks for; ``auto`` prefers a GPU."""
    if name == "cpu":
        return torch.device("cpu")
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if name == "auto":
        return torch.device(next((kind for kind in present if present[kind]), "cpu"))
    if not present[name]:
        raise wrong("device", name, "torch finds no such GPU on this machine; use cpu or auto.")
    return torch.device(name)


def to_device(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy an array, which may be read-only, to the device."""
    return torch.from_numpy(np.array(array, order="C")).to(device)


def weights_of(model: torch.nn.Module) -> Weights:
    """Return a copy of the model's ``state_dict`` as NumPy arrays."""
    return {name: np.array(t.cpu().numpy(), order="C") for name, t in model.state_dict().items()}


def load_weights(model: torch.nn.Module, weights: Mapping[str, NDArray[Any]]) -> None:
    """Load arrays into the model, strictly."""
    model.load_state_dict({name: torch.from_numpy(np.array(a)) for name, a in weights.items()})

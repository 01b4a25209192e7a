"""The samples that a node learns from: a tensor, or images that are read a batch at a time."""

import math
from typing import Any

import torch
from torch import Tensor

from fedflower.data.dataset import AnyImages
from fedflower.data.stored import StoredImages
from fedflower.learning.devices import to_device

# Stored images beyond this stay in their file. On a GPU, each read would make a step wait.
MOST_BYTES, MOST_BYTES_ON_A_GPU = 2**25, 2**30


class StoredSamples:
    """Stands in for a tensor of 8-bit images. Indexing it gives a real one, on the device."""

    def __init__(self, images: StoredImages, device: torch.device) -> None:
        self._images, self.device, self.shape = images, device, images.shape

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: Tensor | slice) -> Tensor:
        return to_device(self._images[_on_the_host(index)], self.device)

    def subset(self, index: Tensor | slice) -> "StoredSamples":
        """Return some of the images, without reading them."""
        return StoredSamples(self._images.subset(_on_the_host(index)), self.device)


Samples = Tensor | StoredSamples


def samples_on(images: AnyImages, device: torch.device) -> Samples:
    """Return images for a device: all at once, unless they are many and in a file."""
    most = MOST_BYTES if device.type == "cpu" else MOST_BYTES_ON_A_GPU
    if isinstance(images, StoredImages) and images.nbytes > most:
        return StoredSamples(images, device)
    return to_device(images[:], device)


def subset(samples: Samples, index: Tensor | slice) -> Samples:
    """Return some of the samples. Stored ones stay in their file."""
    return samples[index] if isinstance(samples, Tensor) else samples.subset(index)


def values_in_one(samples: Samples) -> int:
    """Return how many numbers make up one sample."""
    return math.prod(samples.shape[1:])


def _on_the_host(index: Tensor | slice) -> Any:
    return index.cpu().numpy() if isinstance(index, Tensor) else index

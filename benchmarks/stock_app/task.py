"""The model, the data, and the loops that train and test."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler, WeightedRandomSampler
from torchvision import transforms

BATCH, EVALUATION_BATCH = 32, 256
THRESHOLD = 0.95

_shift = transforms.RandomCrop(28, padding=3, padding_mode="reflect")
_normalise = transforms.Normalize((0.1307,), (0.3081,))
PLAIN = transforms.Compose([transforms.ToTensor(), _normalise])
WEAK = transforms.Compose([_shift, transforms.ToTensor(), _normalise])
STRONG = transforms.Compose(
    [
        _shift,
        transforms.RandAugment(num_ops=2, magnitude=15),  # the mean of fedflower's strengths
        transforms.ToTensor(),
        transforms.RandomErasing(p=1, scale=(0.13, 0.13), ratio=(1, 1), value=0.5),
        _normalise,
    ]
)

Batches = Iterable[tuple[Tensor, Tensor]]


def new_model() -> nn.Module:
    """Return the network that fedflower calls ``cnn,depth=3``."""
    layers: list[nn.Module] = []
    for before, after in ((1, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(2)]
        layers += [nn.GroupNorm(4, after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(576, 128), nn.ReLU(), nn.Linear(128, 10))


class Images(Dataset[tuple[Tensor, int]]):
    """Images in memory, served as torchvision's ``MNIST`` serves them."""

    def __init__(
        self, images: NDArray[Any], labels: NDArray[Any], view: Callable[[Image.Image], Tensor]
    ) -> None:
        self.images, self.labels, self.view = images, labels, view

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.view(Image.fromarray(self.images[index])), int(self.labels[index])


@functools.cache
def _archive(path: str) -> dict[str, NDArray[Any]]:
    """Read the file once in each process, as the tutorials keep their data set."""
    return dict(np.load(path))


def load(path: str, name: str, view: Callable[[Image.Image], Tensor]) -> Images:
    """Return the images of ``server``, ``client-N`` or ``test``."""
    data = _archive(path)
    return Images(data[f"{name}-images"], data[f"{name}-labels"], view)


def shuffled(data: Images, steps: int) -> Batches:
    """Return this many batches, from shuffled passes."""
    return DataLoader(data, BATCH, sampler=RandomSampler(data, num_samples=steps * BATCH))


def pseudo_labelled(model: nn.Module, data: Images, steps: int) -> tuple[Batches, int]:
    """Return class-balanced strong views with confident pseudo-labels, and their number."""
    confidence, pseudo_labels = _logits(model, data).softmax(dim=1).max(dim=1)
    accepted = (confidence >= THRESHOLD).numpy()
    kept = Images(data.images[accepted], pseudo_labels.numpy()[accepted], STRONG)
    if not len(kept):
        return [], 0
    weights = 1 / np.bincount(kept.labels)[kept.labels]
    sampler = WeightedRandomSampler(weights.tolist(), steps * BATCH)
    return DataLoader(kept, BATCH, sampler=sampler), len(kept)


def train(model: nn.Module, batches: Batches, rate: Callable[[int], float]) -> None:
    """Take a step on each batch, at the learning rate that ``rate`` gives for its number."""
    optimiser = torch.optim.SGD(model.parameters(), momentum=0.9, nesterov=True, weight_decay=5e-4)
    model.train()
    for step, (images, labels) in enumerate(batches):
        optimiser.param_groups[0]["lr"] = rate(step)
        optimiser.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(model(images), labels))
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()


def cosine(server_round: int, rounds: int, steps: int) -> Callable[[int], float]:
    """Return the learning rate for each local step in a round."""
    return lambda step: 0.05 * (1 + math.cos(math.pi * (server_round - 1 + step / steps) / rounds))


def accuracy(model: nn.Module, data: Images) -> float:
    """Return the share of images that the model classifies correctly."""
    return float((_logits(model, data).argmax(dim=1).numpy() == data.labels).mean())


@torch.no_grad()
def _logits(model: nn.Module, data: Images) -> Tensor:
    model.eval()
    return torch.cat([model(images) for images, _ in DataLoader(data, EVALUATION_BATCH)])

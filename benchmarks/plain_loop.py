"""The baseline: a client written as Flower's PyTorch tutorials write one.

It transforms one Pillow image at a time with torchvision, batches with a DataLoader, and
trains in float32 with torch.optim.SGD. Its views follow the same recipe as fedflower's.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms

Transform = Callable[[Image.Image], Tensor]
Weights = dict[str, NDArray[Any]]


def weak_and_strong(
    side: int, mean: tuple[float, ...], std: tuple[float, ...], operations: int = 1
) -> tuple[Transform, Transform]:
    """Return the two transforms.

    fedflower applies each of two operations to half the images, so one for every image is the
    same work. torchvision's default is two.
    """
    move = [
        transforms.RandomHorizontalFlip(),
        transforms.RandomCrop(side, padding=side // 8, padding_mode="reflect"),
    ]
    finish = [transforms.ToTensor(), transforms.Normalize(mean, std)]
    square = transforms.RandomErasing(p=1, scale=(0.25, 0.25), ratio=(1, 1))
    distort = transforms.RandAugment(num_ops=operations)
    return transforms.Compose(move + finish), transforms.Compose([*move, distort, *finish, square])


class Partition(Dataset[tuple[Tensor | int, ...]]):
    """Images decoded once and held in memory. An item is each view of one, and its label."""

    def __init__(self, images: NDArray[Any], labels: NDArray[Any], *views: Transform) -> None:
        self.images = [Image.fromarray(image.transpose(1, 2, 0).squeeze()) for image in images]
        self._labels, self._views = labels.tolist(), views

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor | int, ...]:
        return *(view(self.images[index]) for view in self._views), self._labels[index]


def loader(partition: Partition, steps: int, size: int, workers: int = 0) -> DataLoader[Any]:
    """Return a loader of full batches. Its worker processes live on between messages."""
    return DataLoader(
        partition,
        batch_size=size,
        sampler=RandomSampler(partition, num_samples=steps * size),
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=workers > 0,
    )


def train(
    model: nn.Module,
    weights: Mapping[str, NDArray[Any]],
    batches: DataLoader[Any],
    threshold: float,
    **sgd: Any,
) -> tuple[Weights, float]:
    """Serve one message. With two views of each image, learn from pseudo-labels (FixMatch)."""
    device = next(model.parameters()).device
    model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    optimiser = torch.optim.SGD(model.parameters(), **sgd)
    model.train()
    total = 0.0
    for batch in batches:
        *views, labels = (tensor.to(device) for tensor in batch)
        optimiser.zero_grad()
        if len(views) == 1:
            loss = functional.cross_entropy(model(views[0]), labels)
        else:
            weak, strong = model(torch.cat(views)).chunk(2)
            confidence, pseudo_labels = weak.detach().softmax(dim=1).max(dim=1)
            losses = functional.cross_entropy(strong, pseudo_labels, reduction="none")
            loss = (losses * (confidence >= threshold)).mean()
        torch.autograd.backward(loss)
        optimiser.step()
        total += loss.item()
    return {name: t.cpu().numpy() for name, t in model.state_dict().items()}, total / len(batches)

"""The workloads on which fedflower is timed beside Apple's pfl. This file needs only torch."""

from collections.abc import Callable
from typing import NamedTuple

from torch import nn


def cnn() -> nn.Module:
    """Return the network of pfl's CIFAR-10 benchmark, with 1,626,442 parameters."""
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Dropout(0.25), nn.Flatten()),
        *(nn.Linear(64 * 14 * 14, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10)),
    )


def mlp() -> nn.Module:
    """Return dense layers of 0.4 MB."""
    return nn.Sequential(
        *(nn.Flatten(), nn.Linear(256, 256), nn.ReLU()),
        *(nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


class Workload(NamedTuple):
    """Flat FedAvg with plain SGD. Each client holds ``batches`` batches, and makes whole passes."""

    network: Callable[[], nn.Module]
    shape: tuple[int, int, int]
    clients: int
    sampled: int
    batch_size: int
    batches: int
    steps: int
    rounds: int
    engine: str


LR = 0.1
WORKLOADS = {
    "cifar": Workload(cnn, (3, 32, 32), 1000, 50, 10, 5, 5, 5, "simulation"),
    "one-step": Workload(mlp, (1, 16, 16), 100, 100, 13, 1, 1, 12, "in-process"),
    "ten-steps": Workload(mlp, (1, 16, 16), 100, 100, 13, 1, 10, 6, "in-process"),
}

"""A user's file with a plug-in of each kind."""

from dataclasses import dataclass

import numpy as np
import torch
from flwr.serverapp import strategy
from torch import nn

from fedflower.strategies import HierarchicalStrategy


def scaled(updates, counts, by=1.0):
    return by * np.mean(updates, axis=0)


def shrink(updates, counts):
    return [update / 2 for update in updates]


class Heavy:
    def __init__(self):
        self.velocity = 0

    def __call__(self, updates, counts):
        self.velocity = self.velocity / 2 + np.mean(updates, axis=0)
        return self.velocity


class Saved(Heavy):
    def state_dict(self):
        return {"velocity": self.velocity, "spare": None}

    def load_state_dict(self, state):
        self.velocity, _ = state["velocity"], state["spare"]


@dataclass(slots=True)
class Slotted:
    velocity: object = 0

    __call__ = Heavy.__call__


class Torchy(nn.Module):
    velocity = 0
    forward = Heavy.__call__


def heavy(keep=0.5):
    velocity = 0

    def rule(updates, counts):
        nonlocal velocity
        velocity = velocity * keep + np.mean(updates, axis=0)
        return velocity

    return rule


def private(side="Server"):
    wrapper = getattr(strategy, f"DifferentialPrivacy{side}SideFixedClipping")
    return wrapper(strategy.FedAdam(), 0.0, 1.0, 4)  # noise is secret, and would never repeat


class Tutorial(strategy.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        config["lr"] = 0.5
        return super().configure_train(server_round, arrays, config, grid)


class Louder(HierarchicalStrategy):
    def __init__(self, *args, mu=0.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.mu = mu

    def configure_train(self, server_round, arrays, config, grid):
        config["proximal-mu"] = self.mu
        return super().configure_train(server_round, arrays, config, grid)


class Net(nn.Module):
    def __init__(self, in_channels, num_classes, width=4):
        super().__init__()
        self.conv, self.out = nn.Conv2d(in_channels, width, 3), nn.LazyLinear(num_classes)

    def forward(self, x):
        return self.out(self.conv(x).relu().view(len(x), -1))


def agree(model, weak, strong, labels, weight=1.0):
    assert labels is None
    return weight * (model(weak).softmax(1).detach() - model(strong).softmax(1)).square().mean()


def smooth(model, weak, strong, labels):
    return nn.functional.cross_entropy(model(weak), labels, label_smoothing=0.1)


smooth.supervised = True


def stripes(count=60):
    labels = np.arange(count) % 2
    images = np.random.randint(60, size=(count, 8, 8))  # noqa: NPY002
    images[labels == 1, ::2] += 190
    return {"x_train": images.astype(np.uint8), "y_train": labels}


def tensors():
    data = stripes()
    pairs = torch.from_numpy(data["x_train"])[:, None] / 255, torch.from_numpy(data["y_train"])
    return torch.utils.data.TensorDataset(*pairs), torch.utils.data.TensorDataset(*pairs)


def in_turn(labels, clients, rng):
    return [np.arange(k, len(labels), clients) for k in range(clients)]


def lazy(update, honest, rng):
    return update * rng.random()

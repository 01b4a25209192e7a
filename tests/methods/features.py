"""A federation of made-up features, which calls a mixture's hooks and checks with no message."""

import numpy as np
import torch

from fedflower.methods.base import LocalData, MethodContext
from strategies.checks import ClassModel, checked_class_sums, checked_products

CLASSES, SIZE = 4, 24
CENTRES = 3 * np.random.default_rng(0).normal(size=(CLASSES, SIZE)) / np.sqrt(SIZE / 2)


def draw(rng, labels):
    return torch.tensor(CENTRES[labels] + rng.normal(size=(len(labels), SIZE)) + 5).float()


def site(rng, images=120, classes=range(CLASSES), labels=()):
    labels = np.array(labels, np.int64)
    unlabelled = draw(rng, rng.choice(classes, images))
    return LocalData(unlabelled, draw(rng, labels), torch.tensor(labels))


class Federation:
    def __init__(self, method, sites, labels=(0, 1, 2, 3) * 4, seed=0):
        self.method, self.sites, rng = method, sites, np.random.default_rng([seed, 1])
        self.head = torch.nn.Linear(SIZE, CLASSES)
        labels = np.array(labels, np.int64)
        of_server = draw(rng, labels), torch.tensor(labels)
        method.context = MethodContext(self.head, CLASSES, lambda: of_server)
        self.state, self.suspects = method.initial_server_state(self.head), {}
        self.test_labels = np.arange(2000) % CLASSES
        self.test = draw(rng, self.test_labels)

    def sums_of(self, data):
        self.method.on_train_start(self.head, self.state)
        self.objective = self.method.objective(self.head, data, None, None)
        return {
            k: np.array(torch.as_tensor(v).numpy())
            for k, v in self.method.on_train_end(self.head).items()
        }

    def checked(self, sent, noise=None):
        rows = {name: np.stack([each[name] for each in sent]) for name in sent[0]}
        if "means" not in self.state:
            return checked_products(rows, noise or {})
        return checked_class_sums(rows, self.model, noise or {})

    @property
    def model(self):
        names = "means", "counts", "label_weight"
        return ClassModel(*(self.state[name].double().numpy() for name in names), "abcd")

    def run(self, rounds=5, forge=lambda sent: sent):
        for _ in range(rounds):
            noise = {k: each.noise for k, each in self.method.releases(self.state).items()}
            total, suspects = self.checked(forge(list(map(self.sums_of, self.sites))), noise)
            self.suspects |= suspects
            total = {name: torch.tensor(each).clamp(-3e38, 3e38) for name, each in total.items()}
            self.state = self.method.update_server_state(self.state, total, len(self.sites))
        return self

    def accuracy(self, of=range(CLASSES)):
        is_right = self.head(self.test).argmax(dim=1).numpy() == self.test_labels
        return is_right[np.isin(self.test_labels, of)].mean()

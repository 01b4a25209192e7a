"""Flat FedAvg in Apple's pfl, for overhead.py, which runs it in an environment that has pfl.

Its argument is JSON with the arguments of ``main``. It prints the seconds of each round.
"""

import json
import sys
import time
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn


class Network(nn.Sequential):
    """Dense layers, with the two methods that pfl calls."""

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return the loss of a batch."""
        return nn.functional.cross_entropy(self(images), labels.long())

    @torch.no_grad()
    def metrics(self, images: Tensor, labels: Tensor) -> dict[str, Any]:
        """Return the loss as a metric."""
        return {"loss": Weighted(self.loss(images, labels).item(), 1)}


class Clock(TrainingProcessCallback):  # type: ignore[misc]
    """Notes when each round ends."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Any]:
        """Note the time, and let the run go on."""
        self.ends.append(time.perf_counter())
        return False, Metrics()


def main(data: str, widths: list[int], rounds: int, batch_size: int, steps: int, lr: float) -> None:
    """Train all the clients in ``data`` in each round, with no evaluation after the first."""
    torch.set_num_threads(1)
    saved = np.load(data)
    images, labels = torch.from_numpy(saved["images"]), torch.from_numpy(saved["labels"])
    held = {k: [images[k], labels[k]] for k in range(len(images))}
    users = FederatedDataset.from_slices(held, get_user_sampler("minimize_reuse", list(held)))
    layers: list[nn.Module] = [nn.Flatten()]
    for before, after in pairwise(widths):
        layers += [nn.Linear(before, after), nn.ReLU()]
    network, clock = Network(*layers[:-1]), Clock()
    FederatedAveraging().run(
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=rounds,
            evaluation_frequency=rounds,
            train_cohort_size=len(held),
            val_cohort_size=0,
        ),
        backend=SimulatedBackend(users, None, postprocessors=[WeightByDatapoints()]),
        model=PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), 1.0)),
        model_train_params=NNTrainHyperParams(
            local_batch_size=batch_size,
            local_num_epochs=steps,  # a client holds one batch
            local_learning_rate=lr,
        ),
        model_eval_params=NNEvalHyperParams(local_batch_size=None),
        callbacks=[clock],
        send_metrics_to_platform=False,
    )
    print(json.dumps([end - before for before, end in pairwise(clock.ends)]))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

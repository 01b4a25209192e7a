"""A workload in Apple's pfl, for against_pfl.py, which runs it in an environment that has pfl.

Its arguments are the workload's name, an .npz file and the threads. It prints each round's seconds.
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
from workloads import LR, WORKLOADS


class Network(nn.Sequential):
    """A network with the two methods that pfl calls."""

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


def main(name: str, data: str, threads: str) -> None:
    """Train on images that are normalised first, with no evaluation after the first round."""
    torch.set_num_threads(int(threads))
    work, saved = WORKLOADS[name], np.load(data)
    images, labels = torch.from_numpy(saved["x_train"]).float(), torch.from_numpy(saved["y_train"])
    images = (images - images.mean()) / images.std()
    shares = zip(images.chunk(work.clients), labels.chunk(work.clients), strict=True)
    held = dict(enumerate(map(list, shares)))
    users = FederatedDataset.from_slices(held, get_user_sampler("minimize_reuse", list(held)))
    network, clock = Network(work.network()), Clock()
    FederatedAveraging().run(
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=work.rounds,
            evaluation_frequency=work.rounds,
            train_cohort_size=work.sampled,
            val_cohort_size=0,
        ),
        backend=SimulatedBackend(users, None, postprocessors=[WeightByDatapoints()]),
        model=PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), 1.0)),
        model_train_params=NNTrainHyperParams(
            local_batch_size=work.batch_size,
            local_num_epochs=work.steps // work.batches,
            local_learning_rate=LR,
        ),
        model_eval_params=NNEvalHyperParams(local_batch_size=None),
        callbacks=[clock],
        send_metrics_to_platform=False,
    )
    print(json.dumps([end - before for before, end in pairwise(clock.ends)]))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""FedAvg's local training (McMahan et al. 2017, arXiv 1602.05629).

loss = cross_entropy(model(weak(x)), y)
"""

from dataclasses import dataclass

from fedflower.methods.base import Method


@dataclass(kw_only=True)
class Supervised(Method):
    """Ordinary federated learning: clients have a label for every image."""

    supervised = True


@dataclass(kw_only=True)
class LabelsOnly(Method):
    """The baseline: the same steps on the same views of the labels, and no unlabelled image."""

"""Training methods, one to a file: which loss a client minimises on what it holds."""

from fedflower.core import registry
from fedflower.methods.base import Method
from fedflower.methods.fixmatch import FixMatch
from fedflower.methods.self_training import SelfTraining
from fedflower.methods.semifl import SemiFL
from fedflower.methods.supervised import LabelsOnly, Supervised

METHODS: registry.Registry[Method] = {
    "alternate": SemiFL,
    "consistency": FixMatch,
    "self-training": SelfTraining,
    "supervised": Supervised,
    "labels-only": LabelsOnly,
}

"""Training methods, one to a file: which loss a client minimises on what it holds."""

import functools

from fedflower.core import registry
from fedflower.methods.adaptive import Adaptive
from fedflower.methods.base import Method
from fedflower.methods.fixmatch import FixMatch
from fedflower.methods.fl2 import FL2
from fedflower.methods.gaussian_mixture import GaussianMixture
from fedflower.methods.label_shift import LabelShift
from fedflower.methods.self_training import SelfTraining
from fedflower.methods.semifl import SemiFL
from fedflower.methods.supervised import LabelsOnly, Supervised

METHODS: registry.Registry[Method] = {
    "alternate": SemiFL,
    "semifl": functools.partial(SemiFL, mix=0.75, balance=0.0),  # with the paper's options
    "adaptive": Adaptive,
    "fl2": FL2,
    "label-shift": LabelShift,
    "gaussian-mixture": GaussianMixture,
    "consistency": FixMatch,
    "fixmatch": FixMatch,
    "self-training": SelfTraining,
    "supervised": Supervised,
    "labels-only": LabelsOnly,
}

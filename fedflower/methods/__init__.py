"""Training methods, one to a file: which loss a client minimises on what it holds."""

import functools

from fedflower.core import registry
from fedflower.core.import_paths import is_plugin
from fedflower.methods.adaptive import Adaptive
from fedflower.methods.base import Method
from fedflower.methods.fixmatch import FixMatch
from fedflower.methods.fl2 import FL2
from fedflower.methods.gaussian_mixture import Discriminant, GaussianMixture
from fedflower.methods.label_shift import LabelShift
from fedflower.methods.plugins import method_plugin
from fedflower.methods.self_training import SelfTraining
from fedflower.methods.semifl import SemiFL
from fedflower.methods.supervised import LabelsOnly, Supervised

__all__ = ["METHODS", "Method", "build_method"]

METHODS: registry.Registry[Method] = {
    "alternate": SemiFL,
    "semifl": functools.partial(SemiFL, mix=0.75, balance=0.0),  # with the paper's options
    "adaptive": Adaptive,
    "fl2": FL2,
    "label-shift": LabelShift,
    "gaussian-mixture": GaussianMixture,
    "discriminant": Discriminant,
    "consistency": FixMatch,
    "fixmatch": FixMatch,
    "self-training": SelfTraining,
    "supervised": Supervised,
    "labels-only": LabelsOnly,
}


def build_method(spec: str) -> Method:
    """Return the built-in method or the plug-in that the setting names."""
    method = method_plugin(spec) if is_plugin(spec) else registry.build("method", spec, METHODS)
    method.spec = spec
    return method

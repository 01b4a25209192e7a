"""Training methods, one to a file: which loss a client minimises on what it holds."""

import dataclasses
import functools

from fedflower.core import registry
from fedflower.core.import_paths import is_plugin
from fedflower.errors import setting_error
from fedflower.methods.adaptive import Adaptive
from fedflower.methods.base import Method
from fedflower.methods.fixmatch import FixMatch
from fedflower.methods.fl2 import FL2
from fedflower.methods.gaussian_mixture import Discriminant, GaussianMixture
from fedflower.methods.label_shift import LabelShift
from fedflower.methods.plugins import method_plugin
from fedflower.methods.private_mixture import PrivateMixture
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


def with_image_privacy(method: Method, deviation: float, rounds: int) -> Method:
    """Return the method's private form, whose rounds together have this noise multiplier."""
    if type(method) is not GaussianMixture:
        advice = (
            "image privacy needs sums that bound each image's part, which only gaussian-mixture "
            "has (--preset photos). A method that takes steps offers privacy for whole clients: "
            "gaussian,clip=C,noise=Z,delta=D."
        )
        raise setting_error("method", method.spec, advice)
    private = PrivateMixture(**dataclasses.asdict(method), deviation=deviation, rounds=rounds)
    private.spec = method.spec
    return private

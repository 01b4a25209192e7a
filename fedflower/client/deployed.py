"""A deployed client: its own files or its share of a named set, trained as its parent says."""

import functools
import hashlib
import sys
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedflower.client import run_spec
from fedflower.client.trainer import Clients
from fedflower.config.settings import Value
from fedflower.core.files import absolute
from fedflower.data.dataset import UNLABELLED, Dataset
from fedflower.data.files.own import load_share
from fedflower.data.partition.indices import Holdings
from fedflower.errors import InputError, plain, wrong
from fedflower.experiment.allocation import all_labelled
from fedflower.experiment.components import Experiment
from fedflower.learning.devices import Weights

# What a node's own config may set. ``data`` is its own files.
LOCAL = ("data-dir", "model", "method", "device", "threads")


class Device(NamedTuple):
    """A client that is ready to train, and how many images it holds."""

    clients: Clients
    size: int


def device_for(text: str, party: int, node_config: Mapping[str, Value]) -> Device:
    """Return the client that a brief asks for, or raise ``InputError`` with what does not fit."""
    own = tuple((key, node_config[key]) for key in LOCAL if key in node_config)
    return _device(text, party, str(node_config.get("data", "")), own)


def digest_of(weights: Weights) -> str:
    """Return a digest of a model's names and shapes."""
    layout = [(name, array.shape) for name, array in weights.items()]
    return hashlib.sha256(repr(layout).encode()).hexdigest()


@functools.lru_cache(maxsize=1)
def _device(text: str, party: int, data: str, own: tuple[tuple[str, Value], ...]) -> Device:
    brief = run_spec.read(text)
    keys = run_spec.FOR_TRAINING if data else (*run_spec.FOR_TRAINING, *run_spec.SHARING)
    settings = brief.settings_for(keys, dict(own))
    if not 0 <= party < settings.clients:
        advice = (
            f"the cloud has clients = {settings.clients}, so ids end at {settings.clients - 1}."
        )
        raise wrong("client-id", party, advice)
    if data:
        held_out = settings.fraction_test if settings.fraction_evaluate else 0
        train, test, notes = load_share(absolute(data), brief.classes, brief.shape, held_out, party)
        for note in notes:
            print(f"Warning: {plain(note)}", file=sys.stderr)
        dataset = Dataset(train, test, brief.classes, brief.mean, brief.std, brief.mirror)
        labelled = np.flatnonzero(dataset.train.labels != UNLABELLED)
        if all_labelled(settings) and not len(labelled):
            advice = f"the cloud's method is {settings.method}, and none of its images has a label."
            raise wrong("data", data, advice)
        everything, nothing = np.arange(len(dataset.train)), np.empty(0, np.int64)
        edges = np.zeros(party + 1, np.int64)
        holdings = Holdings(nothing, (*[nothing] * party, everything), edges, labelled, nothing)
        experiment = Experiment(settings, lambda given: (given, dataset, holdings))
    else:
        experiment = Experiment(settings)
        if experiment.dataset.fingerprint != brief.data:
            raise InputError(f"this node's copy of {settings.dataset} differs from the cloud's.")
    clients = Clients(experiment)
    if digest_of(clients.weights()) != brief.arrays:
        advice = "its arrays here differ from the cloud's in name or shape; use the same code."
        raise wrong("model", settings.model, advice)
    return Device(clients, len(experiment.holdings.clients[party]))

"""A deployed client: its own files or its share of a named set, trained as its parent says."""

import dataclasses
import functools
import hashlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedflower.client import run_spec
from fedflower.client.trainer import ClientTrainer
from fedflower.config.settings import Settings, Tag, Value, tagged
from fedflower.core.files import absolute
from fedflower.data.dataset import UNLABELLED, Dataset
from fedflower.data.files.changes import state_of
from fedflower.data.files.own import load_share
from fedflower.data.partition.indices import Partition
from fedflower.errors import InputError, setting_error, timed
from fedflower.experiment.allocation import all_labelled, allocate, reading_of
from fedflower.experiment.components import Experiment
from fedflower.learning.devices import Weights


class DeployedClient(NamedTuple):
    """A client that is ready to train, and how many images it holds, unless that is private."""

    trainer: ClientTrainer
    size: int | None


_loaded: dict[
    tuple[object, ...], str
] = {}  # the state of the files that each client was built from
_refused: set[str] = set()


def deployed_client(
    text: str, client_id: int, node_config: Mapping[str, Value], *, looks_again: bool = False
) -> DeployedClient:
    """Return the client that a run spec asks for, or raise ``InputError`` if it does not fit.

    With ``looks_again``, it takes in any change to its files. One that it cannot use, such as a
    half-copied image, leaves it with what it had.
    """
    own = tuple((key, node_config[key]) for key in tagged(Tag.NODE) if key in node_config)
    data, labels = (str(node_config.get(key, "")) for key in ("data", "labels"))
    key = text, client_id, data, own
    if key not in _loaded:
        _build(*key, state := state_of(data, labels))
        _loaded[key] = state
    elif looks_again and (state := state_of(data, labels)) not in (_loaded[key], *_refused):
        try:
            _build(*key, state)
            _loaded[key] = state
        except InputError as error:
            _refused.add(state)
            _warn(f"the files have changed, and the earlier ones are used on, since {error}")
    return _build(*key, _loaded[key])


def digest_of(weights: Weights) -> str:
    """Return a digest of a model's names and shapes."""
    shapes = [(name, array.shape) for name, array in weights.items()]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()


@functools.lru_cache(maxsize=1)
def _build(
    text: str, client_id: int, data: str, own: tuple[tuple[str, Value], ...], _state: str
) -> DeployedClient:
    spec = run_spec.read(text)
    settings = spec.settings_for(Tag.CLIENT if data else Tag.CLIENT | Tag.PARTITION, dict(own))
    if not 0 <= client_id < (most := settings.client_limits[1]):
        advice = f"the cloud has max-clients = {most}, so ids end at {most - 1}."
        raise setting_error("client-id", client_id, advice)
    if client_id >= settings.clients and not data:
        advice = (
            f"{settings.dataset} is split over {settings.clients} clients; give this one --data."
        )
        raise setting_error("client-id", client_id, advice)
    if data:
        dataset = _own_files(absolute(data), settings, spec, client_id)
        labelled = np.flatnonzero(dataset.train.labels != UNLABELLED)
        if all_labelled(settings) and not len(labelled):
            advice = f"the cloud's method is {settings.method}, and none of its images has a label."
            raise setting_error("data", data, advice)
        everything, nothing = np.arange(len(dataset.train)), np.empty(0, np.int64)
        edges = np.zeros(client_id + 1, np.int64)
        partition = Partition(
            nothing, (*[nothing] * client_id, everything), edges, labelled, nothing
        )
        experiment = Experiment(settings, lambda given: (given, dataset, partition))
    else:
        settings, named, partition = allocate(settings)
        dataset = dataclasses.replace(named, mean=spec.mean, std=spec.std)
        experiment = Experiment(settings, lambda _: (settings, dataset, partition))
        if experiment.dataset.fingerprint != spec.data:
            raise InputError(f"this node's copy of {settings.dataset} differs from the cloud's.")
    trainer = ClientTrainer(experiment)
    if digest_of(trainer.learner.weights()) != spec.arrays:
        advice = "its arrays here differ from the cloud's in name or shape; use the same code."
        raise setting_error("model", settings.model, advice)
    trainer.learner.require_digest(spec.frozen)
    size = None if settings.is_private else len(experiment.partition.clients[client_id])
    return DeployedClient(trainer, size)


def _own_files(path: Path, settings: Settings, spec: run_spec.RunSpec, client_id: int) -> Dataset:
    reading = dataclasses.replace(
        reading_of(settings),
        classes=spec.classes,
        shape=spec.shape,
        pixel_range=spec.pixel_range,
        fraction_test=settings.fraction_test if settings.fraction_evaluate else 0,
    )
    dataset = load_share(path, reading, client_id)
    notes = list(dataset.notes)
    if dataset.pixel_range and not spec.pixel_range:
        own = "{:g}/{:g}".format(*dataset.pixel_range)
        notes.append(f"these images get a scale of their own, {own}; set pixel-range at the cloud")
    for note in notes:
        _warn(note)
    return dataclasses.replace(dataset, mean=spec.mean, std=spec.std, mirror=spec.mirror)


def _warn(text: str) -> None:
    print(timed(f"Warning: {text}"), file=sys.stderr)

"""A deployed client: its local files or its share of a named set, trained as its parent says."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedflower.client import site_log
from fedflower.client.epsilon_ledger import EpsilonLedger
from fedflower.client.run_spec import TrainingSpec
from fedflower.client.site_log import log
from fedflower.client.trainer import ClientTrainer
from fedflower.config.settings import Settings, Tag, Value, tagged
from fedflower.core.files import absolute
from fedflower.core.version import READER
from fedflower.data.dataset import UNLABELLED, Dataset
from fedflower.data.files.each_alone import MAX_SIDE, load_each_alone
from fedflower.data.files.user_data import load_share
from fedflower.data.files.walk import state_of
from fedflower.data.partition.indices import Partition
from fedflower.errors import InputError, RunError, setting_error
from fedflower.experiment.allocation import all_labelled, allocate, reading_of
from fedflower.experiment.components import Experiment
from fedflower.learning.devices import Weights
from fedflower.runs.deployment import UNNAMED


class DeployedClient(NamedTuple):
    """A client that is ready to train, and what its parent may know of its images."""

    trainer: ClientTrainer
    size: int | None
    other_classes: tuple[str, ...]


class _Loader:
    """Keeps a client in step with its files. ``build`` reads them as they are at that moment."""

    def __init__(self, build: Callable[[], DeployedClient], data: str, labels: str) -> None:
        self._build, self._paths = build, (data, labels)
        self._loaded_files = self._tried_files = state_of(data, labels)
        self._client: DeployedClient | None = build()

    def current(self, *, takes_new_files: bool) -> DeployedClient:
        """Return a client that holds no file that has since been deleted or changed."""
        files = state_of(*self._paths)
        if not self._loaded_files <= files:
            self._client = None
        if self._client is None or (takes_new_files and files != self._tried_files):
            self._tried_files = files
            try:
                self._client, self._loaded_files = self._build(), files
            except InputError as error:
                if self._client is None:
                    raise RunError(f"cannot load the changed files: {error}") from None
                log.warning(f"cannot load the new files, so training goes on without them: {error}")
        return self._client


_loaders: dict[int, tuple[object, _Loader]] = {}  # by client id, with what each was made for


def deployed_client(
    spec: TrainingSpec,
    client_id: int,
    node_config: Mapping[str, Value],
    *,
    takes_new_files: bool = False,
) -> DeployedClient:
    """Return the client that a run spec asks for, or raise ``InputError`` if it does not fit.

    Once a file has been deleted or changed, the files are loaded again; if that fails, it raises
    ``RunError`` until they are mended. Files that were only added wait for ``takes_new_files``,
    and for as long as one of them, such as a half-copied image, cannot be used.
    """
    local = {key: node_config[key] for key in tagged(Tag.NODE) if key in node_config}
    if ledger := EpsilonLedger.of(node_config):
        ledger.require_private(spec.settings_for(Tag.CLIENT, local))
    data, labels = (str(node_config.get(key, "")) for key in ("data", "labels"))
    purpose, loader = _loaders.get(client_id, (None, None))
    if loader is None or purpose != (spec, data, local):
        loader = _Loader(functools.partial(_build, spec, client_id, data, local), data, labels)
        _loaders[client_id] = (spec, data, local), loader
    return loader.current(takes_new_files=takes_new_files)


def forget(client_id: int) -> None:
    """Drop a client's images and model, so that its next message has them read again."""
    _loaders.pop(client_id, None)


def digest_of(weights: Weights) -> str:
    """Return a digest of a model's names and shapes."""
    shapes = [(name, array.shape) for name, array in weights.items()]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()


def _build(
    spec: TrainingSpec, client_id: int, data: str, local: Mapping[str, Value]
) -> DeployedClient:
    site_log.begin()
    settings = spec.settings_for(Tag.CLIENT if data else Tag.CLIENT | Tag.PARTITION, local)
    if not 0 <= client_id < (most := settings.client_limits[1]):
        advice = f"the cloud has max-clients = {most}, so ids end at {most - 1}."
        raise setting_error("client-id", client_id, advice)
    if client_id >= settings.clients and not data:
        advice = (
            f"{settings.dataset} is split over {settings.clients} clients; give this one --data."
        )
        raise setting_error("client-id", client_id, advice)
    if data:
        if settings.has_image_privacy and (spec.shape[0] > 3 or max(spec.shape) > MAX_SIDE):
            advice = f"with image privacy, the limit is {MAX_SIDE}, in 3 channels."
            raise setting_error("image-size", max(spec.shape), advice)
        try:
            dataset = _local_dataset(absolute(data), settings, spec, client_id)
        except Exception as error:
            if not _is_confidential(settings):
                raise
            log.warning(str(error))  # it can name files and classes
            raise InputError("it cannot use its files; only its own log says why.") from None
        labelled = np.flatnonzero(dataset.train.labels != UNLABELLED)
        everything, nothing = np.arange(len(dataset.train)), np.empty(0, np.int64)
        if len(labelled) and (settings.has_image_privacy or _labels_stay_unused(spec, settings)):
            why = "image privacy" if settings.has_image_privacy else "labels-at = 'server'"
            log.warning(f"the cloud has {why}, so no label here is trained on")
            labelled = nothing
        edges = np.zeros(client_id + 1, np.int64)
        partition = Partition(
            nothing, (*[nothing] * client_id, everything), edges, labelled, nothing
        )
        experiment = Experiment(settings, lambda given: (given, dataset, partition))
    else:
        settings, named, partition = allocate(settings)
        dataset = dataclasses.replace(named, classes=spec.classes, mean=spec.mean, std=spec.std)
        experiment = Experiment(settings, lambda _: (settings, dataset, partition))
        if experiment.dataset.fingerprint != spec.data:
            raise InputError(f"this node's copy of {settings.dataset} differs from the cloud's.")
    experiment.kept_classes = spec.kept_classes
    trainer = ClientTrainer(experiment)
    if digest_of(trainer.learner.weights()) != spec.arrays:
        advice = "its arrays here differ from the cloud's in name or shape; use the same code."
        raise setting_error("model", settings.model, advice)
    trainer.learner.require_digest(spec.frozen)
    site_log.loaded(experiment, client_id, data or f"its share of {settings.dataset}")
    others = tuple(dataset.other_classes)
    if _is_confidential(settings):  # with privacy, even that there are some is the client's secret
        return DeployedClient(trainer, None, UNNAMED if others and not settings.is_private else ())
    return DeployedClient(trainer, len(experiment.partition.clients[client_id]), others)


def _is_confidential(settings: Settings) -> bool:
    return settings.is_private or settings.has_secure_sums


def _labels_stay_unused(spec: TrainingSpec, settings: Settings) -> bool:
    """Tell whether the cloud's operator chose its labels alone, as no released run could."""
    is_chosen = not spec.data and settings.data_reader == READER
    return is_chosen and spec.settings.get("labels-at") == "server" and not all_labelled(settings)


def _local_dataset(path: Path, settings: Settings, spec: TrainingSpec, client_id: int) -> Dataset:
    reading = dataclasses.replace(
        reading_of(settings),
        classes=spec.classes,
        shape=spec.shape,
        pixel_range=spec.pixel_range,
        fraction_test=settings.fraction_test if settings.fraction_evaluate else 0,
    )
    if settings.has_image_privacy:  # any refusal that depends on its labels would reveal them
        dataset = load_each_alone(path, reading, client_id)
    else:
        dataset = load_share(path, reading, client_id)
        has_labels = dataset.other_classes or (dataset.train.labels != UNLABELLED).any()
        if all_labelled(settings) and not has_labels:
            advice = f"the cloud's method is {settings.method}, and none of its images has a label."
            raise setting_error("data", str(path), advice)
    notes = list(dataset.notes)
    if dataset.pixel_range and not spec.pixel_range:
        scale = "{:g}/{:g}".format(*dataset.pixel_range)
        notes.append(f"black and white are taken as {scale}; pixel-range at the cloud sets them")
    for note in notes:
        site_log.log.warning(note)
    return dataclasses.replace(dataset, mean=spec.mean, std=spec.std, mirror=spec.mirror)

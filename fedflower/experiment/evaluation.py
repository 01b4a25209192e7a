"""Evaluating a run's model after training, on the run's own data or on other data."""

import contextlib
import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from fedflower.config.settings import Settings
from fedflower.core.files import Record
from fedflower.data.dataset import AnyImages, Dataset, Indices, Split
from fedflower.data.files import images
from fedflower.data.files.own import load_for_evaluation
from fedflower.data.loading import load_dataset
from fedflower.data.partition.indices import Partition
from fedflower.errors import InputError, setting_error
from fedflower.experiment.allocation import dataset_of, reading_of
from fedflower.learning import evaluation
from fedflower.learning.devices import to_device
from fedflower.runs.deployment import DEPLOYMENT
from fedflower.runs.model import SavedModel
from fedflower.runs.result import PARTITION
from fedflower.runs.settings import run_settings


class _Data(NamedTuple):
    """The images to evaluate on, and each client's share: its ``own`` files, or a sample."""

    name: str
    split: Split
    shares: dict[str, Indices]
    own: bool
    notes: tuple[str, ...] = ()


def evaluate(saved: SavedModel, changes: dict[str, object], *, on_test: bool = False) -> Record:
    """Evaluate on the run's own data, or on the ``dataset`` and ``labels`` in ``changes``."""
    settings = run_settings(saved.run.path, changes)
    own = _same_data(saved, settings)
    data = _held_out(saved, own, on_test) if own else _other_data(saved, settings, changes)
    split = data.split
    logits, labels = saved.logits(split.images), to_device(split.labels, saved.device)
    whole = evaluation.evaluate(logits, labels)
    right, metrics = (logits.argmax(dim=1) == labels).cpu().numpy(), whole.class_metrics

    def accuracy(hits: np.typing.NDArray[np.bool_]) -> Record:
        return {"accuracy": float(hits.mean()) if len(hits) else None, "examples": len(hits)}

    return {
        "round": saved.round,
        "dataset": settings.dataset,
        "split": data.name,
        **accuracy(right),
        "loss": whole.loss,
        "macro_f1": metrics["macro_f1"],
        "balanced_accuracy": metrics["balanced_accuracy"],
        "also_in_training": _also_in_training(saved, split, own),
        "classes": {
            name: accuracy(right[split.labels == k])
            | {key: metrics[f"per_class_{key}"][k] for key in ("precision", "recall", "f1")}
            for k, name in enumerate(saved.classes)
        },
        "clients": {name: accuracy(right[share]) for name, share in data.shares.items()},
        "client_images": "own" if data.own else "sampled",
        "notes": data.notes,
    }


def _same_data(saved: SavedModel, settings: Settings) -> Dataset | None:
    """Return the run's own data, even if it has moved: only its held-out split may be used."""
    if (settings.dataset, settings.labels) != (saved.settings.dataset, saved.settings.labels):
        return _if_trained_on(saved, settings)
    if (dataset := dataset_of(settings)).fingerprint != saved.run.summary["data"]:
        raise InputError(
            f"dataset = {settings.dataset!r} has changed since the run, so its test split may "
            "hold images that the model was trained on. Give separate data with --dataset."
        )
    return dataset


def _if_trained_on(saved: SavedModel, settings: Settings) -> Dataset | None:
    """Return the data that these settings name, if it loads and is the run's own."""
    with contextlib.suppress(InputError):  # other data need not be fit for training
        if (dataset := dataset_of(settings)).fingerprint == saved.run.summary["data"]:
            return dataset
    return None


def _also_in_training(saved: SavedModel, split: Split, own: Dataset | None) -> int | None:
    """Count the images that the run's own training files hold too, if those are at hand."""
    if not (saved.settings.own_data and (own or Path(saved.settings.dataset).exists())):
        return None
    if (dataset := own or _if_trained_on(saved, saved.settings)) is None:
        return None
    trained = np.delete(np.arange(len(dataset.train)), _partition(saved, dataset).validation)
    known = set(_hashes(dataset.train.take(trained).images))
    return sum(each in known for each in _hashes(split.images))


def _hashes(pixels: AnyImages) -> list[int]:
    return [hash(image.tobytes()) for image in pixels]


def _partition(saved: SavedModel, dataset: Dataset) -> Partition:
    deployed = (saved.run.path / DEPLOYMENT).exists()
    return Partition.load(saved.run.path / PARTITION, dataset, deployed=deployed)


def _held_out(saved: SavedModel, dataset: Dataset, on_test: bool) -> _Data:
    partition, name = _partition(saved, dataset), saved.run.summary["split"]
    if on_test:
        partition, name = dataclasses.replace(partition, validation=np.empty(0, np.int64)), "test"
    split = partition.evaluation_split(dataset)
    if not any(map(len, partition.clients)):
        return _Data(name, split, {}, False)
    shares = partition.evaluation_shares(dataset, saved.settings.seed)
    names = dataset.client_names or [f"client-{k}" for k in range(len(shares))]
    is_own = split.owners is not None and bool((split.owners >= 0).any())
    return _Data(name, split, dict(zip(names, shares, strict=True)), is_own)


def _other_data(saved: SavedModel, settings: Settings, changes: dict[str, object]) -> _Data:
    reading = dataclasses.replace(
        reading_of(settings),
        layout=settings.layout if changes.get("layout") else "auto",
        labels=settings.labels if changes.get("labels") else None,
        pixel_range=saved.pixel_range,
        classes=tuple(saved.classes),
        shape=saved.shape,
    )
    dataset = load_dataset(settings.dataset, settings.data_dir, reading, load_for_evaluation)
    if strange := [name for name in dataset.classes if name not in saved.classes]:
        advice = f"the model has no class {strange[0]!r}; it knows {', '.join(saved.classes[:20])}."
        raise setting_error("dataset", settings.dataset, advice)
    numbers = np.array([saved.classes.index(name) for name in dataset.classes])
    split = dataclasses.replace(dataset.test, labels=numbers[dataset.test.labels])
    if split.images.shape[1:] != saved.shape:  # a named set of another size
        each = (Image.fromarray(x.transpose(1, 2, 0).squeeze()) for x in split.images)
        split = Split(
            np.stack([images.fit(x, saved.shape, settings.resize) for x in each]), split.labels
        )
    shares = {
        name: np.flatnonzero(split.owners == k) for k, name in enumerate(dataset.client_names)
    }
    return _Data("test", split, shares, True, dataset.notes)

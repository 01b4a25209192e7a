"""Evaluating a run's model after training, on the run's own data or on other data."""

import contextlib
import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from fedflower.config.settings import Settings
from fedflower.core.class_metrics import interval
from fedflower.core.files import Record
from fedflower.data.dataset import Dataset, Indices, Split
from fedflower.data.files import images
from fedflower.data.files.splits import SAME_GROUP_NAME, only_in_group, sharing
from fedflower.data.files.user_data import load_for_evaluation
from fedflower.data.loading import load_dataset
from fedflower.data.partition.indices import Partition
from fedflower.errors import InputError, setting_error
from fedflower.experiment.allocation import dataset_of, reading_of
from fedflower.experiment.sides import sides_of
from fedflower.learning import evaluation
from fedflower.learning.devices import to_device
from fedflower.runs.contents import PARTITION
from fedflower.runs.deployment import DEPLOYMENT
from fedflower.runs.model import SavedModel
from fedflower.runs.settings import run_settings


class _Data(NamedTuple):
    """The images to evaluate on, and each client's share: its local files, or a sample.

    ``also_in_training`` counts the images that the model was trained on, where that is known.
    """

    name: str
    split: Split
    shares: dict[str, Indices]
    are_local: bool
    notes: tuple[str, ...] = ()
    also_in_training: int | None = None


def evaluate(saved: SavedModel, changes: dict[str, object], *, on_test: bool = False) -> Record:
    """Evaluate on the run's own data, or on the ``dataset`` and ``labels`` in ``changes``."""
    settings = run_settings(saved.run.path, changes)
    changes_data = any(changes.get(key) for key in ("dataset", "labels"))
    trained_on = _if_trained_on(saved, settings) if changes_data else _same_data(saved, settings)
    data = (
        _held_out(saved, trained_on, on_test)
        if trained_on
        else _other_data(saved, settings, changes)
    )
    if not len(split := data.split):
        reasons = "".join(f"; {note}" for note in data.notes)
        raise InputError(
            f"{settings.dataset} has no labelled image that the model was not trained on{reasons}. "
            "Give other data with --dataset."
        )
    logits, labels = saved.logits(split.images), to_device(split.labels, saved.device)
    whole = evaluation.evaluate(logits, labels)
    right, metrics = (logits.argmax(dim=1) == labels).cpu().numpy(), whole.class_metrics

    def accuracy(hits: np.typing.NDArray[np.bool_]) -> Record:
        share = float(hits.mean()) if len(hits) else None
        ends = interval(share, len(hits))
        return {"accuracy": share, "accuracy_interval": ends, "examples": len(hits)}

    return {
        "round": saved.round,
        "dataset": settings.dataset,
        "split": data.name,
        **accuracy(right),
        "loss": whole.loss,
        "calibration_error": whole.calibration_error,
        "macro_f1": metrics["macro_f1"],
        "balanced_accuracy": metrics["balanced_accuracy"],
        "balanced_accuracy_interval": metrics["balanced_accuracy_interval"],
        "also_in_training": data.also_in_training,
        "classes": {
            name: accuracy(right[split.labels == k])
            | {key: metrics[f"per_class_{key}"][k] for key in ("precision", "recall", "f1")}
            for k, name in enumerate(saved.classes)
        },
        "clients": {name: accuracy(right[share]) for name, share in data.shares.items()},
        "client_images": "own" if data.are_local else "sampled",
        "notes": data.notes,
    }


def _same_data(saved: SavedModel, settings: Settings) -> Dataset:
    """Return the run's own data, of which only the held-out split may be used."""
    if (dataset := dataset_of(settings)).fingerprint != saved.run.summary["data"]:
        raise InputError(
            f"dataset = {settings.dataset!r} has changed since the run, so its test split is "
            "gone. Name that data or other with --dataset, and any other table with --labels, to "
            "evaluate on all that the model was not trained on."
        )
    return dataset


def _if_trained_on(saved: SavedModel, settings: Settings) -> Dataset | None:
    """Return the data that these settings name, if it loads and is the run's own, moved or not."""
    with contextlib.suppress(InputError):  # other data need not be fit for training
        if (dataset := dataset_of(settings)).fingerprint == saved.run.summary["data"]:
            return dataset
    return None


def _partition(saved: SavedModel, dataset: Dataset) -> Partition:
    deployed = (saved.run.path / DEPLOYMENT).exists()
    return Partition.load(saved.run.path / PARTITION, dataset, deployed=deployed)


def _held_out(saved: SavedModel, dataset: Dataset, on_test: bool) -> _Data:
    partition, name = _partition(saved, dataset), saved.run.summary["split"]
    if on_test:
        partition, name = dataclasses.replace(partition, validation=np.empty(0, np.int64)), "test"
    split = partition.evaluation_split(dataset)
    repeats = None
    if split.keys is not None and dataset.train.keys is not None:  # a released run may have some
        trained = np.delete(dataset.train.keys, _partition(saved, dataset).validation, axis=0)
        repeats = int(sharing(split.keys, trained).sum())
    notes = (f"{repeats:,} of these images were also trained on",) if repeats else ()
    if not any(map(len, partition.clients)) or not len(split):
        return _Data(name, split, {}, False, notes, repeats)
    shares = partition.evaluation_shares(dataset, saved.settings.seed)
    names = dataset.client_names or [f"client-{k}" for k in range(len(shares))]
    are_local = split.owners is not None and bool((split.owners >= 0).any())
    return _Data(name, split, dict(zip(names, shares, strict=True)), are_local, notes, repeats)


def _other_data(saved: SavedModel, settings: Settings, changes: dict[str, object]) -> _Data:
    is_own_folder = settings.dataset == saved.settings.dataset
    reading = dataclasses.replace(
        reading_of(settings),
        layout=settings.layout if is_own_folder or changes.get("layout") else "auto",
        labels=settings.labels if is_own_folder or changes.get("labels") else None,
        pixel_range=settings.pixel_bounds or saved.pixel_range,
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
    notes, repeats = dataset.notes, None
    if settings.labels and not reading.labels and Path(settings.dataset).is_dir():
        notes += ("the folders' names are the labels here; the run had a table, as --labels gives",)
    if split.keys is not None:
        sides = sides_of(saved.run.path, settings, dataset_of)
        if sides.unknown:
            notes += (f"cannot check that {sides.unknown} was not trained on these images",)
        if sides.deployed_test < 1:
            notes += ("cannot check that no deployed client has trained on these images",)
        trained, by_name = sharing(split.keys, sides.train), only_in_group(split.keys, sides.train)
        if count := (trained & ~by_name).sum():
            notes += (f"left out {count:,} image(s) that the model was trained on",)
        if count := by_name.sum():
            notes += (f"left out {count:,} new image(s) {SAME_GROUP_NAME}",)
        repeats, split = int(trained.sum()), split.take(np.flatnonzero(~trained))
    shares = {
        name: np.flatnonzero(split.owners == k) for k, name in enumerate(dataset.client_names)
    }
    return _Data("test", split, shares, True, notes, repeats)

"""Which images a run has trained on and held out, for the runs that start from it.

A run records that in its folder. For one that did not, it is worked out from the run's data.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedflower.config.paths import NO_DATA, run_folder_of
from fedflower.config.settings import Settings
from fedflower.core import files
from fedflower.data.dataset import SERVER, UNLABELLED, Dataset, Indices, Sides
from fedflower.data.files.arrays import open_archive
from fedflower.data.files.splits import draws_for_test, sharing
from fedflower.data.partition.indices import Partition
from fedflower.errors import InputError, setting_error
from fedflower.runs.contents import INIT, PARTITION, Contents
from fedflower.runs.deployment import DEPLOYMENT
from fedflower.runs.settings import run_settings

SIDES, INIT_SIDES = "split.npz", "init-split.npz"
Load = Callable[..., Dataset]  # from settings, and changes to their ``Reading``


def record_sides(
    folder: Path, settings: Settings, dataset: Dataset, validation: Indices, *, deployed: bool
) -> None:
    """Write the run's record, and beside ``init.safetensors`` that of the run it started from."""
    if settings.init and not (folder / INIT).exists():
        _write(folder / INIT_SIDES, dataset.ancestors)
    sides = _with_data(dataset.ancestors, dataset, validation)
    if deployed and settings.has_user_data:
        held_out = settings.fraction_test if settings.fraction_evaluate else 0.0
        sides = dataclasses.replace(sides, deployed_test=min(sides.deployed_test, held_out))
    else:
        held_out = _safe_for_clients(dataset, settings.fraction_test)
    sides = dataclasses.replace(sides, client_test=min(sides.client_test, held_out))
    if dataset.train.keys is not None and not len(dataset.test):
        sides = dataclasses.replace(sides, unknown="")  # all these images now count as trained on
    _write(folder / SIDES, sides)


def ancestors_of(init: str | None, now: Settings, load: Load) -> Sides:
    """Return the sides that images had for the model in ``init``. A bare file tells nothing."""
    if not init:
        return Sides()
    if folder := run_folder_of(init):
        return sides_of(folder, now, load)
    folder = Path(init).parent
    if Path(init).name != INIT or not run_folder_of(folder):
        return Sides()
    if (folder / INIT_SIDES).exists():
        return _read(folder / INIT_SIDES)
    taken = Contents.load(folder).summary.get("init") or {"by_name": True, "from": init}
    if not taken["by_name"]:
        return Sides()
    earlier = run_folder_of(taken["from"])
    if earlier and _begun(earlier) < _begun(folder):  # or else another run has taken its place
        return sides_of(earlier, now, load)
    return Sides(unknown=str(folder))


def sides_of(folder: Path, now: Settings, load: Load) -> Sides:
    """Return the sides that images had in a run, whose data may have moved to that of ``now``."""
    if (folder / SIDES).exists():
        return _read(folder / SIDES)
    settings = run_settings(folder, {})
    sides = ancestors_of(settings.init, now, load)
    if settings.has_user_data:  # its split did not follow from the images' content
        sides = dataclasses.replace(sides, client_test=0.0)
        if (folder / DEPLOYMENT).exists():
            sides = dataclasses.replace(sides, deployed_test=0.0)
    if settings.dataset == NO_DATA or not settings.has_user_data:
        return sides
    summary = Contents.load(folder).summary
    for candidate, changes in _readings(folder, settings, now, summary):
        with contextlib.suppress(InputError, OSError):
            if (dataset := load(candidate, **changes)).fingerprint == summary.get("data"):
                partition = Partition.load(folder / PARTITION, dataset, deployed=True)
                return _with_data(sides, dataset, partition.validation)
    return dataclasses.replace(sides, unknown=str(folder))


def require_unseen_by_clients(settings: Settings, ancestors: Sides) -> None:
    """Refuse to have deployed clients evaluate on files that they trained an ancestor on."""
    if settings.fraction_evaluate and settings.fraction_test > ancestors.client_test:
        advice = (
            "the clients would evaluate on images that the model in init was trained on. Use "
            f"{ancestors.client_test:g}; a client can keep images never trained on in test/."
        )
        raise setting_error("fraction-test", settings.fraction_test, advice)


def require_unseen_in_simulation(settings: Settings, dataset: Dataset, validation: Indices) -> None:
    """Refuse to hold out images that an ancestor's deployed clients may have trained on."""
    train, test, ancestors = dataset.train.keys, dataset.test.keys, dataset.ancestors
    if train is None or test is None or ancestors.deployed_test == 1:
        return
    cause = "deployed clients trained the model in init, perhaps on images that this holds out."
    safe = ancestors.deployed_test
    is_safe = sharing(test, ancestors.test) | (draws_for_test(test) < safe)
    if dataset.has_drawn_test and not is_safe.all():
        share = safe if safe < settings.fraction_test else 0
        advice = f"{cause} Use {share:g}, or put images that no client has trained on in test/."
        raise setting_error("fraction-test", settings.fraction_test, advice)
    if settings.fraction_validation and not sharing(train[validation], ancestors.validation).all():
        advice = f"{cause} Leave it out; early-stop can watch images never trained on in val/."
        raise setting_error("fraction-validation", settings.fraction_validation, advice)


def _safe_for_clients(dataset: Dataset, fraction: float) -> float:
    """Return the share of a simulation's files that deployed clients could hold out after it."""
    train, test = dataset.train, dataset.test
    if train.keys is None:
        return 1.0
    at_clients = train.labels != UNLABELLED
    if train.owners is not None and test.owners is not None:
        at_clients &= train.owners != SERVER
        if np.setdiff1d(train.owners[at_clients & (train.owners >= 0)], test.owners).size:
            return 0.0  # a client without a test image would take a training image for one
    return 0.0 if (draws_for_test(train.keys[at_clients]) < fraction).any() else fraction


def _readings(
    folder: Path, settings: Settings, now: Settings, summary: files.Record
) -> Iterator[tuple[Settings, dict[str, Any]]]:
    """Yield the ways to get a run's data back: where it was or is, and without later files."""
    places = [settings]
    if now.has_user_data and now.dataset not in (settings.dataset, NO_DATA):
        places.append(settings.changed({"dataset": now.dataset}))
        if settings.labels and now.labels:
            places.append(settings.changed({"dataset": now.dataset, "labels": now.labels}))
    begun, given = _begun(folder), summary.get("input")
    for place in places:
        yield place, {}
        if given and Path(place.dataset).is_dir():
            fixed = {"shape": tuple(given["shape"]), "damaged": "skip"}
            fixed["pixel_range"] = given["range"] and tuple(given["range"])
            yield place, fixed | {"only": lambda file: file.stat().st_mtime_ns <= begun}
            yield place, fixed | {"only": lambda file: file.stat().st_ctime_ns <= begun}


def _begun(folder: Path) -> int:
    """Return when a run last began or resumed."""
    with contextlib.suppress(OSError):
        return (folder / PARTITION).stat().st_mtime_ns
    return 0


def _with_data(sides: Sides, dataset: Dataset, validation: Indices) -> Sides:
    train, test = dataset.train.keys, dataset.test.keys
    if train is None or test is None:  # a named set, whose test split never changes
        return sides
    return dataclasses.replace(
        sides,
        train=np.union1d(sides.train, np.delete(train, validation, axis=0)),
        validation=np.union1d(sides.validation, train[validation]),
        test=np.union1d(sides.test, test),
    )


def _write(path: Path, sides: Sides) -> None:
    with files.writing(path) as file:
        np.savez(file, **vars(sides))


def _read(path: Path) -> Sides:
    with open_archive(path) as saved:
        keys = (saved[side].astype(np.uint64) for side in ("train", "validation", "test"))
        train, validation, test = keys
        deployed_test, client_test = float(saved["deployed_test"]), float(saved["client_test"])
        return Sides(train, validation, test, deployed_test, client_test, str(saved["unknown"]))

"""A data set from a plug-in, checked like the user's files."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedflower.core import files
from fedflower.core.plugins import Plugin, load
from fedflower.core.seeds import seeded_globals, stream
from fedflower.data.dataset import Dataset
from fedflower.data.files.arrays import MAX_BYTES
from fedflower.data.files.cache import cache_dir, private_folder
from fedflower.data.files.reading import MAX_SAMPLES
from fedflower.errors import InputError

FORMS = "a dict with x_train and y_train, or a (train, test) pair of (images, labels) or Datasets"
SPLITS = {"train", "test", "val", "valid", "validation"}
IMAGE_KEYS = ("image", "img", "images", "pixel_values", "x", "input", "data")
LABEL_KEYS = ("label", "labels", "target", "y", "class")

Arrays = dict[str, NDArray[Any]]


def dataset_plugin(
    spec: str, folder: Path, read: Callable[[Path], Dataset], data_reader: int
) -> Dataset:
    """Call a data set's plug-in, and ``read`` what it returns as an ``.npz`` in the cache."""
    plugin = load("dataset", spec)
    with seeded_globals(stream(0, "dataset")):  # every worker must get the same data
        given = plugin.call(**({"data_dir": folder} if plugin.takes("data_dir") else {}))
        with plugin.wrap_errors(f"reading what it returned, which must be {FORMS},"):
            arrays = _Collector(plugin, as_format_1=data_reader <= 2).arrays(given)
    if data_reader <= 2 or not _tests_on_training_data(arrays):
        return _read(plugin, arrays, read)
    del arrays["x_test"], arrays["y_test"]
    dataset = _read(plugin, arrays, read)
    note = f"{plugin.name} gives its training data as its test split too, so that one is ignored"
    return dataclasses.replace(dataset, notes=(*dataset.notes, note))


def _tests_on_training_data(arrays: Arrays) -> bool:
    pairs = (("x_train", "x_test"), ("y_train", "y_test"))
    return all(
        train in arrays and test in arrays and np.array_equal(arrays[train], arrays[test])
        for train, test in pairs
    )


def _read(plugin: Plugin, arrays: Arrays, read: Callable[[Path], Dataset]) -> Dataset:
    spec, digest = plugin.spec, hashlib.sha256()
    for name, array in arrays.items():
        if array.dtype.hasobject:
            raise plugin.refusal(f"its {name} is no array of numbers or text. Return {FORMS}.")
        digest.update(f"{name}{array.shape}{array.dtype}".encode() + array.tobytes())
    with plugin.wrap_errors(f"writing it to {cache_dir()}"):
        home = private_folder("plug-ins") / hashlib.sha256(spec.encode()).hexdigest()[:24]
        file, stamp = home / "arrays.npz", home / digest.hexdigest()
        files.make_folder(home)
        with files.locked(home):
            home.touch()  # so that it counts as used
            if not (stamp.exists() and file.exists()):
                for old in set(home.iterdir()) - {home / files.LOCK}:
                    old.unlink()
                with files.writing(file) as opened:
                    np.savez(opened, **arrays)  # type: ignore[arg-type]
                stamp.touch()
            try:
                return read(file)
            except InputError as error:
                raise InputError(str(error).replace(str(file), spec)) from None


class _Collector:
    """Turns what a plug-in returns into the arrays of an ``.npz``.

    A run of format 1 took palette indices for pixels, and one list of classes for all splits.
    """

    def __init__(self, plugin: Plugin, *, as_format_1: bool) -> None:
        self._plugin, self._as_format_1 = plugin, as_format_1

    def arrays(self, given: Any) -> Arrays:
        if isinstance(given, Mapping) and not given.keys() <= SPLITS:
            return {str(name): self._stacked(name, value) for name, value in given.items()}
        arrays, classes = {}, {}
        for name, split in self._splits(given).items():
            images, labels = split if _is_columns(split) else self._columns(name, split)
            arrays[f"x_{name}"] = self._stacked(f"{name} images", images)
            arrays[f"y_{name}"] = self._stacked(f"{name} labels", labels)
            if isinstance(getattr(split, "classes", None), Iterable):
                classes[name] = np.array(list(split.classes), str)
        if len(set(map(tuple, classes.values()))) > 1 and not self._as_format_1:
            # Two ImageFolders number their classes apart, so only the names can be trusted.
            for name, names in classes.items():
                arrays[f"y_{name}"] = np.append(names, "")[arrays[f"y_{name}"]]
        elif classes:
            arrays["classes"] = list(classes.values())[-1]
        return arrays

    def _splits(self, given: Any) -> Mapping[str, Any]:
        if isinstance(given, Mapping):
            return given
        if _is_columns(given) or not isinstance(given, tuple | list) or len(given) > 3:
            return {"train": given}
        if len(given) == 3:
            raise self._plugin.refusal(
                "it returned three things. Name them, as in {'train': a, 'val': b, 'test': c}."
            )
        pairs = zip(("train", "test"), given, strict=False)
        return {name: split for name, split in pairs if split is not None}

    def _columns(self, name: str, split: Any) -> tuple[list[Any], list[Any]]:
        """Return the images and the labels of a Dataset, or of any other iterable of samples."""
        if hasattr(split, "batch_sampler"):
            raise self._plugin.refusal(
                f"its {name} split is a DataLoader. Return the Dataset, or a Subset of it."
            )
        stated = len(split) if isinstance(split, Sized) else 0
        # An IterableDataset inherits a __getitem__ that raises.
        is_indexed = stated and not hasattr(split, "__iter__")
        images, labels, size = [], [], 0
        samples = (split[k] for k in range(stated)) if is_indexed else split
        for sample in samples:
            image, label = self._image_and_label(sample)
            images.append(self._array(image))
            labels.append(label)
            size += images[-1].nbytes
            count = max(stated, len(images))
            if count > MAX_SAMPLES or size / len(images) * count > MAX_BYTES:
                raise self._plugin.refusal(
                    f"its {name} split passes the limit of {MAX_SAMPLES:,} images or "
                    f"{MAX_BYTES / 2**30:g} GiB. Return fewer or smaller images, in 8 bits."
                )
        unlabelled = "" if any(isinstance(label, str) for label in labels) else -1
        return images, [unlabelled if label is None else label for label in labels]

    def _image_and_label(self, sample: Any) -> tuple[Any, Any]:
        if isinstance(sample, tuple | list) and len(sample) == 2:
            return sample[0], sample[1]
        if isinstance(sample, Mapping):
            images = [key for key in IMAGE_KEYS if key in sample]
            labels = [key for key in LABEL_KEYS if key in sample]
            if len(images) == len(labels) == 1:
                return sample[images[0]], sample[labels[0]]
            found = f"a dict of {', '.join(map(str, sample))}"
        elif isinstance(sample, tuple | list):
            found = f"{len(sample)} values"
        else:
            found = f"one {type(sample).__name__}"
        raise self._plugin.refusal(
            f"a sample is {found}. Return a pair (image, label), or a dict with just those keys; "
            "the label of an unlabelled image is None."
        )

    def _stacked(self, name: str, values: Any) -> NDArray[Any]:
        if not isinstance(values, tuple | list):
            return self._array(values)
        arrays = list(map(self._array, values))
        shapes = list(dict.fromkeys(array.shape for array in arrays))
        if len(shapes) > 1:
            raise self._plugin.refusal(
                f"its {name} have the shapes {shapes[0]} and {shapes[1]}. Give all images one "
                "size and colour mode and one label each, or name their folder as the dataset."
            )
        return np.asarray(arrays)

    def _array(self, value: Any) -> NDArray[Any]:
        if isinstance(value, Image.Image) and not self._as_format_1:
            is_coded = value.mode in ("P", "PA", "CMYK", "YCbCr", "HSV")
            value = value.convert("RGB") if is_coded else value
        return np.asarray(value.numpy(force=True) if hasattr(value, "detach") else value)


def _is_columns(split: Any) -> bool:
    """Tell whether this is (images, labels), and not two splits or two samples."""
    if not (isinstance(split, tuple | list) and len(split) == 2):
        return False
    images, labels = split
    if isinstance(images, tuple | list) and isinstance(labels, tuple | list):
        return bool(labels) and all(np.isscalar(x) or getattr(x, "ndim", 1) == 0 for x in labels)
    return any(hasattr(each, "dtype") for each in split)

"""A data set from a plug-in, checked like the user's own files."""

import contextlib
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from numpy.typing import NDArray

from fedflower.core.plugins import load
from fedflower.core.seeds import seeded_globals, stream
from fedflower.data.dataset import Dataset
from fedflower.data.files.cache import cache_dir
from fedflower.errors import InputError

FORMS = "a dict with x_train and y_train, or a (train, test) pair of (images, labels) or Datasets"


def dataset_plugin(spec: str, folder: Path, read: Callable[[Path], Dataset]) -> Dataset:
    """Call a data set's plug-in, and ``read`` what it returns as an ``.npz`` in the cache."""
    plugin = load("dataset", spec)
    with seeded_globals(stream(0, "dataset")):  # every worker must get the same data
        given = plugin.call(**({"data_dir": folder} if plugin.takes("data_dir") else {}))
        with plugin.wrap_errors(f"reading what it returned, which must be {FORMS},"):
            arrays = _arrays(given)
    digest = hashlib.sha256()
    for name, array in arrays.items():
        if array.dtype.hasobject:
            raise plugin.refusal(f"its {name} is no array of numbers or text of one shape.")
        digest.update(f"{name}{array.shape}{array.dtype}".encode() + array.tobytes())
    home = cache_dir() / "plug-ins" / hashlib.sha256(spec.encode()).hexdigest()[:24]
    file, stamp = home / "arrays.npz", home / digest.hexdigest()
    with plugin.wrap_errors(f"writing it to {home}"):
        home.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(home.with_suffix(".lock")):
            if not (stamp.exists() and file.exists()):
                for old in list(home.iterdir()):
                    old.unlink()
                np.savez(file, **arrays)  # type: ignore[arg-type]
                stamp.touch()
            try:
                return read(file)
            except InputError as error:
                raise InputError(str(error).replace(str(file), spec)) from None


def _arrays(given: Any) -> dict[str, NDArray[Any]]:
    if isinstance(given, Mapping):
        return {str(name): np.asarray(value) for name, value in given.items()}
    if not isinstance(given, tuple | list) or len(given) != 2 or hasattr(given[0], "shape"):
        given = (given,)  # training data alone
    arrays = {}
    for name, split in zip(("train", "test"), given, strict=False):
        if not (isinstance(split, tuple | list) and len(split) == 2):
            samples = [split[k] for k in range(len(split))]
            with contextlib.suppress(AttributeError):
                arrays["classes"] = np.array(list(split.classes), str)
            split = [np.asarray(x) for x, _ in samples], [np.asarray(y) for _, y in samples]
        arrays[f"x_{name}"], arrays[f"y_{name}"] = map(np.asarray, split)
    return arrays

"""Loading what the ``dataset`` setting names: a well-known set, or the user's own files."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

from fedflower.core import registry
from fedflower.core.import_paths import is_plugin
from fedflower.core.version import READER
from fedflower.data.builtin.colour_sets import cifar10, cifar100, svhn
from fedflower.data.builtin.digits import digits
from fedflower.data.builtin.mnist import emnist, fashion_mnist, mnist, refuse_swapped_files
from fedflower.data.dataset import Dataset
from fedflower.data.files.cache import cache_dir, swept_afterwards
from fedflower.data.files.plugins import dataset_plugin
from fedflower.data.files.reading import Reading
from fedflower.data.files.user_data import USUAL, load_user_data
from fedflower.errors import setting_error

DATASETS: registry.Registry[Dataset] = {
    "digits": digits,
    "mnist": mnist,
    "fashion-mnist": fashion_mnist,
    "emnist": emnist,
    "cifar10": cifar10,
    "cifar100": cifar100,
    "svhn": svhn,
}


@swept_afterwards()
def load_dataset(
    spec: str,
    data_dir: str | None = None,
    reading: Reading = USUAL,
    load: Callable[[Path, Reading], Dataset] = load_user_data,
) -> Dataset:
    """Load a set by name, absolute path or plug-in. The user's own go through ``load``."""

    def read(path: Path) -> Dataset:
        return load(path, reading)

    folder = Path(data_dir) if data_dir else cache_dir()
    if is_plugin(spec) and not os.path.lexists(spec):
        return dataset_plugin(spec, folder, read, reading.data_reader)
    if (path := Path(spec)).is_absolute():
        if not path.exists():
            raise setting_error("dataset", spec, "there is no such folder or file.")
        if not path.is_dir() and path.suffix.lower() != ".npz":
            raise setting_error(
                "dataset", spec, "give a folder or an .npz; unpack an archive first."
            )
        return read(path)
    if reading.image_size:
        advice = f"it is for your own files; {spec} has its size."
        raise setting_error("image-size", reading.image_size, advice)
    if reading.labels:
        raise setting_error("labels", reading.labels, "name the images' folder with dataset.")
    if folder.is_file():
        raise setting_error(
            "data-dir", data_dir, "this is a file; give the folder that holds the data."
        )
    named = registry.build("dataset", spec, DATASETS, folder)
    if reading.data_reader == READER:  # a released run goes on with what it had
        refuse_swapped_files(spec, named)
    return dataclasses.replace(named, reader=reading.data_reader, ancestors=reading.ancestors)

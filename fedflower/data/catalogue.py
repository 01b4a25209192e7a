"""The data sets that have a name."""

import os
from pathlib import Path

from fedflower import parts
from fedflower.data.dataset import Dataset
from fedflower.data.digits import digits
from fedflower.data.mnist import fashion_mnist, mnist
from fedflower.errors import wrong

DATASETS: parts.Catalogue[Dataset] = {
    "digits": digits,
    "mnist": mnist,
    "fashion-mnist": fashion_mnist,
}


def cache_dir() -> Path:
    """Return where downloads go when ``data-dir`` is not set."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedflower"


def load_dataset(spelling: str, data_dir: str | None = None) -> Dataset:
    """Load the data set that the ``dataset`` setting names."""
    folder = Path(data_dir) if data_dir else cache_dir()
    if folder.is_file():
        raise wrong("data-dir", data_dir, "this is a file; give the folder that holds the data.")
    return parts.build("dataset", spelling, DATASETS, folder)

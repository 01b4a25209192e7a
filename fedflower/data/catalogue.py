"""Loading what the ``dataset`` setting names: a well-known set, or the user's own files."""

from pathlib import Path

from fedflower import parts
from fedflower.data.cache import cache_dir
from fedflower.data.colour_sets import cifar10, cifar100, svhn
from fedflower.data.dataset import Dataset, Shape
from fedflower.data.digits import digits
from fedflower.data.layouts import Layout
from fedflower.data.mnist import emnist, fashion_mnist, mnist
from fedflower.data.own import load_own
from fedflower.errors import wrong

DATASETS: parts.Catalogue[Dataset] = {
    "digits": digits,
    "mnist": mnist,
    "fashion-mnist": fashion_mnist,
    "emnist": emnist,
    "cifar10": cifar10,
    "cifar100": cifar100,
    "svhn": svhn,
}


def load_dataset(
    spelling: str,
    data_dir: str | None = None,
    *,
    layout: Layout = "auto",
    image_size: int | None = None,
    fraction_test: float = 0.2,
    shape: Shape | None = None,
) -> Dataset:
    """Load a set by name, or by absolute path. The keywords are those of ``load_own``."""
    if (path := Path(spelling)).is_absolute():
        if not path.exists():
            raise wrong("dataset", spelling, "there is no such folder or file.")
        if not path.is_dir() and path.suffix.lower() != ".npz":
            raise wrong("dataset", spelling, "give a folder or an .npz; unpack an archive first.")
        return load_own(
            path, layout=layout, image_size=image_size, fraction_test=fraction_test, shape=shape
        )
    if image_size:
        raise wrong("image-size", image_size, f"it is for your own files; {spelling} has its size.")
    folder = Path(data_dir) if data_dir else cache_dir()
    if folder.is_file():
        raise wrong("data-dir", data_dir, "this is a file; give the folder that holds the data.")
    return parts.build("dataset", spelling, DATASETS, folder)

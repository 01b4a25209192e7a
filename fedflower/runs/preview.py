"""``preview.npz``: what a report shows of the data, so that it needs only the run folder."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedflower.core import files

PREVIEW = "preview.npz"


class Preview(NamedTuple):
    """Each client's images in all and in each class, and a few images with their views.

    ``views`` is 8-bit, of shape (3, images, channels, height, width): plain, weak and strong.
    """

    sizes: NDArray[Any]
    class_counts: NDArray[Any]
    views: NDArray[Any]

    def save(self, folder: Path) -> None:
        """Write the file."""
        with files.writing(folder / PREVIEW) as file:
            np.savez_compressed(file, **self._asdict())

    @classmethod
    def load(cls, folder: Path) -> "Preview | None":
        """Return a run's preview, if it has a valid one."""
        try:
            with np.load(folder / PREVIEW) as saved:
                return cls(*(saved[name] for name in cls._fields))
        except files.UNREADABLE_NPZ:
            return None

"""The steps by which a user's files become a data set: listing, scaling and splitting."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedflower.data.dataset import Dataset, Indices, PixelRange, Split
from fedflower.data.files import arrays, folders, image_arrays, scale, splits
from fedflower.data.files.images import ImageReader
from fedflower.data.files.reading import MAX_CLASSES, Listing, Reading


class Reader(ImageReader):
    """Today's rules. A run keeps the reader that it began with; ``released`` has the others."""

    max_classes = MAX_CLASSES

    def list_folder(self, root: Path, reading: Reading, of_one_client: bool) -> Listing:
        """Return the samples under a folder."""
        return folders.list_folder(root, reading, of_one_client=of_one_client)

    def list_archive(
        self, path: Path, reading: Reading, of_one_client: bool
    ) -> tuple[Listing, list[str]]:
        """Return the samples in an ``.npz``, and the arrays that hold their images."""
        needs_labels = reading.needs_classes and not of_one_client
        return arrays.list_archive(path, reading, needs_labels=needs_labels)

    def range_of(self, deep: Sequence[scale.Levels], reading: Reading) -> PixelRange | None:
        """Return black and white for a set's files of more than 8 bits."""
        return scale.fitted_range(deep) if reading.fits_range else scale.nominal_range(deep)

    def range_for_a_model(self, deep: Sequence[scale.Levels]) -> PixelRange | None:
        """Return black and white for such files, where the model has no range of its own."""
        return scale.nominal_range(deep)

    def ranges_of_arrays(
        self, given: Mapping[str, NDArray[Any]], stacks: Sequence[NDArray[Any]], reading: Reading
    ) -> tuple[list[PixelRange | None], list[str]]:
        """Refuse arrays that hold no images. Return the range of each, and notes on any doubt."""
        notes = image_arrays.require_images(given, stacks, reading.pixel_range)
        ranges = image_arrays.ranges_of(
            stacks, reading.pixel_range, lambda alike: self.range_of_arrays(alike, reading)
        )
        return ranges, notes

    def range_of_arrays(self, stacks: Sequence[NDArray[Any]], reading: Reading) -> PixelRange:
        """Return black and white for arrays of one type."""
        if stacks[0].dtype.itemsize == 1 and (found := image_arrays.summary_of(stacks))[0] >= 0:
            return 0, image_arrays.white_of(stacks, *found)
        deep, fractions = image_arrays.levels_of_each(stacks), image_arrays.summary_of(stacks)[2]
        white = image_arrays.white_of(stacks, *scale.extremes(deep), fractions)
        if white <= 255 and not (reading.fits_range and scale.would_flatten(deep, white)):
            return 0, white
        return scale.fitted_range(deep) if reading.fits_range else scale.nominal_range(deep)

    def split(self, whole: Split, stated: Sequence[str], reading: Reading) -> splits.Splits:
        """Split the images, of which the user has put each in the split that is ``stated``."""
        return splits.choose_splits(whole, stated, reading)

    def validation(self, dataset: Dataset, fraction: float, seed: int) -> tuple[Indices, Indices]:
        """Return the training samples that remain, and a validation split. No seed changes them."""
        return splits.choose_validation(dataset, fraction)

    def digest_of_names(self, whole: Split, names: Sequence[str]) -> bytes:
        """Return a digest of the names of classes and clients, and of owners and groups."""
        digest = hashlib.sha256(json.dumps(names).encode())
        for array in (whole.owners, whole.keys):
            digest.update(b"" if array is None else np.ascontiguousarray(array).data)
        return digest.digest()

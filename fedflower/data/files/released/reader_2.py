"""How the second release read a user's files.

It ignores colour profiles and groups, scales by a set's very extremes, reads 16-bit colour by its
upper bytes, and draws its splits by the images' positions.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ImageFile

from fedflower.core.seeds import stream
from fedflower.data.dataset import UNLABELLED, Dataset, Indices, Keys, PixelRange, Split, hold_out
from fedflower.data.files import folders, layouts
from fedflower.data.files.image_arrays import summary_of, white_of
from fedflower.data.files.images import DEEP_MODES, SUFFIXES
from fedflower.data.files.reader import Reader
from fedflower.data.files.reading import MAX_SAMPLES, TEST, VALIDATION, Listing, Reading
from fedflower.data.files.released import tables
from fedflower.data.files.scale import USUAL_WHITES, Levels
from fedflower.data.files.splits import Splits
from fedflower.data.files.walk import Found
from fedflower.errors import setting_error


class Reader2(Reader):
    """The steps in which the second release differs from today's."""

    suffixes, max_classes, applies_profiles = SUFFIXES, MAX_SAMPLES, False

    def list_folder(self, root: Path, reading: Reading, of_one_client: bool) -> Listing:
        images = folders.images_under(root, self.suffixes).images
        if reading.labels:
            return tables.list_labelled(root, images, reading)
        try:
            entries = self.entries(images, reading)
            return folders.by_folders(entries, reading, of_one_client, by_recurrence=True)
        except layouts.UnclearError as error:
            raise setting_error("dataset", str(root), str(error)) from None

    def entries(self, images: Sequence[Found], reading: Reading) -> list[layouts.Entry]:
        return layouts.interpret(images, reading)

    def is_deep(self, image: ImageFile.ImageFile) -> bool:
        return image.mode in DEEP_MODES

    def range_of(self, deep: Sequence[Levels], reading: Reading) -> PixelRange | None:
        found = np.concatenate([each if len(each) else [0.0] for each in deep])
        return _from_zero(float(found.min()), float(found.max()))

    def range_of_arrays(self, stacks: Sequence[NDArray[Any]], reading: Reading) -> PixelRange:
        low, top, fractions = summary_of(stacks)
        white = white_of(stacks, low, top, fractions)
        return _from_zero(0, min(top, white)) if white > 255 else (0, white)

    def split(self, whole: Split, stated: Sequence[str], reading: Reading) -> Splits:
        known, copies = whole.labels != UNLABELLED, self.copies_in(whole)
        test, validation = ((np.array(stated) == side) & known for side in (TEST, VALIDATION))
        train = ~test
        if reading.fraction_test and not test.any():
            labels = np.where(validation, UNLABELLED, whole.labels)
            for together in (copies, None):  # the second, if no class has two different images
                rng = stream(0, "test split")
                if not test.any():
                    test[hold_out(labels, reading.fraction_test, rng, 1, together)[1]] = True
            train = ~test if copies is None else ~test & (known | ~np.isin(copies, copies[test]))
        return Splits(
            np.flatnonzero(train), np.flatnonzero(test), np.flatnonzero(validation[train])
        )

    def validation(self, dataset: Dataset, fraction: float, seed: int) -> tuple[Indices, Indices]:
        copies, rng = self.copies_in(dataset.train), stream(seed, "validation")
        pool, held = hold_out(dataset.train.labels, fraction, rng, 0, copies)
        return pool if copies is None else pool[~np.isin(copies[pool], copies[held])], held

    def digest_of_names(self, whole: Split, names: Sequence[str]) -> bytes:
        return b""

    def copies_in(self, split: Split) -> Keys | None:
        return None if split.keys is None else split.keys[:, 1]


def _from_zero(low: float, top: float) -> PixelRange:
    white = next((white for white in USUAL_WHITES if white / 2 <= top <= white), top)
    black = min(low, 0.0)
    return black, float(white) if white > black else black + 1

"""Which of the user's images are for training and which for the test, minding copies."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedflower.core.seeds import stream
from fedflower.data.dataset import UNLABELLED, Indices, Labels, hold_out
from fedflower.data.files.reading import TEST, VALIDATION, Sample

Mask = NDArray[np.bool_]


class Splits(NamedTuple):
    """Positions among the samples. ``validation`` counts within ``train``."""

    train: Indices
    test: Indices
    validation: Indices
    notes: list[str]


def choose_splits(
    samples: Sequence[Sample], labels: Labels, copies: Indices | None, fraction: float
) -> Splits:
    """Return the user's own splits. Without a test split, ``fraction`` of each class is one."""
    known = labels != UNLABELLED
    test, validation = (
        np.array([sample.split == split for sample in samples], bool) & known
        for split in (TEST, VALIDATION)
    )
    spare, notes = np.zeros(len(samples), bool), []
    if fraction and not test.any():
        test = _seeded_test(np.where(validation, UNLABELLED, labels), fraction, copies)
        if copies is not None and (spare := np.isin(copies, copies[test]) & ~known).any():
            notes.append(f"left out {spare.sum():,} unlabelled copies of test images")
    train = ~test & ~spare
    if copies is not None:
        for name, held in ((TEST, test), (VALIDATION, validation)):
            if (repeats := held & np.isin(copies, copies[train & ~validation])).any():
                notes.append(
                    f"{repeats.sum():,} of the {held.sum():,} {name} images are also training "
                    f"images, such as {samples[repeats.argmax()].path}; accuracy may be too high"
                )
    set_apart = np.flatnonzero(validation[train])
    return Splits(np.flatnonzero(train), np.flatnonzero(test), set_apart, notes)


def _seeded_test(labels: Labels, fraction: float, copies: Indices | None) -> Mask:
    """Choose the test split, the same for every ``seed`` so that runs can be compared."""
    test = np.zeros(len(labels), bool)
    test[hold_out(labels, fraction, stream(0, "test split"), 1, copies)[1]] = True
    if copies is not None and not test.any():  # no class has two different images
        return _seeded_test(labels, fraction, None)
    return test

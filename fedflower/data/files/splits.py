"""Which of the user's images are for training, validation and the test.

An image's side follows from a digest of its content, or of its group's name. So no other file, no
name, no label and no seed can move it. An image that an earlier run had keeps its side from there.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedflower.core.seeds import stream
from fedflower.data.dataset import UNLABELLED, Dataset, Indices, Keys, Mask, Split, hold_out
from fedflower.data.files.reading import PROPOSED, TEST, VALIDATION, Reading
from fedflower.errors import setting_error

STAND_INS_TRIED = 100
SAME_GROUP_NAME = (
    "whose group has the name of one that the model was trained on (different groups need "
    "different names, also across months and sites)"
)


class Splits(NamedTuple):
    """Positions among the samples. ``validation`` counts within ``train``.

    Each note says which images were left out, and has the position of one.
    """

    train: Indices
    test: Indices
    validation: Indices
    notes: Sequence[tuple[str, int]] = ()
    has_drawn_test: bool = False


def choose_splits(whole: Split, stated: Sequence[str], reading: Reading) -> Splits:
    """Return the user's own splits. Without a test split, ``fraction_test`` of the images is one.

    Nothing is held out that an ancestor trained on, and nothing is trained on that is a copy of a
    held-out image or in a group with one.
    """
    assert whole.keys is not None
    keys, ancestors, known = whole.keys, reading.ancestors, whole.labels != UNLABELLED
    test, validation = ((np.array(stated) == side) & known for side in (TEST, VALIDATION))
    trained, by_name = sharing(keys, ancestors.train), only_in_group(keys, ancestors.train)
    is_drawn = bool(reading.fraction_test) and not test.any()
    if is_drawn:
        _require_known(ancestors.unknown, "--fraction-test 0")
        reserved = keys[validation | (np.array(stated) == PROPOSED)]
        used = trained | sharing(keys, ancestors.validation) | sharing(keys, reserved)
        draws = _draws(draws_for_test(keys), sharing(keys, ancestors.test), used | ~known)
        # A deployed client, which knows the classes, need not keep an image of each.
        needs = [np.zeros(len(keys), int)] if reading.classes else _needs(whole)
        test = _held_out(keys, draws, reading.fraction_test, needs)
    held = test | validation
    stale = held & trained
    repeated = validation & ~stale & sharing(keys, keys[test])
    test, validation = test & ~stale, validation & ~stale & ~repeated
    related = ~held & sharing(keys, keys[test | validation])
    notes = [
        (f"left out {left_out.sum():,} {what}", int(left_out.argmax()))
        for left_out, what in (
            (stale & ~by_name, "test or validation image(s) that the model in init was trained on"),
            (stale & by_name, f"test or validation image(s) {SAME_GROUP_NAME}"),
            (repeated, "validation image(s) that repeat a test image or share its group"),
            (related, "training image(s) that repeat a held-out image or share its group"),
        )
        if left_out.any()
    ]
    if is_drawn and (barred := by_name & known & ~held).any():
        text = f"no test image is drawn from the {barred.sum():,} new image(s) {SAME_GROUP_NAME}"
        notes.append((text, int(barred.argmax())))
    train = (~held & ~related) | validation
    set_apart = np.flatnonzero(validation[train])
    return Splits(np.flatnonzero(train), np.flatnonzero(test), set_apart, notes, is_drawn)


def choose_validation(dataset: Dataset, fraction: float) -> tuple[Indices, Indices]:
    """Return the training samples that remain, and ``fraction`` of them as a validation split."""
    train, ancestors = dataset.train, dataset.ancestors
    if train.keys is None or not fraction:  # a named set, which never changes
        return hold_out(train.labels, fraction, stream(0, "validation"))
    _require_known(ancestors.unknown, "no --fraction-validation")
    keys = train.keys
    barred = sharing(keys, ancestors.train) | (train.labels == UNLABELLED)
    draws = _draws(keys[:, 2] % 2**32 / 2**32, sharing(keys, ancestors.validation), barred)
    held = _held_out(keys, draws, fraction, _needs(train))
    if not held.any() and len(ancestors.train):
        advice = "the model in init was trained on all the images that could serve; add new ones."
        if count := only_in_group(keys, ancestors.train).sum():
            advice = f"no image can serve, as there are {count:,} new one(s) {SAME_GROUP_NAME}."
        raise setting_error("fraction-validation", fraction, advice)
    return np.flatnonzero(~sharing(keys, keys[held])), np.flatnonzero(held)


def sharing(keys: Keys, others: Keys) -> Mask:
    """Tell which images have one of the ``others`` as a key, or are in a group with such a one."""
    direct = np.isin(keys, others).any(axis=1)
    return np.isin(keys[:, 2], keys[direct, 2])


def only_in_group(keys: Keys, others: Keys) -> Mask:
    """Tell which images are none of the ``others``, but have the group name of such a one."""
    return sharing(keys, others) & ~np.isin(keys[:, :2], others).any(axis=1)


def draws_for_test(keys: Keys) -> NDArray[np.float64]:
    """Return for each image the ``fraction-test`` above which it is a test image."""
    return (keys[:, 2] >> np.uint64(32)) / 2**32


def _draws(own: NDArray[np.float64], inherited: Mask, barred: Mask) -> NDArray[np.float64]:
    """Return a number for each image. Those below the fraction are held out."""
    return np.where(barred, np.inf, np.where(inherited, 0.0, own))


def _needs(split: Split) -> list[Indices]:
    """Return the numberings, by class and by client, of which each number needs training data."""
    return [split.labels] if split.owners is None else [split.labels, split.owners]


def _held_out(
    keys: Keys, draws: NDArray[np.float64], fraction: float, needs: Sequence[Indices]
) -> Mask:
    """Hold out the images whose draw is below ``fraction``; in a tiny set, at least the lowest."""
    held = _sparing(draws < fraction, keys, draws, needs)
    for limit in np.unique(draws[np.isfinite(draws)])[:STAND_INS_TRIED]:
        if held.any():
            break
        held = _sparing(draws == limit, keys, draws, needs)
    return held


def _sparing(held: Mask, keys: Keys, draws: NDArray[np.float64], needs: Sequence[Indices]) -> Mask:
    """Give back to each class or client that would have no training image its highest draw."""
    for numbers in needs:
        left = ~sharing(keys, keys[held])
        for number in np.setdiff1d(numbers[numbers >= 0], numbers[left]):
            members = np.flatnonzero(numbers == number)
            group = keys[:, 2] == keys[members[draws[members].argmax()], 2]
            held = held & ~sharing(keys, keys[group])
    return held


def _require_known(unknown: str, remedy: str) -> None:
    if unknown:
        raise setting_error(
            "init",
            unknown,
            "that run has no record of the images it was trained on, and its data has changed, so "
            "none is safe to hold out. Restore its data and table, put images that it has never "
            f"seen in test/ and val/ folders, or train on all with {remedy}.",
        )

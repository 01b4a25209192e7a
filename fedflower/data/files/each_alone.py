"""A client's files under image privacy: how one file is read depends on no other file.

Layouts, splits, groups and fitted ranges all let one file change how others are read, which would
break the bound on one image's effect. So would copies and links, which therefore count once.
The parent chooses the classes and the shape, so a refusal that depended on both those and the
files would let it test for an image.
"""

import dataclasses
from pathlib import Path

import numpy as np

from fedflower.data.dataset import UNLABELLED, Dataset, Indices, Keys, Labels, Split
from fedflower.data.files.cache import MAX_BYTES, cached, swept_afterwards
from fedflower.data.files.decoders import FileDecoder
from fedflower.data.files.folders import images_under
from fedflower.data.files.names import split_named
from fedflower.data.files.reader import Reader
from fedflower.data.files.reading import TRAIN, Reading
from fedflower.errors import setting_error

MAX_SIDE, SIXTEEN_BITS = 256, (0.0, 65535.0)
MAX_IMAGES = MAX_BYTES // (3 * MAX_SIDE**2)


@swept_afterwards()
def load_each_alone(root: Path, reading: Reading, owner: int) -> Dataset:
    """Load each distinct, readable image that lies in no test or validation folder."""
    if not root.is_dir():
        raise setting_error("data", str(root), "with image privacy, give a folder of image files.")
    found = images_under(root).images
    paths = [path for path, folders in found if not any(map(_is_held_out, folders))]
    if not 0 < len(paths) <= MAX_IMAGES:
        advice = f"with image privacy, it needs 1 to {MAX_IMAGES:,} images to train on."
        raise setting_error("data", str(root), advice)
    stated = dataclasses.replace(reading, pixel_range=reading.pixel_range or SIXTEEN_BITS)
    options = ["each alone", stated.shape, stated.resize, stated.pixel_range]
    decoded = cached(root, options, FileDecoder(paths, stated, Reader()))
    rows = np.setdiff1d(np.arange(len(paths)), list(decoded.faults))
    notes = [*decoded.notes, *(f"left out {each.rstrip('.')}" for each in decoded.faults.values())]
    try:
        labels = _labels(root, reading)
    except Exception as error:  # of any kind, since the parent's classes may have caused it
        labels = {}
        notes.append(f"its labels cannot be read, so no accuracy is measured here: {error}")
    readable = Split(
        decoded.images.subset(rows),
        np.array([labels.get(paths[row], UNLABELLED) for row in rows], np.int64),
        np.full(len(rows), owner),
        decoded.keys[rows][:, [0, 1, 0]],
        np.fromiter(paths, object, len(paths))[rows],
    )
    distinct = _without_copies(decoded.keys[rows, 1], readable.labels)
    if len(copies := np.setdiff1d(np.arange(len(rows)), distinct)):
        example = paths[rows[copies[0]]]
        notes.append(f"left out {len(copies):,} file(s) that repeat an image, such as {example}")
    return Dataset(
        readable.take(distinct),
        readable.take(rows[:0]),
        reading.classes,
        mean=(),
        std=(),
        mirror=False,
        notes=tuple(notes),
        pixel_range=reading.pixel_range,
        unused=readable.take(copies),
    )


def _without_copies(pixel_keys: Keys, labels: Labels) -> Indices:
    """Return one row for each distinct decoded image, with a label if any copy has one.

    The sums depend on the decoded pixels alone, so the choice among copies does not change them.
    """
    labelled_first = np.argsort(labels == UNLABELLED, kind="stable")
    _, first = np.unique(pixel_keys[labelled_first], return_index=True)
    return np.sort(labelled_first[first])


def _is_held_out(folder: str) -> bool:
    named = split_named(folder)
    return named is not None and named[0] != TRAIN


def _labels(root: Path, reading: Reading) -> dict[Path, int]:
    """Return the labels, which serve only the site's own figures."""
    numbers = {name: k for k, name in enumerate(reading.classes)}
    listing = Reader().list_folder(root, dataclasses.replace(reading, layout="classes"), True)
    return {x.path: numbers[x.label] for x in listing.samples if x.label and x.label in numbers}

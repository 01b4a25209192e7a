"""``data-reader = 1``: how folders were read for the runs whose settings do not name a reader.

Such a run resumes only on the very same pixels and splits, so nothing here may change. This reader
also leaves out HEIC and AVIF files, lets a split separate copies, and takes any array for images.
"""

import re
from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray
from PIL import ExifTags, Image

from fedflower.data.dataset import Images, PixelRange
from fedflower.data.files.image_arrays import summary_of
from fedflower.data.files.names import SPLITS, UNLABELLED, Folders
from fedflower.data.files.scale import scale_from, usual_white

WRAPPER = re.compile(r"(labell?ed[\W_]*)?(images|imgs|data)?|clients", re.I)


def is_on_its_side(image: Image.Image) -> bool:
    """Tell whether to swap an image's width and height, as this reader does once too often."""
    return image.format != "PNG" and image.getexif().get(ExifTags.Base.Orientation) in range(5, 9)


def scale_alone(values: NDArray[Any]) -> Images:
    """Scale one image file by its own values."""
    is_16_bit = values.dtype.kind == "u" and values.dtype.itemsize == 2
    return scale_from((0, 65535) if is_16_bit else range_of_array(values))(values)


def range_of_array(values: NDArray[Any]) -> PixelRange:
    """Return the range of one array, whatever the others hold."""
    low, top, fractions = summary_of([values])
    return 0, usual_white(low, top, floats=values.dtype.kind == "f", fractions=fractions)


def unwrapped(paths: set[Folders]) -> dict[Folders, Folders]:
    """Drop folders that say nothing: ``images``, ``a/a`` from unzipping, one around the rest."""
    plain = {
        path: tuple(
            name
            for n, name in enumerate(path)
            if not WRAPPER.fullmatch(name) and not (path[n + 2 :] and path[n + 1] == name)
        )
        for path in paths
    }
    while len(tops := {path[0] for path in plain.values() if path}) == 1:
        top = tops.pop()
        if top.casefold() in SPLITS or UNLABELLED.search(top) or max(map(len, plain.values())) < 2:
            break
        plain = {original: path[1:] for original, path in plain.items()}
    return plain


def splits_at(level: int, paths: Iterable[Folders]) -> dict[str, str]:
    """Return the folder names at one level that are splits, and which split each is.

    A class may be called "train" or "test tube". So "train" must hold further folders, and a
    longer name like ``train_set`` must have a twin like ``test_set``.
    """
    nested: dict[str, bool] = {}
    for path in (path for path in paths if len(path) > level):
        nested[path[level]] = nested.get(path[level], False) or len(path) > level + 1
    twins: dict[Folders, dict[str, str]] = {}
    for name in nested:
        words = re.findall(r"[^\W_]+", name.casefold())
        if len(found := [SPLITS[word] for word in words if word in SPLITS]) == 1:
            twins.setdefault(tuple(w for w in words if w not in SPLITS), {})[name] = found[0]
    exact = twins.pop((), {})
    nothing_else = level > 0 and all(name in exact or UNLABELLED.search(name) for name in nested)
    splits = {
        name: split
        for name, split in exact.items()
        if nested[name] or nothing_else or (level == 0 and split != "train")
    }
    for names in twins.values():
        if len(set(names.values())) > 1 and any(map(nested.get, names)):
            splits |= names
    return splits

"""How the first release read a user's files.

It scales each image by itself, leaves out HEIC and AVIF files, lets a split separate copies, and
takes any array for images.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from PIL import ExifTags, Image

from fedflower.data.dataset import Images, PixelRange, Split
from fedflower.data.files import arrays, layouts
from fedflower.data.files.image_arrays import summary_of, white_of
from fedflower.data.files.images import HEIF_SUFFIXES, SUFFIXES
from fedflower.data.files.names import SPLITS, UNLABELLED, Folders
from fedflower.data.files.reading import Listing, Reading
from fedflower.data.files.released.reader_2 import Reader2
from fedflower.data.files.scale import Levels, scaled
from fedflower.data.files.walk import Found

WRAPPER = re.compile(r"(labell?ed[\W_]*)?(images|imgs|data)?|clients", re.I)


class Reader1(Reader2):
    """The steps in which the first release differs from the second."""

    suffixes = SUFFIXES - HEIF_SUFFIXES
    maps_files = True  # by which Pillow scrambles an uncompressed TIFF on its side

    def entries(self, images: Sequence[Found], reading: Reading) -> list[layouts.Entry]:
        plain = _unwrapped({folders for _, folders in images})
        return layouts.entries_of(images, plain, [_splits_at(n, plain.values()) for n in (0, 1)])

    def list_archive(
        self, path: Path, reading: Reading, of_one_client: bool
    ) -> tuple[Listing, list[str]]:
        return arrays.list_archive(path, reading, _Archive, needs_labels=not of_one_client)

    def is_on_its_side(self, image: Image.Image) -> bool:
        turn = image.format != "PNG" and image.getexif().get(ExifTags.Base.Orientation)
        return turn in range(5, 9)

    def scaled(self, values: NDArray[Any], pixel_range: PixelRange | None) -> Images:
        is_16_bit = values.dtype.kind == "u" and values.dtype.itemsize == 2
        return scaled(values, (0, 65535) if is_16_bit else _range_alone(values))

    def range_of(self, deep: Sequence[Levels], reading: Reading) -> None:
        return None

    def range_for_a_model(self, deep: Sequence[Levels]) -> None:
        return None

    def ranges_of_arrays(
        self, given: Mapping[str, NDArray[Any]], stacks: Sequence[NDArray[Any]], reading: Reading
    ) -> tuple[list[PixelRange | None], list[str]]:
        return [_range_alone(stack) for stack in stacks], []

    def copies_in(self, split: Split) -> None:
        return None


class _Archive(arrays.Archive):
    def are_positions(self, texts: list[str | None]) -> bool:
        return False


def _range_alone(values: NDArray[Any]) -> PixelRange:
    return 0, white_of([values], *summary_of([values]))


def _unwrapped(paths: set[Folders]) -> dict[Folders, Folders]:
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


def _splits_at(level: int, paths: Iterable[Folders]) -> dict[str, str]:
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

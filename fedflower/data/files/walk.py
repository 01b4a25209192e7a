"""Finding the files under a user's folder, in an order that is the same on any system."""

import itertools
import os
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from fedflower.data.files.images import SUFFIXES
from fedflower.data.files.names import Folders, natural
from fedflower.data.files.reading import MAX_SAMPLES, Listing
from fedflower.errors import InputError, setting_error

LITTER = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")
ENDINGS = f"these endings count: {', '.join(sorted(SUFFIXES))}"

Found = tuple[Path, Folders]  # a file or a folder, and the folders that lead to it


class Contents(NamedTuple):
    """What lies under a folder."""

    images: list[Found]
    others: list[Path]
    folders: list[Found]


def contents_of(root: Path, suffixes: Collection[str] = SUFFIXES) -> Contents:
    """Return everything under a folder but hidden files and what systems leave there."""
    contents = Contents([], [], [])
    for count, (is_folder, found) in zip(itertools.count(1), _walk(root, (), frozenset())):
        if count > MAX_SAMPLES:
            raise setting_error("dataset", str(root), f"it has over {MAX_SAMPLES:,} files.")
        if is_folder:
            contents.folders.append(found)
        elif found[0].suffix.lower() in suffixes:
            contents.images.append(found)
        else:
            contents.others.append(found[0])
    return contents


def images_at(paths: Iterable[Path]) -> tuple[list[Path], list[str]]:
    """Return these files and the images under these folders, and notes on any other files."""
    files, listing = [], Listing()
    for path in paths:
        contents = contents_of(path) if path.is_dir() else Contents([(path, ())], [], [])
        if not contents.images:
            raise InputError(f"{path} holds no image; {ENDINGS}.")
        files += [file for file, _ in contents.images]
        listing.skip(contents.others, "of no known image type")
    return files, listing.notes


def as_text(name: str) -> str:
    """Return a name in one Unicode form: macOS stores accents apart from their letters."""
    try:
        return unicodedata.normalize("NFC", os.fsencode(name).decode())
    except UnicodeDecodeError:  # from a zip file made on Windows
        return os.fsencode(name).decode("latin-1")


def _walk(folder: Path, names: Folders, above: frozenset[Path]) -> Iterator[tuple[bool, Found]]:
    """Yield each file and folder under a folder. Links are followed, but not in circles."""
    try:
        with os.scandir(folder) as scan:
            found = {entry.name: entry.is_dir() for entry in scan}
    except OSError as error:
        raise setting_error("dataset", str(folder), f"cannot read it ({error.strerror}).") from None
    above |= {folder.resolve()}
    for name in sorted(found, key=lambda name: natural(as_text(name))):
        if name.startswith(".") or name.casefold() in LITTER:
            continue
        if not found[name]:
            yield False, (folder / name, names)
        elif (folder / name).resolve() not in above:
            yield True, (folder / name, names)
            yield from _walk(folder / name, (*names, as_text(name)), above)

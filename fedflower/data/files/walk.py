"""Finding the files under a user's folder, in one order on any system, and noticing changes."""

import contextlib
import hashlib
import itertools
import json
import os
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from fedflower.core.files import absolute
from fedflower.data.files.batches import table_files
from fedflower.data.files.images import SUFFIXES
from fedflower.data.files.names import Folders, natural
from fedflower.data.files.reading import MAX_SAMPLES, Listing
from fedflower.errors import InputError, setting_error

LITTER = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")
MAX_DEPTH, MAX_VISITS = 64, 1000
ENDINGS = f"these endings count: {', '.join(sorted(SUFFIXES))}"

Found = tuple[Path, Folders]  # a file or a folder, and the folders that lead to it
_Tree = dict[str, "_Tree | None"]  # what a folder holds; a file is None


class Contents(NamedTuple):
    """What lies under a folder."""

    images: list[Found]
    others: list[Path]
    folders: list[Found]


def contents_of(root: Path, suffixes: Collection[str] = SUFFIXES) -> Contents:
    """Return everything under a folder but hidden files and what systems leave there."""
    contents = Contents([], [], [])

    def add(folder: Path, names: Folders, tree: _Tree) -> None:
        for name in sorted(tree, key=lambda name: natural(as_text(name))):
            path, inner = folder / name, tree[name]
            if inner is not None:
                contents.folders.append((path, names))
                add(path, (*names, as_text(name)), inner)
            elif path.suffix.lower() in suffixes:
                contents.images.append((path, names))
            else:
                contents.others.append(path)

    add(root, (), _Scan(root).tree(root, frozenset()))
    return contents


class _Scan:
    """Lists bare names, which is quick enough to reach any limit within seconds."""

    def __init__(self, root: Path) -> None:
        self._root, self._count, self._visits = root, 0, Counter[Path]()

    def tree(self, folder: Path, above: frozenset[Path]) -> _Tree:
        """Return the names under a folder. Links are followed, but not in circles."""
        real = folder.resolve()
        self._visits[real] += 1
        if self._visits[real] > MAX_VISITS:
            raise self._refusal(f"its links lead to {real} in over {MAX_VISITS:,} ways")
        if len(above) > MAX_DEPTH:
            top = folder.relative_to(self._root).parts[0]
            raise self._refusal(f"its folders under {top} are nested over {MAX_DEPTH} deep")
        entries = _entries(folder, MAX_SAMPLES + 1)
        self._count += len(entries)
        if self._count > MAX_SAMPLES:
            raise self._refusal(f"it has over {MAX_SAMPLES:,} files")
        tree, above = _Tree(), above | {real}
        for entry in entries:
            if entry.name.startswith(".") or entry.name.casefold() in LITTER:
                continue
            if not _is_folder(entry):
                tree[entry.name] = None
            elif (folder / entry.name).resolve() not in above:
                tree[entry.name] = self.tree(folder / entry.name, above)
        return tree

    def _refusal(self, cause: str) -> InputError:
        return setting_error("dataset", str(self._root), f"{cause}; give a smaller folder.")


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


def identity_of(file: Path, source: Path) -> str:
    """Return a digest of a file's name under ``source``, its size and its dates."""
    facts: list[object] = [str(file).removeprefix(str(source))]
    with contextlib.suppress(OSError):  # decoding says why
        stat = file.stat()
        # The change time also catches a file replaced by one of the same size and date, and the
        # inode one that has swapped names with such a file, as when folders are renamed.
        facts += stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return digest(facts)


def state_of(data: str, labels: str) -> frozenset[str]:
    """Return the identity of each image in a folder or of an ``.npz``, and of each table."""
    if not data:
        return frozenset()
    root, files = absolute(data), table_files(labels)
    with contextlib.suppress(InputError):  # loading says why
        files += [path for path, _ in contents_of(root).images] if root.is_dir() else [root]
    return frozenset(identity_of(file, root) for file in files)


def digest(value: object) -> str:
    """Return a short digest of plain values."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def _entries(folder: Path, most: int) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as scan:
            return list(itertools.islice(scan, most))
    except OSError as error:
        raise setting_error("dataset", str(folder), f"cannot read it ({error.strerror}).") from None


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that leads nowhere, or to itself
        return False

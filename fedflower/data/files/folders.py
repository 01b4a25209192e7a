"""Listing the images in a user's folders, each with its split, class and client."""

import itertools
import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fedflower.data.files.images import SUFFIXES
from fedflower.data.files.layouts import Layout, has_clients, interpret
from fedflower.errors import InputError, setting_error

LITTER = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")
MAX_FILES = 2_000_000
ENDINGS = f"these endings count: {', '.join(sorted(SUFFIXES))}"

Found = tuple[Path, tuple[str, ...]]  # a file, and the folders that lead to it


class Sample(NamedTuple):
    """One image that is used. An unlabelled one has no class, and most have no owner."""

    path: Path
    test: bool
    label: str | None
    owner: str | None


@dataclass
class Listing:
    """A folder's samples in a fixed order, and notes on the files that were left out."""

    samples: list[Sample] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def skip(self, paths: list[Path], why: str) -> None:
        """Note files that are left out."""
        if paths:
            self.notes.append(f"left out {len(paths):,} file(s) {why}, such as {paths[0]}")

    def images_among(self, files: list[Found]) -> list[Found]:
        """Return the files that are images, and note the rest."""
        images, others = [], []
        for path, folders in files:
            if path.suffix.lower() in SUFFIXES:
                images.append((path, folders))
            else:
                others.append(path)
        self.skip(others, "of no known image type")
        return images


def natural(name: str) -> tuple[list[str | int], str]:
    """Return a key that sorts client-2 before client-10."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(p) if place % 2 else p.casefold() for place, p in enumerate(pieces)], name


def list_folder(root: Path, layout: Layout, *, loose_unlabelled: bool = False) -> Listing:
    """Return the samples under a folder. Images in no class folder may count as unlabelled."""
    files = list(itertools.islice(_walk(root, (), frozenset()), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise setting_error("dataset", str(root), f"it has over {MAX_FILES:,} files; use fewer.")
    listing = Listing()
    images = listing.images_among(files)
    if not images:
        raise setting_error("dataset", str(root), f"there is no image in it; {ENDINGS}.")
    entries = interpret(images)
    splits = {entry.split for entry in entries}
    test = "test" if any(e.split == "test" and e.folders for e in entries) else "validation"
    by_client = has_clients(root, entries, test) if layout == "auto" else layout == "clients"
    spare, classless = [], []
    for entry in entries:
        # A test folder beside the clients holds class folders, and belongs to nobody.
        shared = entry.split == test and len(entry.folders) == 1
        owned = by_client and bool(entry.folders) and not shared
        owner, names = (entry.folders[0], entry.folders[1:]) if owned else (None, entry.folders)
        label = None if entry.unlabelled or not names else names[0]
        in_training = entry.split in (None, "train")
        stray = entry.split is None and "train" in splits and label and not by_client
        if not label and not (in_training and (owned or entry.unlabelled or loose_unlabelled)):
            classless.append(entry.path)
        elif stray or (not in_training and entry.split != test):
            spare.append(entry.path)
        else:
            listing.samples.append(Sample(entry.path, entry.split == test, label, owner))
    listing.skip(classless, "in no class folder (unlabelled images belong in unlabeled/)")
    listing.skip(spare, "in neither the training nor the test folder")
    return listing


def image_files(folder: Path) -> tuple[list[Path], list[str]]:
    """Return the images anywhere under a folder, and a note on any other files."""
    listing = Listing()
    if not (found := listing.images_among(list(_walk(folder, (), frozenset())))):
        raise InputError(f"{folder} holds no image; {ENDINGS}.")
    return [path for path, _ in found], listing.notes


def _walk(folder: Path, names: tuple[str, ...], above: frozenset[Path]) -> Iterator[Found]:
    """Yield each file under a folder. Links are followed, but not in circles."""
    if (real := folder.resolve()) in above:
        return
    try:
        with os.scandir(folder) as scan:
            found = {entry.name: entry.is_dir() for entry in scan}
    except OSError as error:
        raise setting_error("dataset", str(folder), f"cannot read it ({error.strerror}).") from None
    for name in sorted(found, key=lambda name: natural(_text(name))):
        if name.startswith(".") or name.casefold() in LITTER:
            continue
        if found[name]:
            yield from _walk(folder / name, (*names, _text(name)), above | {real})
        else:
            yield folder / name, names


def _text(name: str) -> str:
    """Return a name in one Unicode form: macOS stores accents apart from their letters."""
    try:
        return unicodedata.normalize("NFC", os.fsencode(name).decode())
    except UnicodeDecodeError:  # from a zip file made on Windows
        return os.fsencode(name).decode("latin-1")

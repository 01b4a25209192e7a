"""What the names of a user's folders mean: splits, unlabelled images, classes and clients."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from fedflower.errors import setting_error

Layout = Literal["auto", "classes", "clients"]
Folders = tuple[str, ...]

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "eval"), "validation")
UNLABELLED = re.compile(r"(?<![a-z])unlabell?ed(?![a-z])", re.I)
WRAPPER = re.compile(r"(labell?ed[\W_]*)?(images|imgs|data)?|clients", re.I)
CLIENT = re.compile(r"(client|site|device|node|party|user|hospital)([\W_]*\d+|[\W_].+)", re.I)
SERVER = "server"


class Entry(NamedTuple):
    """One image. ``folders`` are those on its path that could name a client or a class."""

    path: Path
    split: str | None
    unlabelled: bool
    folders: Folders


def interpret(images: Sequence[tuple[Path, Folders]]) -> list[Entry]:
    """Take the wrappers, the split and the unlabelled mark out of each image's folders."""
    plain = _unwrapped({folders for _, folders in images})
    splits = [_splits_at(level, plain.values()) for level in (0, 1)]
    meanings = {}
    for original, folders in plain.items():
        at = next((n for n, name in enumerate(folders[:2]) if name in splits[n]), None)
        rest = [name for level, name in enumerate(folders) if level != at]
        mark = next((n for n, name in enumerate(rest) if UNLABELLED.search(name)), None)
        split = None if at is None else splits[at][folders[at]]
        meanings[original] = split, mark is not None, tuple(rest[:mark])
    return [Entry(path, *meanings[folders]) for path, folders in images]


def has_clients(root: Path, entries: Iterable[Entry], test: str) -> bool:
    """Tell whether the top folders are clients or classes, or raise if that is ambiguous."""
    inside: dict[str, set[str]] = {}
    tested, with_images = set(), set()
    for entry in (entry for entry in entries if entry.folders):
        if entry.split == test and len(entry.folders) == 1:
            tested.add(entry.folders[0])
        elif entry.split in (None, "train"):
            inside.setdefault(entry.folders[0], set()).update(entry.folders[1:2])
            if len(entry.folders) == 1 and not entry.unlabelled:
                with_images.add(entry.folders[0])
    tops = [top for top in inside if top.casefold() != SERVER]
    seconds = [name for names in inside.values() for name in names]
    if not seconds or tested & inside.keys() or with_images == inside.keys():
        return False
    if len(tops) < len(inside) or all(map(CLIENT.fullmatch, tops)) or tested & set(seconds):
        return True
    if not with_images and len(set(seconds)) < len(seconds):  # the same names recur
        return True
    raise setting_error(
        "dataset",
        str(root),
        f"its top folders ({', '.join(tops[:3])}) could be classes or clients, as they hold "
        "further folders. Set layout to classes or clients, or give a folder further in.",
    )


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

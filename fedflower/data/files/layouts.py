"""What a user's folders stand for: wrappers, splits, unlabelled images, classes and clients.

Where the signs are weak, nothing is guessed: the error shows the setting that decides.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fedflower.data.files import names
from fedflower.data.files.names import Folders
from fedflower.data.files.reading import SERVER_FOLDER, TRAIN, Reading
from fedflower.errors import first_few

LABELS_OR_LAYOUT = "If the labels are in a table, give it with --labels FILE.csv."


class UnclearError(ValueError):
    """The folders can be read in more than one way."""


class Entry(NamedTuple):
    """One image. ``folders`` are those on its path that could name a client or a class."""

    path: Path
    split: str | None
    unlabelled: bool
    folders: Folders


def interpret(images: Sequence[tuple[Path, Folders]], reading: Reading) -> list[Entry]:
    """Take the wrappers, the split and the unlabelled mark out of each image's folders."""
    plain = unwrapped({folders for _, folders in images}, reading)
    top = _top_splits(plain.values(), reading)
    inner = [path[1:] for path in plain.values() if path and path[0] not in top]
    return entries_of(images, plain, [top, _inner_splits(inner, reading)])


def entries_of(
    images: Sequence[tuple[Path, Folders]],
    plain: Mapping[Folders, Folders],
    splits: Sequence[Mapping[str, str]],
) -> list[Entry]:
    """Return the entries, given each path without wrappers and the splits at its first levels."""
    meanings = {}
    for original, folders in plain.items():
        at = next((n for n, name in enumerate(folders[:2]) if name in splits[n]), None)
        rest = [name for level, name in enumerate(folders) if level != at]
        mark = next((n for n, name in enumerate(rest) if names.UNLABELLED.search(name)), None)
        split = None if at is None else splits[at][folders[at]]
        meanings[original] = split, mark is not None, tuple(rest[:mark])
    return [Entry(path, *meanings[folders]) for path, folders in images]


def has_clients(entries: Iterable[Entry], test: str, *, by_recurrence: bool) -> bool:
    """Tell whether the top folders are clients or classes.

    With ``by_recurrence``, it is enough that the same names recur in them.
    """
    inside: dict[str, set[str]] = {}
    tested, with_images = set(), set()
    for entry in (entry for entry in entries if entry.folders):
        if entry.split == test and len(entry.folders) == 1:
            tested.add(entry.folders[0])
        elif entry.split in (None, TRAIN):
            inside.setdefault(entry.folders[0], set()).update(entry.folders[1:2])
            if len(entry.folders) == 1 and not entry.unlabelled:
                with_images.add(entry.folders[0])
    tops = [top for top in inside if top.casefold() != SERVER_FOLDER]
    seconds = [name for each in inside.values() for name in each]
    if not seconds or tested & inside.keys() or with_images == inside.keys():
        return False
    if len(tops) < len(inside) or all(map(names.CLIENT.fullmatch, tops)) or tested & set(seconds):
        return True
    if by_recurrence and not with_images and len(set(seconds)) < len(seconds):
        return True
    raise UnclearError(
        f"its top folders ({first_few(tops, 3)}) could be classes or clients, as they hold further "
        "folders. Set --layout classes or --layout clients, or give a folder further in. "
        + LABELS_OR_LAYOUT
    )


def require_one_level_of_clients(entries: Sequence[Entry], reading: Reading) -> None:
    """Refuse ``region/site/class``, in which the sites would be taken for the classes."""
    paths = {entry.folders for entry in entries if not entry.unlabelled}
    flat = {path[0] for path in paths if len(path) == 1} | set(reading.classes)
    pairs = sorted({path[:2] for path in paths if len(path) > 1})
    tops, seconds = {top for top, _ in pairs}, {second for _, second in pairs}
    if reading.layout == "classes" or seconds & flat or (reading.layout == "auto" and tops <= flat):
        return
    below = Counter(name for _, name in {(path[0], path[2]) for path in paths if len(path) > 2})
    recurring = sorted(name for name, count in below.items() if count > 1)
    if recurring and (len(seconds) == len(pairs) or all(map(names.CLIENT.fullmatch, seconds))):
        raise UnclearError(
            f"its classes seem to be at the third level ({first_few(recurring, 3)}), as in "
            "region/site/class. Give each site a top folder, by moving "
            f"{'/'.join(pairs[0])} to {'-'.join(pairs[0])} and so on, and then set --layout "
            f"clients. If {first_few(sorted(tops), 3)} are the classes, set --layout classes. "
            + LABELS_OR_LAYOUT
        )


def require_decided(classes: Iterable[str], by_client: bool) -> None:
    """Refuse to take a folder such as ``unsorted`` for a class."""
    if undecided := sorted(filter(names.UNDECIDED.fullmatch, classes)):
        remedy = "give it a name that says more" if by_client else "set --layout classes"
        raise UnclearError(
            f"the folder {undecided[0]!r} would be a class. If its images have no label yet, "
            f"rename it unlabeled. If it is a class, {remedy}."
        )


def require_likely_classes(classes: Collection[str], by_client: bool) -> None:
    """Refuse to take folders for classes whose names say that they are something else."""
    listed = sorted(classes, key=names.natural)
    doubts = [f"{name!r} is seldom one" for name in listed if names.NO_CLASS.fullmatch(name)]
    for kind, pattern in names.NO_CLASSES.items():
        if 2 * sum(bool(pattern.fullmatch(name)) for name in listed) > len(listed):
            doubts.append(f"they look like {kind}")
    spellings: dict[str, str] = {}
    for name in listed:
        if (first := spellings.setdefault(name.strip().casefold(), name)) != name:
            doubts.append(f"{first!r} and {name!r} may be one; if so, rename one")
    if doubts:
        remedy = "--layout classes if they are the classes"
        if by_client:
            remedy = "--layout clients if they are, or --layout classes if the top folders are"
        raise UnclearError(
            f"the folders {first_few(listed, 3)} would be the classes, but {doubts[0]}. "
            f"{LABELS_OR_LAYOUT} Otherwise set {remedy}."
        )


def unwrapped(paths: Collection[Folders], reading: Reading) -> dict[Folders, Folders]:
    """Drop folders that say nothing: ``images``, ``a/a`` from unzipping, one around the rest."""
    inside: dict[Folders, set[str]] = defaultdict(set)
    for path in paths:
        for level, name in enumerate(path):
            inside[path[:level]].add(name)
    plain_ones = {above: sum(map(_is_plain, found)) for above, found in inside.items()}

    def says_nothing(above: Folders, name: str) -> bool:
        if name in reading.classes:
            return False
        held = inside.get((*above, name), set())
        if above[-1:] == (name,):
            return bool(held or (len(inside[above]) == 1 and names.split_named(name)))
        is_around = plain_ones[above] == 1 or paired_splits(held)
        return bool(
            (names.WRAPPER.fullmatch(name) and is_around) or names.ALWAYS_A_WRAPPER.fullmatch(name)
        )

    plain = {p: tuple(x for n, x in enumerate(p) if not says_nothing(p[:n], x)) for p in paths}
    least = 3 if reading.layout == "clients" else 2
    while len(tops := {path[0] for path in plain.values() if path}) == 1:
        top = tops.pop()
        is_meant = top.casefold() in names.SPLITS or names.UNLABELLED.search(top)
        if is_meant or top in reading.classes or max(map(len, plain.values())) < least:
            break
        plain = {original: path[1:] for original, path in plain.items()}
    return plain


def paired_splits(folders: Iterable[str]) -> dict[str, str]:
    """Return the names that differ only in their split, such as ``seg_train`` and ``seg_test``."""
    families: dict[Folders, dict[str, str]] = defaultdict(dict)
    for name in folders:
        if named := names.split_named(name):
            families[named[1]][name] = named[0]
    pairs = (each for each in families.values() if len(set(each.values())) > 1)
    return {name: split for each in pairs for name, split in each.items()}


def _top_splits(paths: Iterable[Folders], reading: Reading) -> dict[str, str]:
    """Return the top folders that are splits. A class may be called train, valid or test tube."""
    inside = _inside(paths)
    # Split folders hold class folders, so a flat folder with the name of one of those is a class.
    classes = {x for top in inside if names.split_named(top) for x in inside[top]}
    tops = {top for top in inside if inside[top] or top not in classes} - set(reading.classes)
    splits = paired_splits(tops)
    trains = [top for top in tops if names.bare_split(top) == TRAIN]
    flat = splits or [*trains, *filter(names.HELD_OUT.fullmatch, tops if trains else ())]
    if len(flat) > 1 and not any(inside[name] for name in flat) and not reading.classes:
        if reading.layout == "classes":
            return {}
        raise UnclearError(
            f"{first_few(sorted(flat), 3)} look like splits, and hold no class folders. "
            f"{LABELS_OR_LAYOUT} If they are classes, set --layout classes."
        )
    others = {top for top in inside if _is_plain(top)}
    for top, split in names.bare_splits(sorted(tops - splits.keys())).items():
        has_classes = inside[top] & others or (inside[top] and not others)
        if has_classes or reading.classes or reading.layout == "clients":
            splits[top] = split
        elif reading.layout == "auto" and inside[top]:
            if not all(inside[other] or names.CLIENT.fullmatch(other) for other in others):
                raise UnclearError(_class_or_split(top))
            splits[top] = split
        elif reading.layout == "auto" and split != TRAIN:
            if not any(inside.values()) or len(others) < 2 or not all(map(inside.get, others)):
                raise UnclearError(_class_or_split(top))
            splits[top] = split
    return splits


def _inner_splits(paths: Sequence[Folders], reading: Reading) -> dict[str, str]:
    """Return the folders within a client's or a class's that are splits."""
    inside = {name: each for name, each in _inside(paths).items() if name not in reading.classes}
    splits = names.bare_splits(inside) | paired_splits(inside)
    if all(name in splits or names.UNLABELLED.search(name) for name in inside):
        return splits
    if reading.layout != "classes" and not paired_splits(inside):  # or a class with subfolders
        doubtful = [name for name in splits if inside[name] and not inside[name] & inside.keys()]
        if doubtful and reading.layout == "auto":
            raise UnclearError(
                f"the folders {doubtful[0]!r} could be a class or a split. Set --layout clients if "
                "they are a class, or give each client a folder for each split."
            )
        return {name: split for name, split in splits.items() if inside[name] & inside.keys()}
    return splits if any(inside[name] for name in splits) else {}


def _class_or_split(name: str) -> str:
    return (
        f"the folder {name!r} could be a class or a split. If it is a class, set --layout "
        "classes. Otherwise give it class folders, rename it unlabeled, or move it out."
    )


def _inside(paths: Iterable[Folders]) -> dict[str, set[str]]:
    inside: dict[str, set[str]] = {}
    for path in filter(None, paths):
        inside.setdefault(path[0], set()).update(path[1:2])
    return inside


def _is_plain(name: str) -> bool:
    """Tell whether a name has no meaning of its own, so that it is a class's or a client's."""
    has_meaning = names.UNLABELLED.search(name) or names.ALWAYS_A_WRAPPER.fullmatch(name)
    return not (has_meaning or name.casefold() == SERVER_FOLDER or names.bare_split(name))

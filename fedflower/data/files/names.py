"""What a folder's name may mean, by itself."""

import re
from collections.abc import Iterable

from fedflower.data.files.reading import TEST, TRAIN, VALIDATION

Folders = tuple[str, ...]

SPLITS = {"train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "eval"), VALIDATION)
FILLERS = {"set", "data", "dataset", "images", "image", "imgs", "img", "v"}
UNLABELLED = re.compile(r"(?<![a-z])unlabell?ed(?![a-z])", re.I)
WRAPPER = re.compile(r"images|imgs|data", re.I)  # unless classes lie beside it
ALWAYS_A_WRAPPER = re.compile(r"labell?ed[\W_]*(images|imgs|data)?|clients", re.I)
CLIENT = re.compile(r"(client|site|device|node|party|user|hospital)([\W_]*\d+|[\W_].+)", re.I)
HELD_OUT = re.compile(r".+[\W_](test|val)|pred(ict(ions?)?)?|inference|holdout|submission", re.I)

_MONTH = (
    r"jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|nov(ember)?|dec(ember)?"
)
_YEAR = r"(199|20[0-4])\d"
_DATE = (
    rf"{_YEAR}([-_. ]\d\d?){{0,2}}|{_YEAR}[-_. ]?[01]\d[-_. ]?[0-3]\d(\D.*)?"
    rf"|(\d\d?[-_. ]){{1,2}}{_YEAR}"
)
_NUMBERED = "day|week|month|batch|part|fold|session|images|patient|subject|study|cam|camera"
# Names that people give to folders that are no classes. Most of the names must match.
NO_CLASSES = {
    "dates": re.compile(rf"{_DATE}|({_MONTH})([\W_]*\d+)?", re.I),
    "clients": re.compile(
        r"(client|site|hospital)[\W_].+|(client|site|hospital|device|node|user)[\W_]*\d+", re.I
    ),
    "batches of files": re.compile(rf"(.*[\W_])?({_NUMBERED})[\W_]*\d+|dcim", re.I),
}
# One of these among the classes is enough.
NO_CLASS = re.compile(r"images|imgs|data|masks|labels|annotations|thumbnails", re.I)
# What people write, in a cell or on a folder, for images whose class nobody has settled.
UNDECIDED = re.compile(
    r"(un|not?|to|needs?)[\W_]*((be|yet)[\W_]*)?"
    r"(label(l?ed|l?ing|s)?|sort(ed)?|classif(y|ied)|categori[sz]ed?|annotated?|review(ed)?"
    r"|check(ed)?|assigned|decided|sure|certain|clear)"
    r"|skip(ped)?|ignored?|pending|tb[cd]|to[\W_]?do|don.?t know|not known",
    re.I,
)


def split_named(name: str) -> tuple[str, Folders] | None:
    """Return the split that a name such as ``seg_train`` mentions, and its other words."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    if len(found := [SPLITS[word] for word in words if word in SPLITS]) != 1:
        return None
    return found[0], tuple(word for word in words if word not in SPLITS and word not in FILLERS)


def bare_split(name: str) -> str | None:
    """Return the split of a name that says no more than that, such as ``test`` or ``test_set``."""
    split, other_words = split_named(name) or (None, ())
    return None if other_words else split


def bare_splits(folders: Iterable[str]) -> dict[str, str]:
    """Return those of the names that have a ``bare_split``, each with that split."""
    splits = {name: bare_split(name) for name in folders}
    return {name: split for name, split in splits.items() if split}


def natural(name: str) -> tuple[list[str | int], str]:
    """Return a key that sorts client-2 before client-10."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(p) if place % 2 else p.casefold() for place, p in enumerate(pieces)], name

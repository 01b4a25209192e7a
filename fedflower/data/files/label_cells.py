"""What a cell of a table of labels means, and which cells should not become classes."""

import ast
import contextlib
import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from fedflower.core.files import from_text
from fedflower.data.files import names
from fedflower.data.files.reading import TEST, TRAIN, VALIDATION

MAX_NAME, FEW_CLASSES = 200, 20
NO_LABEL = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "nan", "NaN", "null", "NULL", "?"}
NO_LABEL |= {"N/a", "n/k", "N/K", "N/k"}  # the option unlabeled cannot list a cell with a slash
YES, NO = re.compile(r"1([.,]0*)?|true|yes|x", re.I), re.compile(r"|0([.,]0*)?|false|no", re.I)
INVISIBLE = re.compile(r"[\xad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]")
JOINS = re.compile(r"\s*[,/+&]\s*|\s+(?:and|or)\s+")
MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
# Folders of earlier releases' runs are read by ``names.SPLITS``, so that cannot take these.
MORE_SPLITS = {"trainval": TRAIN, "dev": VALIDATION, "evaluation": VALIDATION}
MORE_SPLITS |= {"holdout": TEST, "heldout": TEST}
# What tools and people write that is not one plain name. Each pattern matches a whole cell.
DOUBTS = {
    "several labels": r"(?s).*[|;\n].*|\d+(,? \d+)+",
    "a missing label": r"None|NaT|\\N|NAN|Nan|Null|na|(?i:n\.a\.?)|[-\u2013\u2014_.]+",
    "an unsure label": rf".*\?\)?|(?i:{names.UNDECIDED.pattern})",
    "a spreadsheet's error or formula": r'#[A-Z/0_]+[!?]|#NV|Err:\d+|=([A-Z]+\(|").*',
    "a program's value": (  # but a name may begin with a mark such as (a)
        r"""(?![\[(]\w+[\])] ?\w)[\[(<].*[\])>]|\{.*|(tensor|array|np\.\w+)\(.*|b?'.*'|".*"$"""
    ),
    "a date": rf"\d{{4}}-\d\d-\d\d.*|\d\d?[./]\d\d?[./]\d{{4}}|\d\d?[-.] ?(?i:{MONTH})",
    "a measurement or a probability": r"-?(0[.,]\d\d+|\d+[.,]\d{3,}|[\d.,]+[eE][-+]\d+|inf)|\d+-",
    "text in the wrong encoding": r".*([ÂÃ][\x80-\xbf]|â€|[À-ÿ]{4}|[\x00-\x1f\x7f-\x9f\ufffd]).*",
}


def tidy(cell: str) -> str:
    """Return a name in one form, where a spreadsheet shows several alike, such as 3 and 3.0."""
    text = INVISIBLE.sub("", unicodedata.normalize("NFC", from_text(cell)))
    text = re.sub(r"[^\S\n]+", " ", text).strip()
    text = re.sub(r"^[\u2212\u2013](?=[0-9.,]+$)", "-", text)
    if re.fullmatch(r"-?[0-9](\.[0-9]+)?[eE]\+0[0-3]", text) and float(text).is_integer():
        return str(int(float(text)))  # as NumPy's savetxt writes whole numbers
    return re.sub(r"^(-?[0-9]+)[.,]0{1,2}$", r"\1", text)


def label_of(cell: str) -> str:
    """Return a cell's label, or "" for none. The labels of a list are joined by ``|``."""
    labels = [cell]
    if cell.startswith(("[", "{")) and len(cell) <= MAX_NAME:  # from pandas or Label Studio
        with contextlib.suppress(ValueError, SyntaxError, TypeError, KeyError, MemoryError):
            value = ast.literal_eval(cell)
            items = value["choices"] if isinstance(value, dict) else value
            if isinstance(items, list) and all(isinstance(item, str | int) for item in items):
                labels = [str(item) for item in items]
    tidied = (tidy(label) for label in labels)
    return "|".join(x for x in tidied if x not in NO_LABEL and not names.UNLABELLED.search(x))


@functools.lru_cache(256)
def flag_of(cell: str) -> bool | None:
    """Return what a cell of a one-hot column says, or ``None`` if it is neither yes nor no."""
    if YES.fullmatch(tidy(cell)):
        return True
    return False if NO.fullmatch(tidy(cell)) else None


def split_of(cell: str) -> str | None:
    """Return the split that a cell names, and nothing more than that."""
    text = cell[:MAX_NAME]
    return names.bare_split(text) or MORE_SPLITS.get(re.sub(r"[\W_]|set$", "", text.casefold()))


def signs_for_no_label(classes: Collection[str]) -> set[str]:
    """Return -1 and -, except where their opposite shows that they are classes."""
    signs = set()
    if set(classes) != {"-1", "1"}:
        signs.add("-1")
    if "+" not in classes:
        signs.add("-")
    return signs


def doubts_about(places: Mapping[str, str], count: int, known: Collection[str]) -> Iterator[str]:
    """Yield each reason to think that a table's labels are not the names of classes.

    ``places`` has a row for each label, and for "" if a cell is empty. ``count`` rows have a label.
    The classes of an existing model are ``known``, and beyond doubt.
    """
    classes = {*places, *known} - {""}
    new = sorted(classes - set(known))
    if len(new) > max(FEW_CLASSES, count / 2):
        yield f"{count:,} rows have {len(new):,} different labels, such as {new[0]!r}."
        return
    if new == ["-1", "1"] and "" in places:
        yield (
            f"{places['-1']}: the labels are 1, -1 and empty. If -1 is uncertain and empty is "
            "absent, as in CheXpert, write 0 in the empty cells."
        )
    for label in new:
        if resemblance := _resemblance(label, classes):
            yield f"{places[label]}: {label!r} looks like {resemblance}."
    yield from second_spellings(places, known)


def second_spellings(places: Mapping[str, str], known: Collection[str] = ()) -> Iterator[str]:
    """Yield a sentence for each pair of names such as Red fox and red_fox, or 01 and 1."""
    first = {_spelling(name): name for name in known}
    for name in sorted(places.keys() - {"", *known}):
        other = first.setdefault(_spelling(name), name)
        if other != name:
            yield f"{places[name]}: {name!r} looks like another spelling of {other!r}."


def respelt(labels: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """Return the known class for each label that is another spelling of that one alone."""
    classes = defaultdict(list)
    for name in known:
        classes[_spelling(name)].append(name)
    found = {label: classes[_spelling(label)] for label in sorted({*labels} - {"", *known})}
    return {label: each[0] for label, each in found.items() if len(each) == 1}


def _resemblance(label: str, classes: Collection[str]) -> str | None:
    if label in ("+", "-"):
        return None
    lists = [parts for parts in (JOINS.split(label), label.split()) if len(parts) > 1]
    if any(all(part in classes for part in parts) for parts in lists):
        return "several labels"
    if "," in label and any(part.strip() in classes for part in label.split(",")):
        return "several labels"
    return next((what for what, pattern in DOUBTS.items() if re.fullmatch(pattern, label)), None)


def _spelling(name: str) -> str:
    text = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
    text = text.replace("\u2019", "'")
    return re.sub(r"(?<=[^\W\d])[\s_-]+(?=\w)|^0+(?=\d+$)", "", text)

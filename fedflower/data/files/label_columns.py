"""What a column of a table of labels may hold, by its header and by its cells."""

import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Sequence

from fedflower.data.files import names
from fedflower.data.files.images import SUFFIXES
from fedflower.data.files.label_cells import (
    DOUBTS,
    FEW_CLASSES,
    MAX_NAME,
    NO_LABEL,
    flag_of,
    split_of,
    tidy,
)
from fedflower.data.files.reading import TEST, TRAIN
from fedflower.data.files.table_file import MAX_COLUMNS

MOST_SPLITS, LEAST_REPEATS, MOSTLY = 7, 10, 2 / 3
EVERYDAY_WORDS = {"train", "valid"}  # beside tram or invalid, they name no split
NO_CLASS = re.compile(rf"\d*[.,]\d{{2,}}|{DOUBTS['a date']}")
# These patterns match a whole header, in lower case and without spaces or signs.
FILE = re.compile(
    r"(image|img|photo|relative|rel)?(file|path|filepath|filename|pathname|url)|fname"
    r"|(image|img|photo|picture)(name|id|index)?"
)
FILE_IF_NO_OTHER = re.compile(r"id|idcode|name")
FOLDER = re.compile(r"rel(ative)?path|(image|img|file|sub)?(path|folder|dir|directory)(name|path)?")
LABEL = re.compile(
    r"labels?|classes|(label|class)(name|id)?|category|target|species|breed|diagnosis|dx|choice"
    r"|findinglabels|groundtruth(label)?"
)
WEAK_LABEL = re.compile(r"category|target")
MAYBE_LABEL = re.compile(
    r"(?!.*(by|notes?|comments?|source)$)"  # these are about the label
    r".*(label(?!l?e[dr]|l?ing)|class|categor|truth|correct(?!ive)).*|tags?|gt|actual"
    r"|.*(species|diagnosis|target|choice)\d*"
)
NOT_LABEL = re.compile(rf"id|idcode|{FILE.pattern}|{FOLDER.pattern}")
CLIENT = re.compile(r"(client|site)(id|name)?")
SPLIT = re.compile(r"split|subset|set")
MAYBE_SPLIT = re.compile(r".*(split|holdout|heldout).*|partition|(k|cv)?fold(id)?")
GROUP = re.compile(
    r"(lesion|patient|subject|participant|person|individual|case|study|series|exam|visit|session"
    r"|specimen|slide|sample|group|video|clip|seq|sequence|burst|event|scene|object|item|part|unit"
    r"|serial|batch|lot)(id|uid|instanceuid|no|nr|num|number|name|code)?|mrn|pid"
)
# These two match a header's words, in lower case and with a space between them.
ID = re.compile(r"(.* )?(u?u?id|(?<!yes )no|nr|num|number|ref|reference|serial)")
MARK = re.compile(r"\b(is|in|for|used?|flag)\b")


class Column:
    """A header and the cells below it. ``values`` counts the cells that are not empty."""

    def __init__(self, name: str, cells: Sequence[str]) -> None:
        self.name, self.key, self.cells = tidy(name), key_of(name), cells
        self.values = Counter(cell for cell in cells if cell not in NO_LABEL)
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.name[:MAX_NAME]).replace("#", " no")
        self._words = " ".join(re.findall(r"[^\W_]+", spaced.casefold()))

    def holds_images(self) -> bool:
        """Tell whether most of the cells end as the name of an image does."""
        return 2 * sum(map(_is_image, self.cells)) > len(self.cells)

    def holds_flags(self) -> bool:
        """Tell whether most filled cells are yes or no, so that a slip is refused by its row."""
        odd = sum(count for cell, count in self.values.items() if flag_of(cell) is None)
        return not odd or 2 * odd < self.values.total()

    def holds_splits(self) -> bool:
        """Tell whether the cells are train, one or two other splits, and nothing else."""
        return all(map(split_of, self.values)) and {TRAIN} < set(map(split_of, self.values))

    def may_hold_classes(self) -> bool:
        """Tell whether some cell is neither empty, nor a date, nor a measurement."""
        return not all(map(NO_CLASS.fullmatch, self.values))

    def sorts_into_classes(self) -> bool:
        """Tell whether the cells divide the rows as labels do, and nothing shows another use."""
        are_few = 1 < len(set(self.cells)) <= max(FEW_CLASSES, len(self.cells) / 2)
        has_other_use = self._is_named_as_group() or self.may_be_split()
        return are_few and self.may_hold_classes() and not has_other_use

    def splits(self) -> dict[str, str | None]:
        """Return the split that each value names, if any. ``is_test`` says it by yes and no."""
        marked = self._marked_split()
        others = marked and (TEST if marked == TRAIN else TRAIN)
        answers = {True: marked, False: others, None: None}
        return {cell: split_of(cell) or answers[flag_of(cell)] for cell in self.values}

    def may_be_split(self) -> bool:
        """Tell whether the header or the cells hint at a split."""
        if MAYBE_SPLIT.fullmatch(self.key) or (self._marked_split() and self.holds_flags()):
            return True
        if len(self.values) > MOST_SPLITS:
            return False
        mentioned = {named[0] for named in map(names.split_named, self.values) if named}
        bare = [cell.casefold() for cell in self.values if split_of(cell)]
        marks_some_rows = len(bare) == len(self.values) and self.values.total() < len(self.cells)
        return len(mentioned) > 1 or marks_some_rows or not EVERYDAY_WORDS.issuperset(bare)

    def may_be_group(self, labels: Sequence[str]) -> bool:
        """Tell whether values recur, and the header or the labels hint that they are groups."""
        if len(self.values) in (1, self.values.total()):
            return False
        rows = [(x, y) for x, y in zip(self.cells, labels, strict=True) if y and x in self.values]
        values, classes = len({x for x, _ in rows}), len({y for _, y in rows})
        if values <= classes and _agreement([(y, x) for x, y in rows]) > MOSTLY:
            return False  # another name for the label: a class would lie on one side of the split
        if self._is_named_as_group():
            return True
        are_many = values >= 2 * classes and len(rows) - values >= LEAST_REPEATS
        return are_many and _agreement(rows) > MOSTLY

    def _is_named_as_group(self) -> bool:
        return bool(GROUP.fullmatch(self.key) or ID.fullmatch(self._words))

    def _marked_split(self) -> str | None:
        return split_of(MARK.sub("", self._words))


def _agreement(pairs: Sequence[tuple[str, str]]) -> float:
    """Return how far pairs with one key have one value, as a kappa: 0 is chance, and 1 always."""
    keys, values = Counter(key for key, _ in pairs), Counter(value for _, value in pairs)
    both = Counter(pairs)
    shares = [(both[pair] - 1) / (keys[pair[0]] - 1) for pair in pairs if keys[pair[0]] > 1]
    if not shares or len(values) == 1:
        return 0
    chance = sum((count / len(pairs)) ** 2 for count in values.values())
    return (statistics.fmean(shares) - chance) / (1 - chance)


def header_score(cells: list[str], file: str | None) -> int:
    """Return 0 for a row that is no header, and most for one that names the files and labels."""
    is_title = not any(cells[1:])
    if is_title or any(map(_is_image, cells)):
        return 0
    keys = [key_of(cell) for cell in cells[: MAX_COLUMNS + 1]]
    weights = {FILE: 2, FILE_IF_NO_OTHER: 1, LABEL: 1}
    score = sum(weight for pattern, weight in weights.items() if any(map(pattern.fullmatch, keys)))
    return score + 5 if file and key_of(file) in keys else score


def _is_image(cell: str) -> bool:
    return cell[cell.rfind(".") :].lower() in SUFFIXES


def key_of(name: str) -> str:
    """Return a header in lower case, without spaces or signs."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name[:MAX_NAME]).casefold())

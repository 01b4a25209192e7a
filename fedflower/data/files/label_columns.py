"""What a column of a table of labels may hold, by its header and by its cells."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from fedflower.data.files import names
from fedflower.data.files.images import SUFFIXES
from fedflower.data.files.label_cells import MAX_NAME, NO_LABEL, flag_of, split_of, tidy
from fedflower.data.files.reading import TRAIN
from fedflower.data.files.table_file import MAX_COLUMNS

MOST_SPLITS, LEAST_UNNAMED_GROUPS = 7, 10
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
MAYBE_LABEL = re.compile(
    r".*(label(?!l?e[dr]|l?ing)|class|categor|truth|correct).*|tags?|gt|actual"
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
ID = re.compile(r".+([\W_](?i:u?u?id)|[a-z]I[dD])")  # this one matches the header as written


class Column:
    """A header and the cells below it. ``values`` counts the cells that are not empty."""

    def __init__(self, name: str, cells: Sequence[str]) -> None:
        self.name, self.key, self.cells = tidy(name), key_of(name), cells
        self.values = Counter(cell for cell in cells if cell not in NO_LABEL)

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

    def holds_fractions(self) -> bool:
        """Tell whether the cells are measurements or probabilities, or all empty."""
        return all(re.fullmatch(r"\d*[.,]\d{2,}", value) for value in self.values)

    def may_be_split(self) -> bool:
        """Tell whether the header or the cells hint at a split."""
        if MAYBE_SPLIT.fullmatch(self.key) or (names.split_named(self.name) and self.holds_flags()):
            return True
        if len(self.values) > MOST_SPLITS:
            return False
        return 2 * sum(bool(names.split_named(value)) for value in self.values) >= len(self.values)

    def may_be_group(self, labels: Sequence[str]) -> bool:
        """Tell whether values recur, and the header or the labels hint that they are groups."""
        sizes = [count for count in self.values.values() if count > 1]
        if not sizes or len(self.values) == 1:
            return False
        if GROUP.fullmatch(self.key) or ID.fullmatch(self.name):
            return True
        # Under any header: there are far more values than classes, and each gives the label away.
        pairs = {pair for pair in zip(self.cells, labels, strict=True) if all(pair)}
        gives_label_away = len(pairs) == len(dict(pairs))
        are_many = len(sizes) >= max(LEAST_UNNAMED_GROUPS, 2 * len(set(labels)))
        return gives_label_away and are_many and 2 * sum(sizes) > len(labels)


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

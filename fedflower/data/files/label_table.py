"""Reading a CSV of labels as spreadsheets and labelling tools save it."""

import contextlib
import csv
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fedflower.core import registry
from fedflower.core.specs import tables_of
from fedflower.data.files.images import SUFFIXES
from fedflower.data.files.names import UNLABELLED
from fedflower.errors import InputError, setting_error

DELIMITERS, HEADER_WITHIN, OFF = ",;\t", 50, "none"
# Headers in lower case and without signs. An earlier pattern wins over a later one.
HEADERS = {
    "file": (
        r"(image|img|photo|relative|rel)?(file|path|filepath|filename|pathname|url)|fname",
        r"(image|img|photo|picture)(name|id|index)?",
        r"id|idcode|name",
    ),
    "label": (
        r"labels?|labelname|class|classes|classname",
        r"category|target|species|breed|diagnosis|dx|choice|tags?|findinglabels|(label|class)id",
    ),
    "client": (r"client(id|name)?", r"site(id|name)?"),
    "split": (r"split|subset|set",),
}
NO_LABEL = {"", "NA", "N/A", "n/a", "#N/A", "nan", "NaN", "null", "NULL", "?"}
SIGNED = {"-1": {"-1", "1"}, "-": {"-", "+"}}  # no label, except as one of these classes
ONE, ZERO = re.compile(r"1([.,]0*)?|true|yes|x", re.I), re.compile(r"|0([.,]0*)?|false|no", re.I)


class Row(NamedTuple):
    """What a row says. ``place`` names its file and its number, as a spreadsheet counts."""

    place: str
    file: str
    labels: tuple[str, ...]
    client: str
    split: str


class Table(NamedTuple):
    """The rows below the header, without empty ones. ``is_named``: the header says "labels"."""

    rows: list[Row]
    header: list[str]
    is_named: bool
    is_one_hot: bool


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of the setting ``labels``. ``label`` may list one-hot columns."""

    file: str | None = None
    label: str | None = None
    client: str | None = None
    split: str | None = None
    folder: str | None = None
    only: str | None = None
    encoding: str = "utf-8-sig"


def parse_spec(spec: str) -> tuple[list[Path], Options]:
    """Return the files that ``FILE[+FILE...][,key=value...]`` names, and its options."""
    files, options = tables_of(spec)
    return [*map(Path, files)], registry.build("labels", f"CSV{options}", {"CSV": Options})


def read_table(path: Path, options: Options) -> Table:
    """Return what a file says."""
    table = _table(path, options)
    header, body = table[0][1], [(n, cells) for n, cells in table[1:] if cells != table[0][1]]
    width = max(place for place, name in enumerate(header, 1) if name)
    for number, cells in body:
        if any(cells[len(header) :]):
            advice = "has more cells than the header; put quotes around a cell with a separator"
            raise InputError(f"{path}, row {number}: it {advice}.")
        cells += [""] * (width - len(cells))
    file, client, split = (
        _column(path, header, key, options) for key in ("file", "client", "split")
    )
    assert file is not None
    # Beside a column of file names, one called id counts the rows.
    with_files = [
        k for k in range(width) if any(Path(c[k]).suffix.lower() in SUFFIXES for _, c in body[:9])
    ]
    if len(with_files) == 1 and not options.file and file != with_files[0]:
        header[file], [file] = "", with_files
    free = [k for k, name in enumerate(header) if _key(name) and k not in (file, client, split)]
    free = [k for k in free if not header[k].startswith("Unnamed: ")]  # pandas' index
    columns = _label_columns(path, header, free, [cells for _, cells in body], options)
    rows = []
    for number, cells in body:
        labels = _choices(cells[columns[0]])
        if len(columns) > 1:
            if odd := [k for k in columns if not _is_flag(cells[k])]:
                found = f"the column {header[odd[0]]!r} has {cells[odd[0]]!r}"
                raise InputError(f"{path}, row {number}: {found}, where one-hot has 0 or 1.")
            labels = [header[k] for k in columns if ONE.fullmatch(cells[k])]
        named = (x for x in labels if x not in NO_LABEL and not UNLABELLED.search(x))
        more = ("" if k is None else _whole(cells[k]) for k in (client, split))
        rows.append(Row(f"{path}, row {number}", cells[file], (*map(_whole, named),), *more))
    classes = {label for row in rows for label in row.labels}
    none = [
        (x,)
        for x, pair in SIGNED.items()
        if not (pair == classes or (x == "-" and pair <= classes))
    ]
    rows = [row._replace(labels=()) if row.labels in none else row for row in rows]
    is_named = len(columns) > 1 or bool(_matches(header, "label", options))
    return Table(rows, header, is_named, len(columns) > 1)


def _table(path: Path, options: Options) -> list[tuple[int, list[str]]]:
    """Return the numbered rows from the header on. The header shows which separator is used."""
    text = _text_of(path, options.encoding)
    try:
        found = [
            (-_likeness(cells, options), number, delimiter)
            for delimiter in DELIMITERS
            for number, cells in itertools.islice(_rows(text, delimiter), HEADER_WITHIN)
        ]
        if not found:
            raise InputError(f"{path} is empty.")
        likeness, first, delimiter = min(found)
        if not likeness:
            wanted = f"the column {options.file!r}" if options.file else "a column such as file"
            raise InputError(
                f"{path}: no row is a header with {wanted} and another beside it; row {first} is "
                f"{text.strip().splitlines()[0][:80]!r}. Add a header like file,label, or name its "
                f"columns: --labels {path.name},file=COLUMN,label=COLUMN"
            )
        return [
            (number, cells)
            for number, cells in _rows(text, delimiter, strict=True)
            if number >= first
        ]
    except csv.Error as error:
        raise InputError(f"{path} is no CSV ({error}); look for a quote left open.") from None


def _text_of(path: Path, encoding: str) -> str:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers", ".json"):
        raise setting_error("labels", str(path), "save it as CSV, in UTF-8.")
    try:
        return unicodedata.normalize("NFC", path.read_text(encoding))
    except OSError as error:
        raise setting_error("labels", str(path), f"cannot read it ({error.strerror}).") from None
    except LookupError:
        raise setting_error("labels", str(path), f"there is no encoding {encoding!r}.") from None
    except UnicodeError as error:
        line = getattr(error, "object", b"").count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(
            f"{path}: line {line} is not {encoding.removesuffix('-sig').upper()}. Save it as CSV "
            f"UTF-8, or name its encoding, as in --labels {path.name},encoding=cp1252 or utf-16."
        ) from None


def _rows(text: str, delimiter: str, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    number, lines = 0, io.StringIO(text)
    try:
        for number, cells in enumerate(
            csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict), 1
        ):
            if any(stripped := [cell.strip() for cell in cells]):
                yield number, stripped
    except csv.Error as error:
        raise csv.Error(f"from row {number + 1} on: {error}") from None


def _likeness(cells: list[str], options: Options) -> int:
    """Return 0 for a row that is no header, and most for one that names both columns."""
    if sum(map(bool, cells)) < 2 or not _matches(cells, "file", options):
        return 0
    return 1 + bool(_matches(cells, "label", options))


def _matches(header: Sequence[str], role: str, options: Options) -> list[int]:
    if given := getattr(options, role):
        return [k for k, name in enumerate(header) if name.casefold() == given.casefold()]
    each = ([k for k, x in enumerate(header) if re.fullmatch(p, _key(x))] for p in HEADERS[role])
    return next(filter(None, each), [])


def _column(path: Path, header: list[str], role: str, options: Options) -> int | None:
    given, found = getattr(options, role), _matches(header, role, options)
    if len(found) > 1:
        raise InputError(
            f"{path}: the columns {' and '.join(repr(header[k]) for k in found)} could each hold "
            f"the {role}. Say which: --labels {path.name},{role}={header[found[0]]}"
        )
    if given not in (None, OFF) and not found:
        raise InputError(f"{path} has no column {given!r}; it has {', '.join(header)}.")
    return found[0] if found else None


def _label_columns(
    path: Path, header: list[str], free: list[int], body: list[list[str]], options: Options
) -> list[int]:
    """Return the column of labels, or the one-hot columns."""
    if options.label and "/" in options.label and not _matches(header, "label", options):
        each = (_column(path, header, "label", Options(label=x)) for x in options.label.split("/"))
        return [k for k in each if k is not None]
    if (named := _column(path, header, "label", options)) is not None:
        return [named]
    # A slip in one cell leaves a column one-hot, so that the error can name the row.
    flags = [k for k in free if 2 * sum(_is_flag(cells[k]) for cells in body) > len(body)]
    if len(free) == 1 or (free and flags == free):
        return free
    raise InputError(
        f"{path}: which of its columns ({', '.join(filter(None, header))}) holds the labels? Say "
        f"--labels {path.name},label=COLUMN; or for one-hot columns, label=FIRST/SECOND/..."
    )


def _choices(cell: str) -> list[str]:
    """Return a cell's label; or all of them, where Label Studio has written several as JSON."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return [*map(str, json.loads(cell)["choices"])] if cell.startswith("{") else [cell]
    return [cell]


def _is_flag(cell: str) -> bool:
    return bool(ONE.fullmatch(cell) or ZERO.fullmatch(cell))


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _whole(cell: str) -> str:
    """Return 3 for 3.0, as pandas writes a column of whole numbers that has a gap."""
    return re.sub(r"^(-?[0-9]+)[.,]0{1,2}$", r"\1", cell)

"""Reading the cells of a CSV or an Excel workbook, within limits on its size."""

import codecs
import csv
import functools
import io
import itertools
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import charset_normalizer
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from fedflower.errors import InputError

MAX_BYTES, MAX_ROWS, MAX_COLUMNS, MAX_CELLS = 200_000_000, 2_000_000, 16_384, 20_000_000
DELIMITERS, HEADER_WITHIN = ",;\t|", 50
# In order of preference. A table has too little prose to tell other code pages from these.
ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]
WORKBOOKS, UNSUPPORTED = (".xlsx", ".xlsm"), (".xls", ".xlsb", ".ods", ".numbers", ".json", ".xml")

Line = tuple[int, list[str]]  # a row's number, as a spreadsheet counts, and its cells
HeaderScore = Callable[[list[str]], int]  # how much a row looks like the header; 0 for not at all


def read_sheets(
    path: Path, encoding: str | None, score: HeaderScore, notes: list[str]
) -> dict[str, list[Line]]:
    """Return the rows of each sheet that has a header, from the header on. A CSV is one sheet."""
    if path.suffix.lower() in UNSUPPORTED:
        raise InputError(f"{path}: save the labels as CSV or .xlsx.")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the labels in {path} ({error.strerror}).") from None
    _require_at_most(path, len(content), MAX_BYTES, "bytes")
    if path.suffix.lower() in WORKBOOKS:
        sheets = _workbook(path, content)
    else:
        sheets = {"": _csv(path, _decode(path, content, encoding, notes), score)}
    for name, lines in sheets.items():
        best, start = _find_header(lines, score)
        sheets[name] = lines[start:] if best else []
    return {name: lines for name, lines in sheets.items() if lines}


def _find_header(lines: Iterable[Line], score: HeaderScore) -> tuple[int, int]:
    """Return the best score among the first rows, and the position of the first row with it."""
    scores = [score(cells) for _, cells in itertools.islice(lines, HEADER_WITHIN)] or [0]
    return max(scores), scores.index(max(scores))


def _lines(rows: Iterable[Iterable[str]]) -> Iterator[Line]:
    """Yield the rows that are not empty."""
    for number, row in enumerate(rows, 1):
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield number, cells


def _decode(path: Path, content: bytes, encoding: str | None, notes: list[str]) -> str:
    if content.startswith(codecs.BOM_UTF8):  # the option may be meant for another table
        encoding = "utf_8"
    if encoding is None:
        matches = charset_normalizer.from_bytes(
            content, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False
        )
        fitting = {name for match in matches for name in match.could_be_from_charset}
        encoding = next((name for name in ENCODINGS if name in fitting), "utf_8")
        if encoding not in ("ascii", "utf_8"):
            notes.append(
                f"{path} is read as {encoding.replace('_', '-')}. If its names look wrong, save it "
                "as CSV UTF-8, or add its encoding to --labels, as in encoding=cp1250"
            )
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except (LookupError, UnicodeError) as error:
        raise InputError(
            f"{path} cannot be read as text ({error}). Save it as CSV UTF-8, or add its encoding "
            "to --labels, as in encoding=cp1250."
        ) from None


def _csv(path: Path, text: str, score: HeaderScore) -> list[Line]:
    """Return the rows, split by the delimiter that gives the best header."""
    if not text.strip():
        raise InputError(f"{path} is empty.")
    _require_at_most(path, max(text.count("\n"), text.count("\r")) - 1, MAX_ROWS, "rows")
    _require_at_most(path, max(map(text.count, DELIMITERS)), MAX_CELLS, "cells")
    # No cell within the beginning can pass the csv module's limit, whatever the delimiter.
    beginning = text[: csv.field_size_limit()].splitlines()

    def header_score(delimiter: str) -> int:
        return _find_header(_lines(csv.reader(beginning, delimiter=delimiter)), score)[0]

    delimiter = max(DELIMITERS, key=header_score)
    file = io.StringIO(text, newline=None)
    rows = csv.reader(map(_trimmed, file), delimiter=delimiter, skipinitialspace=True, strict=True)
    lines: list[Line] = []
    try:
        lines.extend(_lines(rows))
    except csv.Error as error:
        number = lines[-1][0] + 1 if lines else 1
        advice = "Look for a quote that is left open"
        raise InputError(f"{path} is no CSV from row {number} on ({error}). {advice}.") from None
    return lines


def _trimmed(line: str) -> str:
    return line.rstrip() + "\n"


def require_shape(path: Path, rows: int, columns: int) -> None:
    """Refuse a table with too many columns, or too many cells."""
    _require_at_most(path, columns, MAX_COLUMNS, "columns")
    _require_at_most(path, rows * columns, MAX_CELLS, f"cells ({rows:,} rows by {columns:,})")


def _require_at_most(path: Path, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(f"{path} has over {limit:,} {what}, the limit for a table of labels.")


def _workbook(path: Path, content: bytes) -> dict[str, list[Line]]:
    try:
        _require_small_workbook(path, zipfile.ZipFile(io.BytesIO(content)))
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        shown = [x.name for x in book.sheets_metadata if x.visible == SheetVisibleEnum.Visible]
        return {name: _sheet(book.get_sheet_by_name(name)) for name in shown}
    except (CalamineError, zipfile.BadZipFile, zlib.error, RuntimeError, IndexError) as error:
        advice = "It may be damaged or have a password; save it again, as .xlsx or CSV"
        raise InputError(f"{path} cannot be read as a workbook ({error}). {advice}.") from None


def _sheet(sheet: CalamineSheet) -> list[Line]:
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:  # a merged cell speaks for each of its rows
            row[left : left + 1] = rows[top][left : left + 1]
    return list(_lines(map(_as_shown, row) for row in rows))


def _as_shown(value: object) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _require_small_workbook(path: Path, archive: zipfile.ZipFile) -> None:
    """Measure a workbook before calamine reads it, which ends the process if memory runs out.

    Calamine allocates the whole rectangle around a sheet's cells, and a copy of a shared string
    for each cell that uses it. So a file of a few kilobytes can ask for gigabytes.
    """
    size = sum(member.file_size for member in archive.infolist())
    _require_at_most(path, size, MAX_BYTES, "bytes when unpacked")
    parts = {name: archive.open(name).read(MAX_BYTES) for name in set(archive.namelist())}
    strings = b"".join(xml for name, xml in parts.items() if "sharedstrings" in name.lower())
    lengths = [len(string) for string in re.split(rb"<(?:\w+:)?si\b", strings)[1:]]
    cells = 0
    for xml in (xml for name, xml in parts.items() if "worksheets/" in name.lower()):
        rows, letters = 0, set()
        for cell in re.finditer(rb""" r=["']([A-Z]{1,7})(\d{1,10})["'][^<>/]*>""", xml):
            rows = max(rows, int(cell[2]))
            letters.add(cell[1])
        cells += rows * max(map(_column_number, letters), default=0)
        _require_at_most(path, cells, MAX_CELLS, f"cells (a sheet reaches to row {rows:,})")
        uses = re.finditer(rb""" t=["']s["'][^<>]*>\s*<(?:\w+:)?v>(\d{1,10})""", xml)
        size += sum(lengths[int(use[1])] for use in uses)
        _require_at_most(path, size, 2 * MAX_BYTES, "bytes of text")


def _column_number(letters: bytes) -> int:
    """Return 1 for A, and 27 for AA."""
    return functools.reduce(lambda number, letter: 26 * number + letter - ord("@"), letters, 0)

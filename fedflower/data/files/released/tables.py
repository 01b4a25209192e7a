"""How runs of folder format 1 read their tables of labels. Nothing here may change its result.

These tables were accepted when the run began, so the checks and the advice are left out.
"""

import contextlib
import csv
import io
import json
import re
import unicodedata
import urllib.parse
from collections.abc import Collection, Sequence
from pathlib import Path

from fedflower.core.specs import tables_of
from fedflower.data.files import layouts, names
from fedflower.data.files.image_index import ImageIndex
from fedflower.data.files.images import SUFFIXES
from fedflower.data.files.label_files import folders_to, samples_of
from fedflower.data.files.label_table import Row
from fedflower.data.files.names import Folders
from fedflower.data.files.reading import TEST, TRAIN, VALIDATION, Listing, Reading, Sample
from fedflower.data.files.walk import Found
from fedflower.errors import setting_error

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
ONE = re.compile(r"1([.,]0*)?|true|yes|x", re.I)
LABEL_STUDIO = re.compile(r"(https?://[^/]+)?/data/(upload/\d+/[0-9a-f]{8}-|local-files/\?d=)")
SPLIT_WORDS = names.SPLITS | {"dev": VALIDATION, "trainval": TRAIN}


def list_labelled(root: Path, images: Sequence[Found], reading: Reading) -> Listing:
    """Return a sample for each image. Those that the tables do not list are unlabelled."""
    try:
        rows = _rows_by_image(root, images, reading.labels or "")
        samples = _samples(images, rows, reading)
    except (OSError, ValueError, LookupError, csv.Error) as error:
        advice = f"the table or the images are no longer what the run was trained on ({error})."
        raise setting_error("labels", reading.labels, advice) from None
    if reading.validation:
        return Listing(samples)
    if any(sample.split == TEST for sample in samples):
        return Listing([sample for sample in samples if sample.split != VALIDATION])
    return Listing([s._replace(split=TEST) if s.split == VALIDATION else s for s in samples])


def _samples(images: Sequence[Found], rows: dict[int, Row], reading: Reading) -> list[Sample]:
    for number, row in rows.items():
        if row.split:
            rows[number] = row._replace(split=SPLIT_WORDS[row.split.casefold()])
    samples = samples_of(images, rows, reading)
    return [sample if sample.label else sample._replace(split=TRAIN) for sample in samples]


def _rows_by_image(root: Path, images: Sequence[Found], spec: str) -> dict[int, Row]:
    files, rest = tables_of(spec)
    pairs = (pair.partition("=") for pair in rest.split(","))
    options = {key.strip().lower(): value.strip() for key, _, value in pairs}
    tables, index = [*map(Path, files)], _Index(images)
    splits = layouts.paired_splits(table.stem for table in tables)
    matched: dict[int, Row] = {}
    for table in tables:
        rows = _read(table, options)
        if only := options.get("only"):
            rows = [row for row in rows if row.client.casefold() == only.casefold()]
        near = root / options["folder"] if options.get("folder") else table.parent
        root_names = index.root_names(root, (row.file for row in rows))
        for row in rows:
            row = row._replace(split=row.split or splits.get(table.stem, ""))
            number = index.only_match(row, folders_to(near, root), root_names)
            cells = zip(matched.get(number, row), row, strict=True)
            matched[number] = Row(*(old or new for old, new in cells))
    return matched


def _read(path: Path, options: dict[str, str]) -> list[Row]:
    text = unicodedata.normalize("NFC", path.read_text(options.get("encoding", "utf-8-sig")))
    _, first, delimiter = min(
        (-bool(_column(cells, "label", options)), number, delimiter)
        for delimiter in ",;\t"
        for number, cells in _cells(text, delimiter)[:50]
        if sum(map(bool, cells)) > 1 and _column(cells, "file", options)
    )
    header, *body = [cells for number, cells in _cells(text, delimiter) if number >= first]
    body = [cells + [""] * len(header) for cells in body if cells != header]
    file, client, split = (_column(header, role, options) for role in ("file", "client", "split"))
    with_files = [
        k
        for k in range(max(place for place, name in enumerate(header, 1) if name))
        if any(Path(cells[k]).suffix.lower() in SUFFIXES for cells in body[:9])
    ]
    if len(with_files) == 1 and not options.get("file") and file != with_files:
        header[file[0]], file = "", with_files
    columns = _column(header, "label", options)
    if not columns and "/" in options.get("label", ""):
        each = options["label"].split("/")
        columns = [k for name in each for k in _column(header, "label", {"label": name})]
    named = (k for k, name in enumerate(header) if _key(name) and not name.startswith("Unnamed: "))
    columns = columns or [k for k in named if k not in file + client + split]
    rows = []
    for cells in body:
        labels = [cells[columns[0]]]
        if len(columns) > 1:
            labels = [header[k] for k in columns if ONE.fullmatch(cells[k])]
        elif labels[0].startswith("{"):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                labels = [*map(str, json.loads(labels[0])["choices"])]
        labels = [x for x in labels if x not in NO_LABEL and not names.UNLABELLED.search(x)]
        [label] = labels or [""]
        more = (label, *(cells[each[0]] if each else "" for each in (client, split)))
        whole = (re.sub(r"^(-?[0-9]+)[.,]0{1,2}$", r"\1", cell) for cell in more)
        rows.append(Row("", cells[file[0]], *whole))
    classes = {row.label for row in rows if row.label}
    is_none = {"-1": classes != {"-1", "1"}, "-": "+" not in classes}
    return [row._replace(label="") if is_none.get(row.label) else row for row in rows]


def _cells(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = []
    with contextlib.suppress(csv.Error):  # under a wrong delimiter, a quote may never close
        for number, cells in enumerate(reader):
            rows.append((number, [cell.strip() for cell in cells]))
    return [(number, cells) for number, cells in rows if any(cells)]


def _column(header: Sequence[str], role: str, options: dict[str, str]) -> list[int]:
    if given := options.get(role):
        return [k for k, name in enumerate(header) if name.casefold() == given.casefold()]
    each = ([k for k, x in enumerate(header) if re.fullmatch(p, _key(x))] for p in HEADERS[role])
    return next(filter(None, each), [])


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


class _Index(ImageIndex):
    """Knows no ``..``, no web address but Label Studio's, and no 42.0 for 42."""

    def only_match(self, row: Row, folder: Folders, root_names: Collection[str]) -> int:
        found = self._find_path(self._parts(row.file), folder, root_names)
        for word in (row.client.casefold(), row.split.casefold()):
            found = [k for k in found if word in map(str.casefold, self.paths[k][:-1])] or found
        if len(found) != 1:
            raise ValueError(f"{row.file!r} names {len(found)} images")
        return found[0]

    def _joined(self, folder: Folders, given: Folders) -> Folders:
        return *folder, *given

    def _parts(self, cell: str) -> Folders:
        if served := LABEL_STUDIO.match(cell):
            cell = urllib.parse.unquote(cell[served.end() :])
        return tuple(part for part in cell.replace("\\", "/").split("/") if part not in ("", "."))

    def _loose(self, path: Folders) -> Folders:
        *folders, name = [part.casefold() for part in path] or [""]
        return *folders, name.lstrip("0") or "0" if name.isdigit() else name

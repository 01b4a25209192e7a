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
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from fedflower.core.specs import tables_of
from fedflower.data.files import layouts, names
from fedflower.data.files.images import SUFFIXES
from fedflower.data.files.names import Folders
from fedflower.data.files.reading import TEST, TRAIN, VALIDATION, Listing, Reading, Sample
from fedflower.data.files.walk import Found, as_text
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


class _Row(NamedTuple):
    file: str = ""
    label: str = ""
    client: str = ""
    split: str = ""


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


def _samples(images: Sequence[Found], rows: dict[int, _Row], reading: Reading) -> list[Sample]:
    folders = [above for _, above in images]
    plain = layouts.unwrapped(set(folders), reading)
    splits = layouts.paired_splits({name for path in plain.values() for name in path[:2]})
    tops = {plain[folders[k]][0] for k in rows if plain[folders[k]]}
    if tops - {*filter(names.split_named, tops)}:
        splits |= {x: each[0] for x in tops if (each := names.split_named(x)) and not each[1]}
    seen: dict[Folders, set[str]] = defaultdict(set)
    for number, row in rows.items():
        for folder in _upwards(folders[number]) if row.client else ():
            seen[folder].add(row.client)
    clients = {row.client for row in rows.values()}
    owners = {f: f[-1] for path in set(folders) for f in _upwards(path) if f[-1] in clients}
    owners |= {folder: min(each) for folder, each in seen.items() if len(each) == 1}
    samples = []
    for number, (path, above) in enumerate(images):
        row = rows.get(number, _Row())
        split = next((splits[name] for name in plain[above][:2] if name in splits), TRAIN)
        split = SPLIT_WORDS[row.split.casefold()] if row.split else split
        owner = row.client or next(filter(None, map(owners.get, _upwards(above))), None)
        if reading.layout == "clients":
            rest = [name for name in plain[above] if name not in splits]
            owner = rest[0] if rest and not names.UNLABELLED.search(rest[0]) else None
        samples.append(Sample(path, split if row.label else TRAIN, row.label or None, owner))
    return samples


def _rows_by_image(root: Path, images: Sequence[Found], spec: str) -> dict[int, _Row]:
    files, rest = tables_of(spec)
    pairs = (pair.partition("=") for pair in rest.split(","))
    options = {key.strip().lower(): value.strip() for key, _, value in pairs}
    tables, index = [*map(Path, files)], _Index(images)
    splits = layouts.paired_splits(table.stem for table in tables)
    matched: dict[int, _Row] = {}
    for table in tables:
        rows = _read(table, options)
        if only := options.get("only"):
            rows = [row for row in rows if row.client.casefold() == only.casefold()]
        near = root / options["folder"] if options.get("folder") else table.parent
        inside = near.relative_to(root).parts if near.is_relative_to(root) else ()
        root_names = index.root_names(root, (row.file for row in rows))
        for row in rows:
            row = row._replace(split=row.split or splits.get(table.stem, ""))
            number = index.find(row, tuple(map(as_text, inside)), root_names)
            cells = zip(matched.get(number, row), row, strict=True)
            matched[number] = _Row(*(old or new for old, new in cells))
    return matched


def _read(path: Path, options: dict[str, str]) -> list[_Row]:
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
        [label] = [x for x in labels if x not in NO_LABEL and not names.UNLABELLED.search(x)] or [
            ""
        ]
        more = (label, *(cells[each[0]] if each else "" for each in (client, split)))
        whole = (re.sub(r"^(-?[0-9]+)[.,]0{1,2}$", r"\1", cell) for cell in more)
        rows.append(_Row(cells[file[0]], *whole))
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


class _Index:
    """The images by their paths, and by every ending of their paths."""

    def __init__(self, images: Sequence[Found]) -> None:
        self._paths = [(*folders, as_text(path.name)) for path, folders in images]
        self._by_ending: dict[Folders, list[int]] = defaultdict(list)
        self._by_path: dict[Folders, list[int]] = defaultdict(list)
        for number, (*folders, name) in enumerate(self._paths):
            for form in {_loose((*folders, x)) for x in (name, name.rpartition(".")[0])}:
                self._by_path[form].append(number)
                for start in range(len(form)):
                    self._by_ending[form[start:]].append(number)

    def find(self, row: _Row, folder: Folders, root_names: Collection[str]) -> int:
        given, paths = _parts(row.file), self._paths
        starts = (k for k in range(1, len(given)) if given[k - 1].casefold() in root_names)
        from_root = (self._by_path.get(_loose(given[k:])) for k in starts)
        found = self._within(given, folder) or next(filter(None, from_root), [])
        exact = [k for k in found if given[-1] in (paths[k][-1], paths[k][-1].rpartition(".")[0])]
        found = exact or found
        for word in (row.client.casefold(), row.split.casefold()):
            found = [k for k in found if word in map(str.casefold, paths[k][:-1])] or found
        if len(found) != 1:
            raise ValueError(f"{row.file!r} names {len(found)} images")
        return found[0]

    def root_names(self, root: Path, cells: Iterable[str]) -> set[str]:
        used = set()
        for given in (each for each in map(_parts, cells) if not self._within(each, ())):
            starts = [k for k in range(1, len(given)) if _loose(given[k:]) in self._by_path]
            used |= {given[k - 1] for k in starts[:1]}
        is_renamed = len(used) == 1 and not (root.parent / min(used)).is_dir()
        return {name.casefold() for name in (as_text(root.name), *(used if is_renamed else ()))}

    def _within(self, given: Folders, folder: Folders) -> list[int] | None:
        exact = self._by_path.get(_loose((*folder, *given))) or self._by_path.get(_loose(given))
        return exact or self._by_ending.get(_loose(given))


def _parts(cell: str) -> Folders:
    if served := LABEL_STUDIO.match(cell):
        cell = urllib.parse.unquote(cell[served.end() :])
    return tuple(part for part in cell.replace("\\", "/").split("/") if part not in ("", "."))


def _loose(path: Folders) -> Folders:
    *folders, name = [part.casefold() for part in path] or [""]
    return *folders, name.lstrip("0") or "0" if name.isdigit() else name


def _upwards(folders: Folders) -> list[Folders]:
    return [folders[:depth] for depth in range(len(folders), 0, -1)]

"""A folder whose labels are in a CSV: matching its rows to images, clients and splits."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedflower.data.files import layouts, names
from fedflower.data.files.image_index import ImageIndex
from fedflower.data.files.label_table import Options, Row, parse_spec, read_rows
from fedflower.data.files.names import Folders
from fedflower.data.files.reading import TEST, TRAIN, VALIDATION, Listing, Reading, Sample
from fedflower.data.files.walk import Contents, as_text
from fedflower.errors import InputError, listed, setting_error

TABLES, UNREAD_TABLES, MOST_TABLES = (".csv", ".tsv"), (".xlsx", ".xls", ".ods"), 8
SPLIT_WORDS = names.SPLITS | {"": TRAIN, "dev": VALIDATION, "trainval": TRAIN}


def list_labelled(
    root: Path, contents: Contents, reading: Reading, *, of_one_client: bool
) -> Listing:
    """Return every image under ``root``. Those that the tables do not list are unlabelled."""
    tables, options = parse_spec(reading.labels or "")
    index, listing = ImageIndex(contents.images), Listing()
    rows = _matched(root, tables, options, index)
    clients = sorted({row.client for row in rows.values() if row.client}, key=names.natural)
    if of_one_client and len(clients) > 1:
        advice = f"it lists several clients. Say which this is: {tables[0].name},only={clients[0]}"
        raise setting_error("labels", reading.labels, advice)
    folders = [above for _, above in contents.images]
    plain = layouts.unwrapped(set(folders), reading)
    splits = layouts.paired_splits({name for path in plain.values() for name in path[:2]})
    by_folder = _clients_of_folders(rows, folders)
    for number, (path, above) in enumerate(contents.images):
        row = rows.get(number, Row("", "", (), "", ""))
        split = next((splits[name] for name in plain[above][:2] if name in splits), TRAIN)
        split = SPLIT_WORDS[row.split.casefold()] if row.split else split
        owner = row.client or next(filter(None, map(by_folder.get, _upwards(above))), None)
        if reading.layout == "clients":
            owner = next((name for name in plain[above] if name not in splits), None)
        label = row.labels[0] if row.labels else None
        listing.samples.append(Sample(path, split if label else TRAIN, label, owner))
    if not reading.validation:
        _without_validation(listing)
    loose = [s.path for s in listing.samples if not s.owner and s.split == TRAIN]
    if loose and any(s.owner for s in listing.samples) and not of_one_client:
        listing.notes.append(
            f"{len(loose):,} image(s) such as {loose[0]} have no client, and are shared out among "
            "the clients. With --layout clients, each top folder is one"
        )
    unread = [p for p in contents.others if p not in tables]
    listing.skip(unread, "of no known image type")
    return listing


def require_agreement(root: Path, contents: Contents, samples: Sequence[Sample]) -> list[str]:
    """Refuse to take folders for classes where a table beside them gives other labels."""
    notes, classes = [], {sample.path: sample.label for sample in samples}
    tables = _tables_in(root, contents)
    index = ImageIndex(contents.images if tables else [])
    for table in tables:
        try:
            rows, near = read_rows(table, Options()), _folder_of(table, root)
        except InputError:
            notes.append(f"the classes are the folders, not what {table} says; see --labels")
            continue
        found = ((index.find(row.file, near), row.labels) for row in rows if row.labels)
        pairs = {(classes.get(contents.images[k[0]][0]), y) for k, y in found if len(k) == 1}
        pairs = {(folder, labels) for folder, labels in pairs if folder}
        if len(pairs) > min(len({x for x, _ in pairs}), len({y for _, y in pairs})):
            raise layouts.UnclearError(
                f"its folders do not agree with the labels in {table.name}. Give --labels to use "
                "those, or set --layout to classes or clients to use the folders."
            )
    return notes


def hint(root: Path, contents: Contents) -> str:
    """Return a sentence that offers the tables that lie with the images, if there are any."""
    tables = [table for table in _tables_in(root, contents) if table.suffix.lower() in TABLES]
    usable = []
    for table in tables:
        with contextlib.suppress(InputError):
            if "submission" not in table.name.casefold() and read_rows(table, Options()):
                usable.append(table)
    chosen = [table for table in usable if table.name == usable[0].name] or tables[:1]
    return f" Try: --labels {'+'.join(map(str, chosen))}" if chosen else ""


def _tables_in(root: Path, contents: Contents) -> list[Path]:
    tables = [path for path in contents.others if path.suffix.lower() in TABLES + UNREAD_TABLES]
    return sorted(tables, key=lambda path: len(path.parts))[:MOST_TABLES]


def _folder_of(table: Path, root: Path) -> Folders:
    inside = table.parent.relative_to(root).parts if table.is_relative_to(root) else ()
    return tuple(map(as_text, inside))


def _matched(
    root: Path, tables: Sequence[Path], options: Options, index: ImageIndex
) -> dict[int, Row]:
    """Return each listed image's row. The bad rows are named together, to be mended at once."""
    matched: dict[int, Row] = {}
    faults = []
    for table in tables:
        rows = read_rows(table, options)
        if options.only:
            rows = [row for row in rows if row.client.casefold() == options.only.casefold()]
        if not rows:
            of = f" of the client {options.only!r}" if options.only else ""
            raise InputError(f"{table} has no row{of} below its header.")
        near = _folder_of(root / options.folder / "x" if options.folder else table, root)
        classes = {label for row in rows for label in row.labels}
        for row in rows:
            try:
                _require_plain(row, classes)
                number = _image_of(row, index, near)
                matched[number] = _merged(matched.get(number, row), row)
            except ValueError as error:
                faults.append(f"{row.place}: {error}.")
    if faults:
        raise InputError(f"{len(faults):,} row(s) of labels cannot be used:{listed(faults)}")
    return matched


def _require_plain(row: Row, classes: set[str]) -> None:
    parts = [part.strip() for label in row.labels for part in re.split(r"[|;,\n]", label)]
    if len(row.labels) > 1 or (len(parts) > 1 and classes & set(parts)):
        raise ValueError(f"{row.file} has the labels {' and '.join(parts)}; keep one")
    if row.split.casefold() not in SPLIT_WORDS:
        advice = "use train, val or test, or add split=none to --labels"
        raise ValueError(f"{row.split!r} is no split; {advice}")


def _image_of(row: Row, index: ImageIndex, near: Folders) -> int:
    found = index.find(row.file, near)
    for word in (row.client, row.split):  # cameras at different sites give the same names
        inside = [k for k in found if word.casefold() in map(str.casefold, index.paths[k][:-1])]
        found = inside or found
    if not found:
        raise ValueError(f"{row.file!r} names no image in the data's folder")
    if len(found) > 1:
        first, second = ("/".join(index.paths[k]) for k in found[:2])
        advice = "write more of its path, or add folder=FOLDER to --labels"
        raise ValueError(f"{row.file!r} could be {first} or {second}; {advice}")
    return found[0]


def _merged(first: Row, second: Row) -> Row:
    """Return what two rows say of one image, where one may leave a cell empty."""
    cells = {}
    for what in ("labels", "client", "split"):
        old, new = getattr(first, what), getattr(second, what)
        if old and new and old != new:
            old, new, where = "".join(old), "".join(new), first.place.rpartition("/")[2]
            raise ValueError(f"{second.file} has {new!r} here, and {old!r} in {where}; keep one")
        cells[what] = old or new
    return first._replace(**cells)


def _upwards(folders: Folders) -> Iterator[Folders]:
    return (folders[:depth] for depth in range(len(folders), 0, -1))


def _clients_of_folders(rows: dict[int, Row], folders: Sequence[Folders]) -> dict[Folders, str]:
    """Return the folders that have a client's name, or whose listed images are all one client's."""
    seen: dict[Folders, set[str]] = defaultdict(set)
    for number, row in rows.items():
        for folder in _upwards(folders[number]) if row.client else ():
            seen[folder].add(row.client)
    clients = {row.client for row in rows.values()}
    named = {f: f[-1] for path in set(folders) for f in _upwards(path) if f[-1] in clients}
    return named | {folder: min(each) for folder, each in seen.items() if len(each) == 1}


def _without_validation(listing: Listing) -> None:
    """Have validation images serve as the test split, or leave them out if there is one."""
    samples = listing.samples
    if any(sample.split == TEST for sample in samples):
        spare = [sample.path for sample in samples if sample.split == VALIDATION]
        listing.skip(spare, "of the validation split, which only --early-stop uses")
        listing.samples = [sample for sample in samples if sample.split != VALIDATION]
    else:
        listing.samples = [s._replace(split=TEST) if s.split == VALIDATION else s for s in samples]

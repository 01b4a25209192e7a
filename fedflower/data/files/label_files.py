"""A folder whose labels are in a CSV: matching its rows to images, clients and splits."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedflower.data.files import layouts, names
from fedflower.data.files.image_index import ImageIndex
from fedflower.data.files.label_table import Options, Row, Table, parse_spec, read_table
from fedflower.data.files.names import Folders
from fedflower.data.files.reading import TEST, TRAIN, VALIDATION, Listing, Reading, Sample
from fedflower.data.files.walk import Contents, as_text
from fedflower.errors import InputError, listed, setting_error

TABLES, MOST_TABLES = (".csv", ".tsv", ".xlsx", ".xls", ".ods"), 8
SPLIT_WORDS = names.SPLITS | {"": TRAIN, "dev": VALIDATION, "trainval": TRAIN}


def list_labelled(
    root: Path, contents: Contents, reading: Reading, *, of_one_client: bool
) -> Listing:
    """Return every image under ``root``. Those that the tables do not list are unlabelled."""
    tables, options = parse_spec(reading.labels or "")
    index, listing = ImageIndex(contents.images), Listing()
    rows = _matched(root, tables, options, index, listing.notes)
    clients = sorted({row.client for row in rows.values() if row.client}, key=names.natural)
    if of_one_client and len(clients) > 1:
        advice = f"it lists several clients. Say which this is: {tables[0].name},only={clients[0]}"
        raise setting_error("labels", reading.labels, advice)
    folders = [above for _, above in contents.images]
    plain = layouts.unwrapped(set(folders), reading)
    splits = layouts.paired_splits({name for path in plain.values() for name in path[:2]})
    tops = {plain[folders[k]][0] for k in rows if plain[folders[k]]}
    if tops - {*filter(names.split_named, tops)}:  # a lone test folder beside the other images
        splits |= {x: each[0] for x in tops if (each := names.split_named(x)) and not each[1]}
    by_folder = _clients_of_folders(rows, folders)
    for number, (path, above) in enumerate(contents.images):
        row = rows.get(number, Row("", "", (), "", ""))
        split = next((splits[name] for name in plain[above][:2] if name in splits), TRAIN)
        split = SPLIT_WORDS[row.split.casefold()] if row.split else split
        owner = row.client or next(filter(None, map(by_folder.get, _upwards(above))), None)
        if reading.layout == "clients":
            own = [name for name in plain[above] if name not in splits]
            owner = own[0] if own and not names.UNLABELLED.search(own[0]) else None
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
    tables = _tables_in(contents)
    index = ImageIndex(contents.images if tables else [])
    for path in tables:
        table = _of_labels(path)
        rows, near = (
            [row for row in table.rows if row.labels] if table else [],
            _folder_of(path, root),
        )
        root_names, pairs = index.root_names(root, (row.file for row in rows)), set()
        for row in rows:
            found = (
                classes.get(contents.images[k][0]) for k in index.find(row.file, near, root_names)
            )
            folders = set(filter(None, found))
            pairs |= {(folder, row.labels) for folder in folders & set(row.labels) or folders}
        if len(pairs) > min(len({x for x, _ in pairs}), len({y for _, y in pairs})):
            raise layouts.UnclearError(
                f"its folders do not agree with the labels in {path.name}. Give --labels to use "
                "those, or set --layout to classes or clients to use the folders."
            )
        if not pairs:
            notes.append(f"the classes are the folders, not what {path} says; see --labels")
    return notes


def hint(contents: Contents) -> str:
    """Return a sentence that offers the tables of labels that lie with the images, if any do."""
    usable = [table for table in _tables_in(contents) if _of_labels(table)]
    chosen = [table for table in usable if table.name == usable[0].name]
    return f" Try: --labels {'+'.join(map(str, chosen))}" if chosen else ""


def _of_labels(path: Path) -> Table | None:
    """Return a table that was found with the images, if it says that it holds their labels."""
    with contextlib.suppress(InputError):
        table = read_table(path, Options())
        are_guesses = "submission" in path.name.casefold() or "confidence" in table.header
        return table if table.is_named and not are_guesses else None
    return None


def _tables_in(contents: Contents) -> list[Path]:
    tables = [path for path in contents.others if path.suffix.lower() in TABLES]
    return sorted(tables, key=lambda path: len(path.parts))[:MOST_TABLES]


def _folder_of(table: Path, root: Path) -> Folders:
    inside = table.parent.relative_to(root).parts if table.is_relative_to(root) else ()
    return tuple(map(as_text, inside))


def _matched(
    root: Path, tables: Sequence[Path], options: Options, index: ImageIndex, notes: list[str]
) -> dict[int, Row]:
    """Return each listed image's row. The bad rows are named together, to be mended at once."""
    matched: dict[int, Row] = {}
    faults, splits = [], layouts.paired_splits(table.stem for table in tables)
    for table in tables:
        rows, _, _, is_one_hot = read_table(table, options)
        rows = [row._replace(split=row.split or splits.get(table.stem, "")) for row in rows]
        if is_one_hot and (blank := [row for row in rows if not row.labels]):
            notes.append(
                f"{len(blank):,} row(s) have no class marked, such as {blank[0].place}, and "
                "count as unlabelled. If they are a class, give it a column"
            )
        if options.only:
            rows = [row for row in rows if row.client.casefold() == options.only.casefold()]
        if not rows:
            of = f" of the client {options.only!r}" if options.only else ""
            raise InputError(f"{table} has no row{of} below its header.")
        near = _folder_of(root / options.folder / "x" if options.folder else table, root)
        classes = {label for row in rows for label in row.labels}
        root_names = index.root_names(root, (row.file for row in rows))
        for row in rows:
            try:
                _require_plain(row, classes)
                number = _image_of(row, index, index.find(row.file, near, root_names))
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


def _image_of(row: Row, index: ImageIndex, found: list[int]) -> int:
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

"""A folder whose labels are in a table: matching its rows to images, clients and splits."""

import contextlib
import dataclasses
import filecmp
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from fedflower.core.files import from_text
from fedflower.data.files import label_cells, layouts, names
from fedflower.data.files.batches import cell_of
from fedflower.data.files.image_index import ImageIndex
from fedflower.data.files.label_table import OFF, Options, Row, Spec, Table
from fedflower.data.files.names import Folders
from fedflower.data.files.reading import SERVER_FOLDER, TEST, TRAIN, Listing, Reading, Sample
from fedflower.data.files.walk import Contents, Found, as_text
from fedflower.errors import InputError, first_few, listed, plain

TABLES, MOST_TABLES = (".csv", ".tsv", ".xlsx", ".xls", ".ods"), 8
MOST_FAULTS = 100


def list_labelled(
    root: Path,
    contents: Contents,
    reading: Reading,
    by_folders: Callable[[], Listing],
    *,
    of_one_client: bool,
) -> Listing:
    """Return every image under ``root``. Those that the tables do not list are unlabelled.

    Batches of images that lay beside class folders add to the labels of ``by_folders``.
    """
    spec, listing = Spec.parse(reading.labels or ""), Listing()
    if of_one_client and not reading.fraction_test and not spec.options.group:  # nothing is split
        spec = spec._replace(options=dataclasses.replace(spec.options, group=OFF))
    opened, base = [Table(path, spec, listing.notes) for path in spec.paths], Listing()
    if all(table.is_batch for table in opened):
        with contextlib.suppress(InputError):  # then the folders name no classes
            base = by_folders()
    of_folders = {sample.path: sample.label for sample in base.samples if sample.label}
    known = {*reading.classes, *reading.earlier_classes, *of_folders.values()}
    tables = _read_tables(opened, spec, known, listing.notes)
    rows, twins = _match(root, contents, tables, spec.options.folder, listing.notes)
    of_rows = {contents.images[number][0]: row for number, row in rows.items()}
    classes = {*reading.classes, *reading.earlier_classes, *(x.label for x in rows.values())}
    if _has_class_folders(root, base, classes) and of_folders.keys().isdisjoint(of_rows):
        samples = [
            each._replace(label=row.label or None, group=row.group or None, was_proposed=True)
            if row
            else each
            for each, row in ((each, of_rows.get(each.path)) for each in base.samples)
        ]
        return Listing(samples, listing.notes + base.notes)
    clients = sorted({row.client for row in rows.values() if row.client}, key=names.natural)
    if of_one_client and len(clients) > 1:
        question = "The labels are of several clients. Which is this one?"
        raise spec.ask(question, *(f"only={client}" for client in clients[:12]))
    samples = samples_of(contents.images, rows, reading, label_cells.split_of)
    listing.skip([samples[k].path for k in sorted(twins)], "that are copies of a listed image")
    _keep_usable([sample for k, sample in enumerate(samples) if k not in twins], reading, listing)
    loose = [s.path for s in listing.samples if not s.owner and s.split == TRAIN]
    if loose and any(s.owner for s in listing.samples) and not of_one_client:
        listing.notes.append(
            f"{len(loose):,} image(s) such as {loose[0]} have no client, and are shared out among "
            "the clients. With --layout clients, each top folder is one"
        )
    listing.skip([p for p in contents.others if p not in spec.paths], "of no known image type")
    return listing


def _has_class_folders(root: Path, by_folders: Listing, classes: Collection[str]) -> bool:
    """Tell class folders from a pile's subfolders, such as dates, by any sign of that layout."""
    labelled = [sample for sample in by_folders.samples if sample.label]
    if any(x.label in classes or (x.owner or "").casefold() == SERVER_FOLDER for x in labelled):
        return True
    others = {sample.path.parent for sample in by_folders.samples if not sample.label}
    folders = {name for folder in others for name in folders_to(folder, root)}
    return bool(labelled) and any(map(names.UNLABELLED.search, folders))


def require_agreement(root: Path, contents: Contents, samples: Sequence[Sample]) -> list[str]:
    """Refuse to take folders for classes where a table beside them gives other labels."""
    notes, classes = [], {sample.path: sample.label for sample in samples}
    tables = _tables_in(contents)
    index = ImageIndex(contents.images if tables else [])
    for path in tables:
        agreements, near = [], folders_to(path.parent, root)
        for labelling in _labellings(path):
            root_names, pairs = index.root_names(root, (file for file, _ in labelling)), set()
            for file, label in labelling:
                found = index.find(file, near, root_names) if label else []
                folders = {classes.get(contents.images[k][0]) for k in found} - {None}
                pairs |= {(folder, label) for folder in folders & {label} or folders}
            if pairs:  # they agree if each folder has one label, and each label one folder
                agreements.append(len(pairs) == len(dict(pairs)) == len({y for _, y in pairs}))
        if not agreements:
            notes.append(f"the classes are the folders, not what {path} says; see --labels")
        elif not any(agreements):
            raise layouts.UnclearError(
                f"its folders do not agree with the labels in {path.name}. Give --labels to use "
                "those, or set --layout to classes or clients to use the folders."
            )
    return notes


def hint(contents: Contents) -> str:
    """Return a sentence that offers the tables of labels that lie with the images, if any do."""
    usable = [table for table in _tables_in(contents) if _labellings(table)]
    chosen = [table for table in usable if table.name == usable[0].name]
    return f" Try: --labels {'+'.join(map(str, chosen))}" if chosen else ""


def _tables_in(contents: Contents) -> list[Path]:
    tables = [path for path in contents.others if path.suffix.lower() in TABLES]
    return sorted(tables, key=lambda path: len(path.parts))[:MOST_TABLES]


def _labellings(path: Path) -> list[list[tuple[str, str]]]:
    """Return the labels in a table that lies with the images, unless they are predictions."""
    with contextlib.suppress(InputError):
        table = Table(path, Spec(str(path), [path], Options(unlabeled=("0",))), [])
        header = [column.name for column in table.columns]
        if "submission" not in path.name.casefold() and "confidence" not in header:
            return table.labellings()
    return []


def _read_tables(
    opened: Sequence[Table], spec: Spec, known: Collection[str], notes: list[str]
) -> dict[Table, list[Row]]:
    """Return the rows of each table, in which every label is the name of one class, or empty."""
    tables = {table: table.rows() for table in opened}
    written = {label_cells.tidy(plain(name)): name for name in known} | {x: x for x in known}
    for table in (table for table in opened if table.is_batch):
        # A first batch is labelled before the classes have names, and at each site alone.
        respelt = label_cells.respelt({row.label for row in tables[table]} - written.keys(), known)
        if respelt:
            each = first_few([f"{old!r} as {new!r}" for old, new in respelt.items()], 5)
            notes.append(f"read {each} in {table.path}")
        classes = written | respelt
        tables[table] = [x._replace(label=classes.get(x.label, x.label)) for x in tables[table]]
    every_row = [row for rows in tables.values() for row in rows]
    no_label = {label_cells.tidy(cell) for cell in spec.options.unlabeled}
    if spec.options.verbatim == "no":
        labels = {row.label for row in every_row} - no_label - {""}
        no_label |= label_cells.signs_for_no_label({*labels, *known}) - set(known)
        no_label -= {row.label for row in every_row if row.verbatim}
        if "-1" in labels & no_label:
            notes.append("the label -1 means unlabelled; to make it a class, add verbatim=yes")
        _require_plain_names([row for row in every_row if row.label not in no_label], known)
    splits = layouts.paired_splits(table.path.stem for table in tables)
    for table, rows in tables.items():
        for k, row in enumerate(rows):
            if row.label in no_label or splits:
                label = "" if row.label in no_label else row.label
                split = row.split or splits.get(table.path.stem, "")
                rows[k] = row._replace(label=label, split=split)
    return tables


def _require_plain_names(rows: Sequence[Row], known: Collection[str]) -> None:
    labels = {row.label: row.place for row in reversed(rows)}
    clients = {row.client: row.place for row in reversed(rows)}
    chosen = {row.label for row in rows if row.verbatim}
    doubts = [
        *label_cells.doubts_about(labels, sum(bool(x.label) for x in rows), {*known, *chosen}),
        *label_cells.second_spellings({x: labels[x] for x in chosen}, known),
        *label_cells.second_spellings(clients),
    ]
    if doubts:
        raise InputError(
            f"some cells may not be what they should be, one name each:{listed(doubts, 10)}\n"
            "Correct them. Or add to --labels: unlabeled=FIRST/SECOND/... for those that mean no "
            "label, or verbatim=yes if each is a name as it stands."
        )


def _match(
    root: Path,
    contents: Contents,
    tables: dict[Table, list[Row]],
    folder: str | None,
    notes: list[str],
) -> tuple[dict[int, Row], set[int]]:
    """Return each listed image's row, and the unlisted copies that a row names just as well.

    The bad rows are named together, to be mended at once. A batch's image may have been deleted
    since, unless all have: then the folder is the wrong one.
    """
    index, matched, twins, faults = ImageIndex(contents.images), dict[int, Row](), set(), []
    has_batch = any(table.is_batch for table in tables)
    by_cell = {cell_of("/".join(path)): k for k, path in enumerate(index.paths) if has_batch}
    batches = (row for table, rows in tables.items() if table.is_batch for row in rows)
    is_right_folder, gone = any(row.file in by_cell for row in batches), []
    for table, rows in tables.items():
        near = folders_to(root / folder if folder else table.path.parent, root)
        files = _files_of(rows, index, root, near)
        root_names = index.root_names(root, files)
        for row, file in zip(rows, files, strict=True):
            is_exact = table.is_batch and row.file in by_cell
            found = [by_cell[row.file]] if is_exact else index.find(file, near, root_names)
            if table.is_batch and not is_exact:
                if is_right_folder and "/" not in file.removeprefix("./"):  # cameras reuse names
                    found = [k for k in found if len(index.paths[k]) == 1]
                if not row.label or (is_right_folder and not found):
                    gone += [row.place] if row.label else []
                    continue
            try:
                number, *copies = _images_of(row, file, found, contents)
                if table.is_batch and row.client not in index.paths[number]:
                    row = row._replace(client="")  # a client of that run, and not of the data
                matched[number] = _merged(matched[number], row) if number in matched else row
                twins.update(copies)
            except ValueError as error:
                faults.append(f"{row.place}: {error}.")
            if len(faults) == MOST_FAULTS:
                raise InputError(f"Many rows of labels cannot be used:{listed(faults[:5])}")
    if faults:
        raise InputError(f"{len(faults):,} row(s) of labels cannot be used:{listed(faults)}")
    if gone:
        notes.append(f"left out {len(gone):,} label(s) whose image has gone, such as {gone[0]}")
    return matched, twins - matched.keys()


def folders_to(folder: Path, root: Path) -> Folders:
    """Return the names on the way from ``root`` down to a folder; none if it lies outside."""
    parts = folder.relative_to(root).parts if folder.is_relative_to(root) else ()
    return tuple(map(as_text, parts))


def _files_of(rows: Sequence[Row], index: ImageIndex, root: Path, near: Folders) -> list[str]:
    """Return each row's file, within its folder if the table has a column of the folders."""
    files = [from_text(row.file) for row in rows]
    joined = (f"{row.folder}/{row.file}" for row in rows if row.folder)
    if any(index.find(path, near, {as_text(root.name).casefold()}) for path in joined):
        return [f"{row.folder}/{file}" for row, file in zip(rows, files, strict=True)]
    return files


def _images_of(row: Row, file: str, found: list[int], contents: Contents) -> list[int]:
    """Return the one image that a row names, or several that have the same bytes."""
    images = contents.images
    for word in (row.client, row.split):  # cameras at different sites give the same names
        if word and len(found) > 1:
            found = [k for k in found if _lies_in(images[k][1], word)] or found
    if not found:
        raise ValueError(f"{file[:200]!r} names no image in the data's folder")
    for other in found[1:]:
        if not _are_copies(images[found[0]][0], images[other][0]):
            first, second = (
                "/".join((*images[k][1], images[k][0].name)) for k in (found[0], other)
            )
            advice = "write more of its path, or add folder=FOLDER to --labels"
            raise ValueError(f"{file!r} could be {first} or {second}; {advice}")
    return found


def _lies_in(folders: Folders, word: str) -> bool:
    return any(word.casefold() in (x.casefold(), label_cells.split_of(x)) for x in folders)


def _are_copies(first: Path, second: Path) -> bool:
    try:
        return filecmp.cmp(first, second, shallow=False)
    except OSError:
        return False


def _merged(first: Row, second: Row) -> Row:
    """Return what two rows say of one image, where one may leave a cell empty."""
    cells = {}
    for what in ("label", "client", "split", "group"):
        old, new = getattr(first, what), getattr(second, what)
        if old and new and old != new:
            where = first.place.rpartition("/")[2]
            raise ValueError(f"{second.file} has {new!r} here, and {old!r} in {where}; keep one")
        cells[what] = old or new
    return first._replace(**cells, batch=first.batch or second.batch)


def samples_of(
    images: Sequence[Found],
    rows: dict[int, Row],
    reading: Reading,
    split_of: Callable[[str], str | None] = names.bare_split,
) -> list[Sample]:
    """Return a sample for each image. Where no row gives a split or a client, folders do."""
    folders = [above for _, above in images]
    plain = layouts.unwrapped(set(folders), reading)
    splits = layouts.paired_splits({name for path in plain.values() for name in path[:2]})
    tops = {plain[folders[k]][0] for k in rows if plain[folders[k]]}
    if len(tops) > 1 and not all(map(names.split_named, tops)):  # a lone test folder, beside others
        splits |= {top: split for top in tops if (split := split_of(top))}
    by_folder, samples = _clients_of_folders(rows, folders), []
    for number, (path, above) in enumerate(images):
        row = rows.get(number, Row())
        split = row.split or next((splits[x] for x in plain[above][:2] if x in splits), TRAIN)
        owner = row.client or next(filter(None, map(by_folder.get, _upwards(above))), None)
        if reading.layout == "clients":
            rest = [name for name in plain[above] if name not in splits]
            owner = rest[0] if rest and not names.UNLABELLED.search(rest[0]) else None
        label, group = row.label or None, row.group or None
        samples.append(Sample(path, split, label, owner, group, bool(row.batch)))
    return samples


def _upwards(folders: Folders) -> Iterator[Folders]:
    return (folders[:depth] for depth in range(len(folders), 0, -1))


def _clients_of_folders(rows: dict[int, Row], folders: Sequence[Folders]) -> dict[Folders, str]:
    """Return the folders that have a client's name, or whose listed images are all one client's."""
    seen: dict[Folders, set[str]] = defaultdict(set)
    for number, row in rows.items():
        if row.client:
            for folder in _upwards(folders[number]):
                seen[folder].add(row.client)
    clients = {row.client for row in rows.values()}
    named = {f: f[-1] for path in set(folders) for f in _upwards(path) if f[-1] in clients}
    return named | {folder: min(each) for folder, each in seen.items() if len(each) == 1}


def _keep_usable(samples: Sequence[Sample], reading: Reading, listing: Listing) -> None:
    """Add the samples that a run can use. Without test images, the validation images are those."""
    labelled = {sample.split for sample in samples if sample.label}
    spare, held_out = [], []
    for sample in samples:
        if sample.split not in labelled or sample.split == TRAIN:  # such as Kaggle's test images
            listing.samples.append(sample._replace(split=TRAIN))
        elif not sample.label:
            held_out.append(sample.path)
        elif sample.split == TEST or reading.validation:
            listing.samples.append(sample)
        elif TEST in labelled:
            spare.append(sample.path)
        else:
            listing.samples.append(sample._replace(split=TEST))
    listing.skip(held_out, "of the test or validation split that have no label")
    listing.skip(spare, "of the validation split, which only --early-stop uses")

"""Listing the images in a user's folders, each with its split, class and client."""

import functools
from collections.abc import Collection, Sequence
from pathlib import Path

from fedflower.data.files import label_files, layouts
from fedflower.data.files.images import SUFFIXES
from fedflower.data.files.layouts import Entry
from fedflower.data.files.reading import TEST, TRAIN, VALIDATION, Listing, Reading, Sample
from fedflower.data.files.walk import ENDINGS, Contents, contents_of
from fedflower.errors import first_few, setting_error

EMPTY_SHOWN = 5


def list_folder(root: Path, reading: Reading, *, of_one_client: bool = False) -> Listing:
    """Return the samples under a folder. One client's images in no class folder are unlabelled."""
    contents = images_under(root)
    without_tables = functools.partial(_list_by_folders, root, contents, reading, of_one_client)
    if not reading.labels:
        return without_tables()
    return label_files.list_labelled(
        root, contents, reading, without_tables, of_one_client=of_one_client
    )


def _list_by_folders(
    root: Path, contents: Contents, reading: Reading, of_one_client: bool
) -> Listing:
    try:
        entries = layouts.interpret(contents.images, reading)
        layouts.require_one_level_of_clients(entries, reading)
        # Where a model's classes are known, a wrong guess cannot pass unnoticed.
        listing = by_folders(entries, reading, of_one_client, by_recurrence=bool(reading.classes))
        classes = {sample.label for sample in listing.samples if sample.label}
        if len(classes) < 2 and not reading.needs_classes:  # a pile, all of whose images count
            listing = by_folders(entries, reading, True, by_recurrence=False)
        elif not (classes or of_one_client):
            advice = f"Put each class in its own folder. {layouts.LABELS_OR_LAYOUT}"
            advice += " To learn which images to label first, add --suggest 30."
            raise layouts.UnclearError(f"it has no labelled image. {advice}")
        by_client = any(sample.owner for sample in listing.samples)
        if reading.layout != "classes":
            layouts.require_decided(classes - set(reading.classes), by_client)
        if reading.layout == "auto":
            layouts.require_likely_classes(classes - set(reading.classes), by_client)
            if not reading.labels:
                listing.notes += label_files.require_agreement(root, contents, listing.samples)
    except layouts.UnclearError as error:
        tables = label_files.hint(contents)
        raise setting_error("dataset", str(root), f"{error}{tables}") from None
    listing.skip(contents.others, "of no known image type")
    listing.notes += _notes_on_empty(contents)
    return listing


def images_under(root: Path, suffixes: Collection[str] = SUFFIXES) -> Contents:
    """Return the contents of a folder, which must hold an image."""
    contents = contents_of(root, suffixes)
    if not contents.images:
        raise setting_error("dataset", str(root), f"there is no image in it; {ENDINGS}.")
    return contents


def by_folders(
    entries: Sequence[Entry], reading: Reading, of_one_client: bool, *, by_recurrence: bool
) -> Listing:
    """Give each image the split, the class and the client that its folders name."""
    listing = Listing()
    has_test = any(entry.split == TEST and entry.folders for entry in entries)
    # The split of each kind of folder. Without a test folder, a validation folder serves as one.
    held = {TEST: TEST} if has_test else {VALIDATION: TEST}
    held |= {VALIDATION: VALIDATION} if reading.validation else {}
    by_client = reading.layout == "clients"
    tops = {entry.folders[0] for entry in entries if entry.folders}
    if reading.layout == "auto" and not tops <= set(reading.classes):
        test = TEST if has_test else VALIDATION
        by_client = layouts.has_clients(entries, test, by_recurrence=by_recurrence)
    has_train, spare, classless = any(entry.split == TRAIN for entry in entries), [], []
    for entry in entries:
        owner, label = _owner_and_label(entry, by_client, entry.split in held)
        in_training = entry.split in (None, TRAIN)
        stray = entry.split is None and has_train and label and not by_client
        if not label and not (in_training and (owner or entry.unlabelled or of_one_client)):
            classless.append(entry.path)
        elif stray or not (in_training or entry.split in held):
            spare.append(entry.path)
        else:
            split = held.get(entry.split or TRAIN, TRAIN)
            listing.samples.append(Sample(entry.path, split, label, owner))
    listing.skip(classless, "in no class folder (unlabelled images belong in unlabeled/)")
    listing.skip(spare, "in neither the training nor the test folder (--early-stop uses val/)")
    return listing


def _owner_and_label(entry: Entry, by_client: bool, is_held: bool) -> tuple[str | None, str | None]:
    # A test folder beside the clients holds class folders, and belongs to nobody.
    is_owned = by_client and entry.folders and not (is_held and len(entry.folders) == 1)
    owner, names = (entry.folders[0], entry.folders[1:]) if is_owned else (None, entry.folders)
    return owner, None if entry.unlabelled or not names else names[0]


def _notes_on_empty(contents: Contents) -> list[str]:
    """Name the folders without an image that lie beside ones with images: each may be a class."""
    filled = {
        folder
        for near in {path.parent for path, _ in contents.images}
        for folder in (near, *near.parents)
    }
    with_classes = {folder.parent for folder in filled}
    empty = [str(p) for p, _ in contents.folders if p not in filled and p.parent in with_classes]
    shown = first_few(empty, EMPTY_SHOWN)
    return [f"{len(empty):,} folder(s) hold no image, and are left out: {shown}"] if empty else []

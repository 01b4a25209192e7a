"""The user's own images, from folders or an ``.npz``, as a data set."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedflower.data.dataset import (
    NOBODY,
    SERVER,
    UNLABELLED,
    Dataset,
    Indices,
    Split,
    key_of,
    mean_and_std,
)
from fedflower.data.files.cache import Decoded, Decoder, cached, swept_afterwards
from fedflower.data.files.decoders import ArrayDecoder, FileDecoder
from fedflower.data.files.label_cells import second_spellings
from fedflower.data.files.names import natural
from fedflower.data.files.reader import Reader
from fedflower.data.files.reading import SERVER_FOLDER, TEST, TRAIN, Listing, Reading, Sample
from fedflower.data.files.released import READERS
from fedflower.errors import InputError, first_few, listed, setting_error

DARK = 0.1
USUAL = Reading()


class _Source(NamedTuple):
    """The readable samples, and their ``rows`` among the decoded images."""

    samples: list[Sample]
    rows: Indices
    decoded: Decoded
    notes: list[str]


def load_user_data(path: Path, reading: Reading = USUAL) -> Dataset:
    """Load a folder or an ``.npz`` to train on."""
    source = _source(path, reading, READERS[reading.data_reader], least_classes=2)
    dataset = _dataset(source, _with_added(source.samples, reading), reading)
    _require_trainable(path, dataset, source.samples)
    return dataclasses.replace(dataset, notes=(*dataset.notes, *_warnings(dataset, reading)))


def load_for_evaluation(path: Path, reading: Reading) -> Dataset:
    """Load data to evaluate a model on. Without a test split, all labelled images are one.

    The files are listed by today's rules, and decoded as the model's own were.
    """
    reading = dataclasses.replace(reading, fits_range=False)
    source = _source(path, reading, Reader(), least_classes=1)
    if not any(sample.split == TEST and sample.label for sample in source.samples):
        source = source._replace(samples=[each._replace(split=TEST) for each in source.samples])
    dataset = _dataset(source, _classes_of(source.samples), reading)
    return dataclasses.replace(dataset, notes=tuple(source.notes))  # none is about training


@swept_afterwards()
def load_share(path: Path, reading: Reading, owner: int) -> Dataset:
    """Load a deployed client's files. Labels of a class that the model lacks are set aside."""
    if not path.exists():
        raise setting_error("data", str(path), "there is no such folder or file.")
    reading = dataclasses.replace(reading, layout="classes", fits_range=False)
    source = _source(path, reading, READERS[reading.data_reader], least_classes=0)
    others = [name for name in _classes_of(source.samples) if name not in reading.classes]
    if others:
        source = _without_classes(source, others, reading.classes)
    dataset = _dataset(source, reading.classes, reading)
    if not len(dataset.train):
        raise setting_error("data", str(path), "it has no image to train on.")
    train, test = (
        dataclasses.replace(split, owners=np.full(len(split), owner))
        for split in (dataset.train, dataset.test)
    )
    return dataclasses.replace(dataset, train=train, test=test, client_names=())


def _without_classes(source: _Source, others: Sequence[str], known: Sequence[str]) -> _Source:
    """Note these classes, and leave out their held-out images, which must never be trained on."""
    counts = Counter(sample.label for sample in source.samples)
    each = first_few([f"{name!r} ({counts[name]:,})" for name in others], 20)
    note = (
        f"the run has no class {each}, so those images count as unlabelled. Its classes are: "
        f"{first_few(known, 20) or 'none'}. Spell a class as it does, or ask the cloud's operator "
        "to add it with --classes. If your folders are no classes, give --labels a table, or a "
        "folder for tables"
    )
    kept = [k for k, x in enumerate(source.samples) if x.split == TRAIN or x.label not in others]
    samples = [source.samples[k] for k in kept]
    return _Source(samples, source.rows[kept], source.decoded, [*source.notes, note])


def _source(path: Path, reading: Reading, lister: Reader, least_classes: int) -> _Source:
    listing, decoder, keys = _listed(path, reading, lister, of_one_client=not least_classes)
    if (count := len({sample.label for sample in listing.samples} - {None})) > lister.max_classes:
        advice = (
            f"it has {count:,} classes; the limit is {lister.max_classes:,}. Do its labels name "
            "the images, and not their classes?"
        )
        raise setting_error("dataset", str(path), advice)
    _require_classes(path, reading, listing.samples, least_classes)  # before decoding, if it can be
    options = reading.shape, reading.image_size, reading.resize, reading.pixel_range
    decoded = cached(path, [*options, reading.fits_range, reading.data_reader, keys], decoder)
    if (faults := list(decoded.faults.values())) and reading.damaged == "refuse":
        raise InputError(
            f"{len(faults):,} image(s) cannot be read. Mend or remove them, or leave them out "
            f"with --damaged skip:{listed(faults)}"
        )
    rows = np.setdiff1d(np.arange(len(listing.samples)), list(decoded.faults))
    if reading.only:
        rows = rows[[reading.only(listing.samples[row].path) for row in rows]]
    samples = [listing.samples[row] for row in rows]
    if not path.is_dir():
        samples = [x._replace(path=path / str(row)) for x, row in zip(samples, rows, strict=True)]
    notes = [*listing.notes, *decoded.notes, *(f"left out {each.rstrip('.')}" for each in faults)]
    if lost := sorted(set(_classes_of(listing.samples)) - set(_classes_of(samples))):
        notes.append(f"no image of the class {', '.join(map(repr, lost))} can be read")
    _require_classes(path, reading, samples, least_classes)
    return _Source(samples, rows, decoded, notes)


def _listed(
    path: Path, reading: Reading, lister: Reader, of_one_client: bool
) -> tuple[Listing, Decoder, object]:
    reader = READERS[reading.data_reader]
    if path.is_dir():
        listing = lister.list_folder(path, reading, of_one_client)
        if not listing.samples and of_one_client:
            raise setting_error("data", str(path), "it has no image to train on.")
        paths = [sample.path for sample in listing.samples]
        return listing, FileDecoder(paths, reading, reader), None
    if reading.labels:
        raise setting_error("labels", reading.labels, "it is for a folder; an .npz has its own.")
    listing, keys = lister.list_archive(path, reading, of_one_client)
    return listing, ArrayDecoder(path, keys, reading, reader), keys


def _dataset(source: _Source, classes: Sequence[str], reading: Reading) -> Dataset:
    reader = READERS[reading.data_reader]
    samples, rows, decoded = source.samples, source.rows, source.decoded
    number = {name: place for place, name in enumerate(classes)}
    labels = np.array([number.get(s.label or "", UNLABELLED) for s in samples], np.int64)
    named = {sample.owner for sample in samples if sample.owner}
    if reading.labels and not reading.classes:  # a site with only test images is no client
        named &= {sample.owner for sample in samples if sample.split != TEST}
    clients = sorted((name for name in named if name.casefold() != SERVER_FOLDER), key=natural)
    ids = dict.fromkeys(named, SERVER) | {name: k for k, name in enumerate(clients)}
    owners = np.array([ids.get(sample.owner or "", NOBODY) for sample in samples])
    keys = decoded.keys[rows][:, [0, 1, 0]]
    for place, sample in enumerate(samples):
        if sample.group:
            keys[place, 2] = key_of(b"group ", sample.group.encode())
    paths = np.fromiter((sample.path for sample in samples), object, len(samples))
    whole = Split(decoded.images.subset(rows), labels, owners if clients else None, keys, paths)
    splits = reader.split(whole, [sample.side for sample in samples], reading)
    notes = [f"{text}, such as {samples[place].path}" for text, place in splits.notes]
    other_classes = defaultdict(list)
    for position, place in enumerate(splits.train):
        if (name := samples[place].label) and name not in number:
            other_classes[name].append(position)
    trained = rows[np.delete(splits.train, splits.validation)]
    mean, std = mean_and_std(decoded.moments[trained].sum(axis=0) / max(len(trained), 1))
    return Dataset(
        whole.take(splits.train),
        whole.take(splits.test),
        tuple(classes),
        mean,
        std,
        mirror=False,
        client_names=tuple(clients),
        notes=(*source.notes, *notes),
        damaged=tuple(decoded.faults.values()),
        validation=splits.validation,
        pixel_range=decoded.pixel_range,
        reader=reading.data_reader,
        names=reader.digest_of_names(whole, [*classes, "", *clients]),
        ancestors=reading.ancestors,
        has_drawn_test=splits.has_drawn_test,
        unused=whole.take(np.setdiff1d(np.arange(len(whole)), [*splits.train, *splits.test])),
        other_classes={name: np.array(each) for name, each in sorted(other_classes.items())},
    )


def _classes_of(samples: Sequence[Sample]) -> list[str]:
    return sorted({sample.label for sample in samples if sample.label}, key=natural)


def _with_added(samples: Sequence[Sample], reading: Reading) -> list[str]:
    """Return the samples' classes and the added ones, in the order that a simulation gives them."""
    own = _classes_of(samples)
    added = dict.fromkeys(reading.added_classes, "the clients' classes are matched by name")
    for doubt in second_spellings(added, own):
        raise setting_error("classes", ",".join(added), doubt)
    return sorted({*own, *added}, key=natural)


def _require_classes(path: Path, reading: Reading, samples: Sequence[Sample], least: int) -> None:
    classes = _with_added(samples, reading)
    if len(classes) >= least or (samples and not reading.needs_classes):
        return
    found = f"only the class {classes[0]!r}" if classes else "no labelled image"
    if classes and reading.earlier_classes:
        advice = (
            f"it has {found}, and a model learns a class only by contrast with others. Add some "
            "labelled images of the earlier classes, such as those that init was trained on."
        )
        raise setting_error("dataset", str(path), advice)
    if reading.labels:
        raise setting_error("labels", reading.labels, f"it gives {found} that can be read.")
    advice = f"it has {found}."
    if path.is_dir():
        advice += (
            " Put each class in its own folder, say what the top folders are with --layout, or "
            "give a table with --labels."
        )
    raise setting_error("dataset", str(path), advice)


def _require_trainable(path: Path, dataset: Dataset, samples: Sequence[Sample]) -> None:
    trained = set(np.delete(dataset.train.labels, dataset.validation))
    own = set(_classes_of(samples))
    if unseen := [
        name for k, name in enumerate(dataset.classes) if k not in trained and name in own
    ]:
        splits = [each.split for each in samples if each.label == unseen[0]]
        advice = f"has {splits[0]} images but none for training. Is it spelt the same in both?"
        if TRAIN in splits:
            advice = (
                "has no training image that is not a copy of a test or validation image, or in a "
                "group with one. Give the splits different images."
            )
        raise setting_error("dataset", str(path), f"the class {unseen[0]!r} {advice}")


def _warnings(dataset: Dataset, reading: Reading) -> Iterator[str]:
    """Yield a warning for each thing that is allowed but looks like a mistake."""
    if max(dataset.mean) + 3 * max(dataset.std) < DARK:
        remedy = "set pixel-range" if dataset.pixel_range else "rescale them"
        yield f"the images are nearly black at 8 bits; if they use part of their range, {remedy}"
    if reading.fraction_test and len(dataset.classes) > 1 and not len(dataset.test):
        yield (
            "there is no test split, and so no test accuracy: each labelled image is needed for "
            "training, was proposed for it, or was trained on before. Label some others"
        )

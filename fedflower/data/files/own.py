"""The user's own images, from folders or an ``.npz``, as a data set."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from fedflower.core.seeds import stream
from fedflower.data.dataset import (
    NOBODY,
    SERVER,
    UNLABELLED,
    Dataset,
    Images,
    Indices,
    Labels,
    Shape,
    Split,
    hold_out,
)
from fedflower.data.files import images
from fedflower.data.files.arrays import Archive, open_archive
from fedflower.data.files.cache import Decoded, cached
from fedflower.data.files.folders import list_folder, natural
from fedflower.data.files.images import Resize
from fedflower.data.files.layouts import SERVER as SERVER_FOLDER
from fedflower.data.files.layouts import Layout
from fedflower.errors import InputError, setting_error

T = TypeVar("T")
Mask = np.typing.NDArray[np.bool_]
DEFAULT_SIDE, LARGEST_KEPT_SIDE = 32, 64
FAULTS_SHOWN = 5
DARK = 0.1


@dataclass(frozen=True)
class _Source:
    """A folder or an ``.npz``. ``shapes`` and ``decode`` run only if the cache misses."""

    files: Sequence[Path]
    labels: Sequence[str | None]
    test: Sequence[bool]
    owners: Sequence[str | None]
    shapes: Callable[[], Iterable[Shape]]
    decode: Callable[[Sequence[int], Shape, Resize], Iterator[Images]]
    notes: Sequence[str] = ()


def load_own(
    path: Path,
    *,
    layout: Layout = "auto",
    image_size: int | None = None,
    resize: Resize = "stretch",
    fraction_test: float = 0.2,
    shape: Shape | None = None,
) -> Dataset:
    """Load a folder or an ``.npz``.

    With a ``shape``, the images are for evaluating a trained model: they take that shape, and
    all labelled ones are the test split unless the source has its own.
    """
    source = _from_folder(path, layout) if path.is_dir() else _from_archive(path)
    classes = sorted({label for label in source.labels if label}, key=natural)
    if len(classes) < (1 if shape else 2):
        found = f"only the class {classes[0]!r}" if classes else "no labelled image"
        advice = "Put each class in its own folder, or say what the top folders are with layout."
        raise setting_error(
            "dataset", str(path), f"it has {found}. {advice if path.is_dir() else ''}".strip()
        )
    number = {name: place for place, name in enumerate(classes)}
    labels = np.array([number[label] if label else UNLABELLED for label in source.labels])
    test = np.array(source.test) & (labels != UNLABELLED)
    if not test.any():
        test = labels != UNLABELLED if shape else _seeded_test(labels, fraction_test)
    if not shape:
        _require_trainable(path, classes, labels, test)
    clients = sorted({o for o in source.owners if o and o.casefold() != SERVER_FOLDER}, key=natural)
    ids = {name: k for k, name in enumerate(clients)}
    owners = np.array([ids.get(owner, SERVER) if owner else NOBODY for owner in source.owners])
    options = [layout, image_size, fraction_test, shape]
    (pixels, mean, std), order = _decoded(path, source, test, options, shape, image_size, resize)
    train, held = _splits(pixels, labels[order], owners[order] if clients else None, test)
    notes = (*source.notes, *_warnings(classes, mean, std, len(train)))
    return Dataset(train, held, tuple(classes), mean, std, False, tuple(clients), notes)


def load_share(
    path: Path,
    classes: Sequence[str],
    shape: Shape,
    fraction_test: float,
    owner: int,
    resize: Resize = "stretch",
) -> tuple[Split, Split, Sequence[str]]:
    """Load a deployed client's files for a given model: its training split, test split and notes.

    It may have any of the classes, or no label at all.
    """
    if not path.exists():
        raise setting_error("data", str(path), "there is no such folder or file.")
    source = _from_folder(path, "classes", True) if path.is_dir() else _from_archive(path, False)
    number = {name: place for place, name in enumerate(classes)}
    if strange := sorted({label for label in source.labels if label} - number.keys(), key=natural):
        raise setting_error(
            "data",
            str(path),
            f"it has the class {strange[0]!r}, and the cloud's are {', '.join(classes[:20])}. "
            "Rename it, or put images of no known class in a folder called unlabeled.",
        )
    labels = np.array([number[label] if label else UNLABELLED for label in source.labels], np.int64)
    test = np.array(source.test, bool) & (labels != UNLABELLED)
    if fraction_test and not test.any() and (labels != UNLABELLED).any():
        test = _seeded_test(labels, fraction_test)
    if test.all():
        raise setting_error("data", str(path), "it has no image to train on.")
    options = [classes, shape, fraction_test]
    decoded, order = _decoded(path, source, test, options, shape, None, resize)
    return *_splits(decoded.images, labels[order], np.full(len(order), owner), test), source.notes


def _decoded(
    path: Path,
    source: _Source,
    test: Mask,
    options: object,
    shape: Shape | None,
    side: int | None,
    resize: Resize,
) -> tuple[Decoded, Indices]:
    """Return the images and their order: training first, so that each split is one slice."""
    order = np.argsort(test, kind="stable")

    def decode() -> tuple[int, Shape, Iterator[Images]]:
        if sys.stderr.isatty():  # a large folder would otherwise look like a hang
            print(f"Decoding {len(order):,} images, once", file=sys.stderr)
        shapes = source.shapes()  # unpacks an archive; a folder's headers are read only if used
        chosen = shape or _common_shape(set(shapes), side)
        return len(order), chosen, source.decode(order.tolist(), chosen, resize)

    files = [source.files[k] for k in order] if path.is_dir() else source.files
    options = options if resize == "stretch" else [options, resize]
    return cached(path, options, files, int((~test).sum()), decode), order


def _splits(
    pixels: Images, labels: Labels, owners: Indices | None, test: Mask
) -> tuple[Split, Split]:
    training = int((~test).sum())
    train, held = (
        Split(pixels[part], labels[part], None if owners is None else owners[part])
        for part in (slice(training), slice(training, None))
    )
    return train, held


def _warnings(
    classes: list[str], mean: Sequence[float], std: Sequence[float], training: int
) -> Iterator[str]:
    """Yield a warning for each thing that is allowed but looks like a mistake."""
    for first, second in itertools.pairwise(classes):
        if first.strip().casefold() == second.strip().casefold():
            yield f"{first!r} and {second!r} are separate classes; rename one if they are the same"
    if training and max(mean) + 3 * max(std) < DARK:
        yield "the images are nearly black at 8 bits; if they use part of their range, rescale them"


def _seeded_test(labels: Labels, fraction: float) -> Mask:
    """Choose the test split, the same for every ``seed`` so that runs can be compared."""
    test = np.zeros(len(labels), bool)
    test[hold_out(labels, fraction, stream(0, "test split"), least=1)[1]] = True
    return test


def _require_trainable(path: Path, classes: list[str], labels: Labels, test: Mask) -> None:
    if unseen := sorted(set(labels[test]) - set(labels[~test])):
        advice = f"the class {classes[unseen[0]]!r} has test images but none for training."
        raise setting_error("dataset", str(path), f"{advice} Is it spelt the same in both?")
    if not test.any():
        raise setting_error(
            "dataset", str(path), "with one image a class, none is left to test on."
        )


def _common_shape(shapes: set[Shape], side: int | None) -> Shape:
    """Return colour if any image has it, and the images' own size if it is one and small."""
    channels, sizes = max(shape[0] for shape in shapes), {shape[1:] for shape in shapes}
    if side is None and len(sizes) == 1 and max(size := sizes.pop()) <= LARGEST_KEPT_SIDE:
        return channels, *size
    return channels, side or DEFAULT_SIDE, side or DEFAULT_SIDE


def _from_folder(root: Path, layout: Layout, loose_unlabelled: bool = False) -> _Source:
    listing = list_folder(root, layout, loose_unlabelled=loose_unlabelled)
    files = [sample.path for sample in listing.samples]
    return _Source(
        files,
        labels=[sample.label for sample in listing.samples],
        test=[sample.test for sample in listing.samples],
        owners=[sample.owner for sample in listing.samples],
        shapes=lambda: _each(images.probe, files),
        decode=lambda order, shape, resize: _each(
            lambda f: images.read(f, shape, resize), [files[k] for k in order]
        ),
        notes=listing.notes,
    )


def _each(read: Callable[[Path], T], files: Iterable[Path]) -> Iterator[T]:
    """Read every file, and name the bad ones together so that they can be mended at once."""
    faults = []
    for file in files:
        try:
            yield read(file)
        except InputError as error:
            faults.append(f"\n  {error}")
    if faults:
        more = f"\n  and {len(faults) - FAULTS_SHOWN:,} more" if len(faults) > FAULTS_SHOWN else ""
        shown = "".join(faults[:FAULTS_SHOWN])
        raise InputError(f"{len(faults):,} image(s) cannot be read. Mend or remove:{shown}{more}")


def _from_archive(path: Path, needs_labels: bool = True) -> _Source:
    with open_archive(path) as arrays:
        archive = Archive(arrays)
        if needs_labels or not archive.count("unlabelled"):
            archive.require("x", "train")
        splits = [split for split in ("train", "test", "unlabelled") if archive.count(split)]
        bare = ["unlabelled", *(s for s in splits if not (needs_labels or archive.key("y", s)))]
        named = {
            split: [None] * archive.count(split) if split in bare else archive.labels(split)
            for split in splits
        }
        unused = ", ".join(archive.unused(splits))
    rows = [(place, row) for place, split in enumerate(splits) for row in range(len(named[split]))]
    stacks: list[Images] = []

    def shapes() -> list[Shape]:
        with open_archive(path) as arrays:
            stacks[:] = Archive(arrays).images(splits)
        return [(3 if s.shape[3] > 2 else 1, s.shape[1], s.shape[2]) for s in stacks]

    def decode(order: Sequence[int], shape: Shape, resize: Resize) -> Iterator[Images]:
        for place, row in (rows[k] for k in order):
            pixels = stacks[place][row]
            yield images.fit(
                Image.fromarray(pixels if pixels.shape[2] > 1 else pixels[..., 0]), shape, resize
            )

    notes = [f"left out these arrays of {path.name}: {unused}"] if unused else []
    labels = [label for split in splits for label in named[split]]
    test = [splits[place] == "test" for place, _ in rows]
    return _Source([path], labels, test, [None] * len(rows), shapes, decode, notes)

"""Decoded images, kept in one file that every worker shares, whatever their labels are."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import filelock
import numpy as np
from numpy.typing import NDArray

from fedflower.data.dataset import Images, Indices, PixelRange, Shape
from fedflower.data.files.changes import digest, identity_of
from fedflower.data.stored import StoredImages
from fedflower.errors import InputError, setting_error

VERSION = 2  # raise it when decoding changes, so that older caches are not used
MAX_BYTES = 16 * 2**30

# Gives a row's pixels, if they were decoded before to this shape and from this range.
Earlier = Callable[[int, Shape, PixelRange | None], Images | None]


class Decoding(NamedTuple):
    """The images to come, one by one, or why each cannot be read."""

    total: int
    shape: Shape
    images: Iterable[Images | InputError]
    pixel_range: PixelRange | None
    notes: list[str]


class Decoder(Protocol):
    """A folder's files, or an ``.npz``."""

    def files(self) -> Iterable[Path]:
        """Return the files that a change would show in."""

    def decoding(self, scratch: Path, earlier: Earlier) -> Decoding:
        """Begin to decode. ``scratch`` is an empty folder that lasts as long as that does."""

    def is_readable(self, row: int) -> bool:
        """Try an image again: its disk or its network may be back."""


class Decoded(NamedTuple):
    """Each image with its first copy's row, and each channel's mean and mean square."""

    images: StoredImages
    copies: Indices
    moments: NDArray[Any]
    faults: dict[int, str]
    pixel_range: PixelRange | None
    notes: list[str]


def cache_dir() -> Path:
    """Return where decoded images go, and downloads unless ``data-dir`` is set."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedflower"


def cached(source: Path, options: object, decoder: Decoder) -> Decoded:
    """Return the decoded images of ``source``, decoding only the files that have changed."""
    home = cache_dir() / "images" / digest([VERSION, str(source.resolve()), options])
    identities = [identity_of(file, source) for file in decoder.files()]
    folder = home / digest(identities)
    try:
        home.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(home / "lock"):
            with contextlib.suppress(OSError, ValueError, EOFError):  # absent, outdated or damaged
                if not any(map(decoder.is_readable, (decoded := _load(folder)).faults)):
                    return decoded
            earlier = _earlier(folders := [*filter(Path.is_dir, home.iterdir())], identities)
            for old in folders:  # its images stay readable through the open file
                shutil.rmtree(old, ignore_errors=True)
            try:
                (scratch := folder / "scratch").mkdir(parents=True, exist_ok=True)
                (folder / "files.json").write_text(json.dumps(identities))
                _store(folder, source, decoder.decoding(scratch, earlier))
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            shutil.rmtree(scratch, ignore_errors=True)
            return _load(folder)
    except OSError as error:
        raise InputError(
            f"cannot write the image cache {home} ({error.strerror}). Free some space, or set "
            "XDG_CACHE_HOME to another folder."
        ) from None


def _earlier(folders: list[Path], identities: list[str]) -> Earlier:
    """Return what finds an unchanged file's pixels in the cache that is being replaced."""
    for folder in folders:
        with contextlib.suppress(OSError, ValueError, EOFError):
            old, listed = _load(folder), json.loads((folder / "files.json").read_bytes())
            rows = {each: row for row, each in enumerate(listed) if row not in old.faults}
            return functools.partial(_kept, old, [rows.get(each) for each in identities])
    return lambda *_: None


def _kept(
    old: Decoded, rows: list[int | None], row: int, shape: Shape, pixel_range: PixelRange | None
) -> Images | None:
    is_same = (old.images.shape[1:], old.pixel_range) == (shape, pixel_range)
    return old.images[rows[row]] if is_same and rows[row] is not None else None


def _load(folder: Path) -> Decoded:
    shape, faults, pixel_range, notes = json.loads((folder / "about.json").read_bytes())
    return Decoded(
        StoredImages.open(folder / "images.bytes", tuple(shape)),
        np.load(folder / "copies.npy"),
        np.load(folder / "moments.npy"),
        dict(faults),
        pixel_range and tuple(pixel_range),
        notes,
    )


def _store(folder: Path, source: Path, decoding: Decoding) -> None:
    count, shape = decoding.total, decoding.shape
    if (size := count * shape[0] * shape[1] * shape[2]) > MAX_BYTES:
        advice = f"decoded, it would take {size / 2**30:.0f} GiB; the limit is {MAX_BYTES >> 30}."
        raise setting_error(
            "dataset", str(source), f"{advice} Lower image-size, or use fewer images."
        )
    copies, moments, faults = np.arange(count), np.zeros((count, 2, shape[0])), []
    first: dict[bytes, int] = {}
    # Written through a file, since a full disk under a memory map kills the process.
    with (folder / "images.bytes").open("wb") as file:
        for row, image in enumerate(decoding.images):
            if isinstance(image, InputError):
                faults.append((row, str(image)))
                image = np.zeros(shape, np.uint8)
            file.write(content := image.tobytes())
            copies[row] = first.setdefault(hashlib.sha256(content).digest(), row)
            values = np.frombuffer(content, np.uint8).reshape(shape[0], -1) / 255
            moments[row] = values.sum(axis=1), np.square(values).sum(axis=1)
        file.flush()
        os.fsync(file.fileno())
    np.save(folder / "copies.npy", copies)
    np.save(folder / "moments.npy", moments / (shape[1] * shape[2]))
    about = [(count, *shape), faults, decoding.pixel_range, decoding.notes]
    (folder / "about.json").write_text(json.dumps(about))  # last: it marks the rest as whole

"""Decoded images, kept in one file that every worker shares, whatever their labels are."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import filelock
import numpy as np
from numpy.typing import NDArray

from fedflower.data.dataset import Images, Indices, PixelRange, Shape
from fedflower.data.stored import StoredImages
from fedflower.errors import InputError, setting_error

VERSION = 2  # raise it when decoding changes, so that older caches are not used
MAX_BYTES = 16 * 2**30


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

    def decoding(self, scratch: Path) -> Decoding:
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
    """Return the decoded images of ``source``, decoding only if one of its files has changed."""
    home = cache_dir() / "images" / _digest([VERSION, str(source.resolve()), options])
    folder = home / _digest([_identity(file, source) for file in decoder.files()])
    try:
        home.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(home / "lock"):
            with contextlib.suppress(OSError, ValueError, EOFError):  # absent, outdated or damaged
                if not any(map(decoder.is_readable, (decoded := _load(folder)).faults)):
                    return decoded
            for old in filter(Path.is_dir, list(home.iterdir())):
                shutil.rmtree(old)
            try:
                (scratch := folder / "scratch").mkdir(parents=True)
                _store(folder, source, decoder.decoding(scratch))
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


def _identity(file: Path, source: Path) -> list[object]:
    name = str(file).removeprefix(str(source))
    try:
        stat = file.stat()
    except OSError:  # decoding says why
        return [name]
    # The change time also catches a file replaced by one of the same size and date.
    return [name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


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
            moments[row] = values.mean(axis=1), np.square(values).mean(axis=1)
        file.flush()
        os.fsync(file.fileno())
    np.save(folder / "copies.npy", copies)
    np.save(folder / "moments.npy", moments)
    about = [(count, *shape), faults, decoding.pixel_range, decoding.notes]
    (folder / "about.json").write_text(json.dumps(about))  # last: it marks the rest as whole

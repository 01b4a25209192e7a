"""Decoded images, kept in one private file that every worker shares, while their source lasts."""

import contextlib
import functools
import json
import os
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fedflower.core import files
from fedflower.data.dataset import Keys, PixelRange, Shape, key_of
from fedflower.data.files.images import Picture
from fedflower.data.files.walk import digest, identity_of
from fedflower.data.stored import StoredImages
from fedflower.errors import InputError, setting_error

VERSION = 3  # raise it when decoding changes, so that older caches are not used
MAX_BYTES = 16 * 2**30
KEPT_SECONDS = 30 * 24 * 3600  # since an entry was last used
UNREADABLE = OSError, ValueError, EOFError  # an entry is absent, outdated or damaged

# Gives a row's picture, if it was decoded before to this shape and from this range.
Earlier = Callable[[int, Shape, PixelRange | None], Picture | None]


class Decoding(NamedTuple):
    """The images to come, one by one, or why each cannot be read."""

    total: int
    shape: Shape
    images: Iterable[Picture | InputError]
    pixel_range: PixelRange | None
    notes: list[str]


class Decoder(Protocol):
    """A folder's files, or an ``.npz``."""

    def files(self) -> Sequence[Path]:
        """Return the files that a change would show in."""

    def decoding(self, scratch: Path, earlier: Earlier) -> Decoding:
        """Begin to decode. ``scratch`` is an empty folder that lasts as long as that does."""

    def is_readable(self, row: int) -> bool:
        """Try an image again: its disk or its network may be back."""


class Decoded(NamedTuple):
    """The images, the keys of their content and pixels, and each channel's mean and mean square."""

    images: StoredImages
    keys: Keys
    moments: NDArray[Any]
    faults: dict[int, str]
    pixel_range: PixelRange | None
    notes: list[str]


def cache_dir() -> Path:
    """Return where decoded images go, and downloads unless ``data-dir`` is set."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedflower"


def private_folder(name: str) -> Path:
    """Return the folder in the cache for one kind of thing that is made from users' images."""
    files.make_folder(folder := cache_dir() / name)
    folder.chmod(files.PRIVATE_FOLDER)  # an earlier release may have made it
    return folder


def cached(source: Path, options: object, decoder: Decoder) -> Decoded:
    """Return the decoded images of ``source``, decoding only the files that have changed."""
    identities = [identity_of(file, source) for file in decoder.files()]
    try:
        home = private_folder("images") / digest([VERSION, str(source.resolve()), options])
        files.make_folder(home)
        with files.locked(home):
            home.touch()
            folder = home / digest(identities)
            with contextlib.suppress(*UNREADABLE):
                if not any(map(decoder.is_readable, (decoded := _load(folder)).faults)):
                    return decoded
            earlier = _earlier(_entries(home), identities)
            for old in _entries(home):  # its images stay readable through the open file
                shutil.rmtree(old, ignore_errors=True)
            with files.building(folder) as aside:
                _write(aside / "identities.json", identities)
                _record_source(aside, source, decoder.files())
                files.make_folder(scratch := aside / "scratch")
                _store(aside, source, decoder.decoding(scratch, earlier))
                shutil.rmtree(scratch, ignore_errors=True)
            return _load(folder)
    except OSError as error:
        raise InputError(
            f"cannot write the image cache in {cache_dir()} ({error.strerror}). Free some space, "
            "or set XDG_CACHE_HOME to another folder."
        ) from None


@contextlib.contextmanager
def swept_afterwards() -> Iterator[None]:
    """After the block, delete what holds an image that has gone, or has long been unused."""
    try:
        yield
    finally:
        for entry in (e for name in ("images", "features", "plug-ins") for e in _within(name)):
            with contextlib.suppress(OSError, InputError):  # another process is using it
                if time.time() - entry.stat().st_mtime > KEPT_SECONDS:
                    files.remove(entry)
                elif entry.parent.name == "images" and _entries(entry):
                    with files.locked(entry, wait=False):
                        _drop_orphans(entry)


def _within(name: str) -> list[Path]:
    with contextlib.suppress(OSError):
        return list((cache_dir() / name).iterdir())
    return []


def _entries(home: Path) -> list[Path]:
    return [each for each in home.iterdir() if each.is_dir()]


def _record_source(folder: Path, source: Path, paths: Sequence[Path]) -> None:
    """Record the files, and their folders' dates, which show cheaply that none has gone."""
    parents = {parent.absolute() for parent in {path.parent for path in paths}}
    dates = {str(parent): _date_of(parent) for parent in parents}
    _write(folder / "source.json", [str(source.absolute()), dates])
    _write(folder / "files.json", [str(path.absolute()) for path in paths])


def _drop_orphans(home: Path) -> None:
    for folder in _entries(home):
        with contextlib.suppress(*UNREADABLE):
            source, dates = _read(folder / "source.json")
            if all(_date_of(parent) == date for parent, date in dates.items()):
                continue
            if all(map(os.path.exists, _read(folder / "files.json"))):
                continue
            if not Path(source).exists():
                _drop_features(folder)
        shutil.rmtree(folder)


def _drop_features(gone: Path) -> None:
    """Keep only the features of other entries' images. Features do not name their source."""
    others = (each for each in cache_dir().glob("images/*/*/keys.npy") if each.parent != gone)
    kept: set[int] = set()
    for keys in others:
        with contextlib.suppress(*UNREADABLE):
            kept.update(np.load(keys)[:, 1].tolist())
    for file in _within("features"):
        if file.suffix == ".sqlite" and not (kept and _pruned(file, kept)):
            files.remove(file)


def _pruned(file: Path, kept: set[int]) -> bool:
    """Delete the other images' rows from a file of ``learning/features.py``, if that works."""
    with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(file)) as table:
        table.create_function("is_kept", 1, lambda image: int.from_bytes(image[:8]) in kept)
        table.execute("PRAGMA secure_delete = ON")
        with table:
            table.execute("DELETE FROM features WHERE NOT is_kept(image)")
        return True
    return False


def _date_of(folder: str | Path) -> int | None:
    with contextlib.suppress(OSError):
        return Path(folder).stat().st_ctime_ns
    return None


def _earlier(folders: list[Path], identities: list[str]) -> Earlier:
    """Return what finds an unchanged file's pixels in the entry that is being replaced."""
    for folder in folders:
        with contextlib.suppress(*UNREADABLE):
            old, listed = _load(folder), _read(folder / "identities.json")
            rows = {each: row for row, each in enumerate(listed) if row not in old.faults}
            return functools.partial(_kept, old, [rows.get(each) for each in identities])
    return lambda *_: None


def _kept(
    old: Decoded, rows: list[int | None], row: int, shape: Shape, pixel_range: PixelRange | None
) -> Picture | None:
    old_row = rows[row]
    if old_row is None or (old.images.shape[1:], old.pixel_range) != (shape, pixel_range):
        return None
    return Picture(old.images[old_row], int(old.keys[old_row, 0]))


def _load(folder: Path) -> Decoded:
    shape, faults, pixel_range, notes = _read(folder / "about.json")
    return Decoded(
        StoredImages.open(folder / "images.bytes", tuple(shape)),
        np.load(folder / "keys.npy"),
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
    keys, moments, faults = np.zeros((count, 2), np.uint64), np.zeros((count, 2, shape[0])), []
    # Written through a file, since a full disk under a memory map kills the process.
    with files.writing(folder / "images.bytes") as file:
        for row, picture in enumerate(decoding.images):
            if isinstance(picture, InputError):
                faults.append((row, str(picture)))
                picture = Picture(np.zeros(shape, np.uint8), 0)
            file.write(content := picture.pixels.tobytes())
            keys[row] = np.array([picture.key, key_of(content)], np.uint64)
            values = np.frombuffer(content, np.uint8).reshape(shape[0], -1) / 255
            moments[row] = values.sum(axis=1), np.square(values).sum(axis=1)
    for name, array in (("keys", keys), ("moments", moments / (shape[1] * shape[2]))):
        with files.writing(folder / f"{name}.npy") as file:
            np.save(file, array)
    _write(folder / "about.json", [(count, *shape), faults, decoding.pixel_range, decoding.notes])


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _write(path: Path, value: object) -> None:
    files.replace(path, json.dumps(value).encode())

"""Decoded images, kept in one memory-mapped file that every worker shares."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np

from fedflower.data.dataset import Images, Shape
from fedflower.errors import InputError, setting_error

VERSION = 1  # raise it when decoding changes, so that older caches are not used
MAX_BYTES = 16 * 2**30

# Called on a miss: how many images there are, their shape, and the images one by one.
Decoder = Callable[[], tuple[int, Shape, Iterable[Images]]]


class Decoded(NamedTuple):
    """Images, with each channel's mean and spread over the first ``training`` of them."""

    images: Images
    mean: tuple[float, ...]
    std: tuple[float, ...]


def cache_dir() -> Path:
    """Return where decoded images go, and downloads unless ``data-dir`` is set."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedflower"


def cached(
    source: Path, options: object, files: Iterable[Path], training: int, decode: Decoder
) -> Decoded:
    """Return the decoded images of ``source``, decoding only if one of its files has changed."""
    home = cache_dir() / "images" / _digest([VERSION, str(source.resolve()), options])
    state = _digest([training, *(_identity(file, source) for file in files)])
    try:
        home.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(home / "lock"):
            try:
                return _load(home / state)
            except (OSError, ValueError, EOFError):  # absent, outdated or damaged
                for old in filter(Path.is_dir, list(home.iterdir())):
                    shutil.rmtree(old)
                _store(home / state, source, training, decode)
                return _load(home / state)
    except OSError as error:
        raise InputError(
            f"cannot write the image cache {home} ({error.strerror}). Free some space, or set "
            "XDG_CACHE_HOME to another folder."
        ) from None


def _identity(file: Path, source: Path) -> list[object]:
    try:
        stat = file.stat()
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}.") from None
    # The change time also catches a file replaced by one of the same size and date.
    return [str(file).removeprefix(str(source)), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def _load(folder: Path) -> Decoded:
    shape, mean, std = json.loads((folder / "about.json").read_bytes())
    images = np.memmap(folder / "images.bytes", np.uint8, "r", shape=tuple(shape))
    return Decoded(np.asarray(images), tuple(mean), tuple(std))


def _store(folder: Path, source: Path, training: int, decode: Decoder) -> None:
    count, shape, images = decode()
    if (size := count * shape[0] * shape[1] * shape[2]) > MAX_BYTES:
        advice = (
            f"decoded, it would take {size / 2**30:.0f} GiB; the limit is {MAX_BYTES >> 30} GiB."
        )
        raise setting_error(
            "dataset", str(source), f"{advice} Lower image-size, or use fewer images."
        )
    folder.mkdir()
    sums = np.zeros((2, shape[0]))
    try:
        # Written through a file, since a full disk under a memory map kills the process.
        with (folder / "images.bytes").open("wb") as file:
            for number, image in enumerate(images):
                file.write(image.tobytes())
                if number < training:
                    values = image.reshape(shape[0], -1) / 255
                    sums += values.mean(axis=1), np.square(values).mean(axis=1)
            file.flush()
            os.fsync(file.fileno())
        mean, square = sums / max(training, 1)
        std = np.sqrt(np.maximum(square - mean**2, 1e-4))
        about = [(count, *shape), mean.round(4).tolist(), std.round(4).tolist()]
        (folder / "about.json").write_text(json.dumps(about))  # last: it marks the rest as whole
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise

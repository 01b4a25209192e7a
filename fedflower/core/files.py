"""Writing files: private to the user, whole or not at all, and by one process at a time."""

import contextlib
import hashlib
import itertools
import json
import math
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import filelock

from fedflower.errors import InputError, plain

Record = dict[str, Any]
PARTIAL = ".partial"
LOCK = ".lock"
UNREADABLE_NPZ = OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile
PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
FORMULA_SIGNS = ("=", "+", "-", "@")


def absolute(path: str | Path) -> Path:
    """Return a user's path from the root. A ``~`` that names no known user stays as it is."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111


def state_dir() -> Path:
    """Return where a client keeps its ledgers. No cache may hold them, since that gets deleted."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "fedflower"


def make_folder(path: Path, *, exist_ok: bool = True) -> None:
    """Make a private folder, and any that are missing above it. An existing one keeps its mode."""
    for above in reversed(path.parents):
        if not above.exists():
            above.mkdir(PRIVATE_FOLDER, exist_ok=True)
    path.mkdir(PRIVATE_FOLDER, exist_ok=exist_ok)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a private file that replaces ``path`` in one step, unless the block raises.

    A symbolic link is followed, so that it stays a link.
    """
    target = Path(os.path.realpath(path))
    with _naming(path):
        descriptor, partial = tempfile.mkstemp(PARTIAL, ".", target.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                yield file
                sync(file)
            Path(partial).replace(target)
        finally:
            Path(partial).unlink(missing_ok=True)


def sync(file: IO[bytes]) -> None:
    """Get what was written onto the disk."""
    file.flush()
    os.fsync(file.fileno())


def replace(path: Path, content: bytes) -> None:
    """Put ``content`` at ``path`` in one step, as a private file."""
    with writing(path) as file:
        file.write(content)


def append(path: Path, content: bytes) -> None:
    """Add all of ``content`` to the end of a private file, or none of it."""
    with _naming(path), open(path, "ab", buffering=0, opener=open_private) as file:
        end = file.tell()
        try:
            while content:
                content = content[file.write(content) :]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(end)
            raise


def checksum_file(path: Path) -> Path:
    """Return the hidden file that has the checksum of an output, by which an edit shows."""
    return path.with_name(f".{path.name}.sha256")


def checksum_of(content: bytes) -> bytes:
    """Return what that file holds."""
    return hashlib.sha256(content).hexdigest().encode()


def is_replaceable(path: Path) -> bool:
    """Tell whether a file is absent or empty, or fedflower wrote it and nobody has edited it."""
    with contextlib.suppress(OSError):
        if not path.exists() or (path.is_file() and not path.stat().st_size):
            return True
        recorded = checksum_file(path).read_bytes()
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest().encode() == recorded
    return False


def free_name(path: Path) -> Path:
    """Return where an output goes: under its name, or past any edited ones as NAME-2."""
    others = (path.with_stem(f"{path.stem}-{k}") for k in itertools.count(2))
    return next(filter(is_replaceable, itertools.chain([path], others)))


def open_private(path: str, flags: int) -> int:
    """Open a file that is private if it is new. This is an ``opener`` for the built-in ``open``."""
    return os.open(path, flags, PRIVATE_FILE)


@contextlib.contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Yield a private folder that takes the name ``folder`` in one step, unless the block raises.

    ``folder`` must be missing or empty.
    """
    make_folder(folder.parent)
    with _naming(folder):
        partial = Path(tempfile.mkdtemp(PARTIAL, ".", folder.parent))
        try:
            yield partial
            partial.replace(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def remove_partials(folder: Path) -> None:
    """Delete what killed writers left in a folder. The caller must hold the folder's lock."""
    for partial in folder.glob(f".*{PARTIAL}"):
        remove(partial)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is still there."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold a folder's lock, to read and change its files. It is freed if the process dies.

    Without ``wait``, a lock that is taken is an ``InputError``. The lock is not re-entrant.
    """
    lock = filelock.FileLock(folder / LOCK, mode=PRIVATE_FILE, thread_local=False)
    try:
        held = lock.acquire(blocking=wait)
    except filelock.Timeout:
        raise InputError(f"{folder} is in use by another fedflower process.") from None
    except OSError as error:
        raise InputError(f"cannot write to {folder} ({error.strerror}).") from None
    with held:
        yield


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Name ``path`` in a system error that names no file, or only a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno is None or (error.filename and PARTIAL not in str(error.filename)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None


def to_json(record: Record, indent: int | None = None) -> bytes:
    """Return strict JSON with a final newline. NaN and infinity become null."""
    return (json.dumps(finite(record), indent=indent, allow_nan=False) + "\n").encode()


def read_lines(path: Path) -> list[Record]:
    """Return the records of a JSON-lines file, leaving out those without a ``round``."""
    if not path.exists():
        return []
    records = []
    for line in path.read_bytes().splitlines():
        try:
            record = json.loads(line)
        except ValueError:  # cut short by a crash
            continue
        if isinstance(record, dict) and "round" in record:
            records.append(record)
    return records


def finite(value: Any) -> Any:
    """Return a value as JSON holds it: with lists for tuples, and ``None`` for NaN and infinity."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_text(value: object) -> object:
    """Keep a spreadsheet from running text as a formula. Any other value stays as it is."""
    if not isinstance(value, str):
        return value
    return f"'{plain(value)}" if value.lstrip().startswith(FORMULA_SIGNS) else plain(value)


def from_text(cell: str) -> str:
    """Undo ``as_text``, so that a table that fedflower wrote can be read again."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(FORMULA_SIGNS) else cell

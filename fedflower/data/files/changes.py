"""Noticing that a user's files have changed, without reading them."""

import contextlib
import hashlib
import json
from pathlib import Path

from fedflower.core.files import absolute
from fedflower.core.specs import tables_of
from fedflower.data.files.walk import contents_of
from fedflower.errors import InputError


def identity_of(file: Path, source: Path) -> str:
    """Return a digest of a file's name under ``source``, its size and its dates."""
    facts: list[object] = [str(file).removeprefix(str(source))]
    with contextlib.suppress(OSError):  # decoding says why
        stat = file.stat()
        # The change time also catches a file replaced by one of the same size and date, and the
        # inode one that has swapped names with such a file, as when folders are renamed.
        facts += stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return digest(facts)


def state_of(data: str, labels: str) -> frozenset[str]:
    """Return the identity of each image in a folder or of an ``.npz``, and of each table."""
    if not data:
        return frozenset()
    root, files = absolute(data), [absolute(table) for table in tables_of(labels)[0] if table]
    with contextlib.suppress(InputError):  # loading says why
        files += [path for path, _ in contents_of(root).images] if root.is_dir() else [root]
    return frozenset(identity_of(file, root) for file in files)


def digest(value: object) -> str:
    """Return a short digest of plain values."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]

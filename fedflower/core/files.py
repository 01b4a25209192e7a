"""Writing files so that a crash leaves the old content or the new, never a mixture."""

import json
import math
import os
from pathlib import Path
from typing import Any

Record = dict[str, Any]
PARTIAL = ".partial"


def absolute(path: str | Path) -> Path:
    """Return a user's path from the root. A ``~`` that names no known user stays as it is."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111


def replace(path: Path, content: bytes) -> None:
    """Put ``content`` at ``path`` in one step."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        _write(partial, "wb", content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def append(path: Path, content: bytes) -> None:
    """Add ``content`` to the end of a file."""
    _write(path, "ab", content)


def to_json(record: Record, indent: int | None = None) -> bytes:
    """Return strict JSON with a final newline. NaN and infinity become null."""
    return (json.dumps(finite(record), indent=indent, allow_nan=False) + "\n").encode()


def read_lines(path: Path) -> list[Record]:
    """Return the records of a JSON-lines file, without any line that is no round's."""
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            record = json.loads(line)
        except ValueError:  # cut short by a crash
            continue
        if isinstance(record, dict) and "round" in record:
            records.append(record)
    return records


def _write(path: Path, mode: str, content: bytes) -> None:
    try:
        with path.open(mode) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:  # a failed write does not name its file
        raise OSError(error.errno, error.strerror, str(path)) from None


def finite(value: Any) -> Any:
    """Return a value as JSON holds it: with lists for tuples, and ``None`` for NaN and infinity."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

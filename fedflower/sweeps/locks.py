"""Keeping a sweep apart from other processes. The system frees the lock of one that dies."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from fedflower.core.files import LOCK
from fedflower.errors import InputError


@contextlib.contextmanager
def sweep_lock(out: Path) -> Iterator[None]:
    """Have a sweep's folder to this process alone, or raise ``InputError`` at once."""
    try:
        held = filelock.FileLock(out / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(
            f"{out} is in use by another sweep or run. Wait for it to end, or choose another --out."
        ) from None
    with held:
        yield


def in_use(folder: Path) -> bool:
    """Tell whether a process is writing a run folder."""
    if not (folder / LOCK).exists():
        return False
    try:
        with filelock.FileLock(folder / LOCK).acquire(blocking=False):
            return False
    except OSError as error:  # for any other fault, the cell's own process names the cause
        return isinstance(error, filelock.Timeout)

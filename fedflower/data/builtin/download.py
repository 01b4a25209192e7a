"""A named data set's files: reporting a damaged one, and downloading them with torchvision."""

import contextlib
import filecmp
import logging
import shutil
import socket
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TypeVar

import filelock

from fedflower.core.files import PARTIAL
from fedflower.errors import InputError

STALL_SECONDS = 30

T = TypeVar("T")
log = logging.getLogger("fedflower")


class MissingFilesError(InputError):
    """Files of a data set are absent. The text is their names."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any error in reading a data set's file into an ``InputError`` that names the file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each format's reader has its own errors
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).split("\n")[0]
        with contextlib.suppress(OSError), path.open("rb") as file:
            if file.read(64).lstrip().startswith(b"<"):
                cause = "it is a web page, as a failed download leaves"
        raise InputError(
            f"{path} cannot be read: {cause.rstrip('.:')}. Put a good copy in {path.parent}."
        ) from None


def read_or_download(
    read: Callable[[], T],
    torchvision_name: str,
    data_dir: Path,
    needed: Collection[str],
    **options: str,
) -> T:
    """Return what ``read`` finds in torchvision's layout. If it fails, download the set.

    ``needed`` names the files that make up the set. ``options`` go to torchvision.
    """
    try:
        return read()  # without the lock, so that data-dir may be read-only
    except InputError as error:
        problem = error
    aside = data_dir / f".{torchvision_name}{PARTIAL}"
    try:
        with _locked(data_dir / f".{torchvision_name}.lock", torchvision_name):
            with contextlib.suppress(InputError):
                return read()  # another process has downloaded it meanwhile
            with _scratch_folder(aside):
                _download(torchvision_name, aside, options)
                _install(aside, data_dir, needed)
    except InputError:
        raise
    except Exception as error:  # urllib, http, tarfile and torchvision each raise their own
        raise _failure(data_dir, problem, error) from error
    try:
        return read()
    except MissingFilesError as error:
        raise _failure(data_dir, error, ValueError("it brought other files")) from None


def _locked(path: Path, torchvision_name: str) -> contextlib.AbstractContextManager[object]:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path)
    try:
        return lock.acquire(blocking=False)
    except filelock.Timeout:
        log.warning("Waiting for another process to download %s.", torchvision_name)
        return lock.acquire()


@contextlib.contextmanager
def _scratch_folder(path: Path) -> Iterator[None]:
    shutil.rmtree(path, ignore_errors=True)  # of a process that was killed
    path.mkdir()
    try:
        yield
    finally:
        shutil.rmtree(path, ignore_errors=True)


def _download(torchvision_name: str, folder: Path, options: dict[str, str]) -> None:
    import torchvision  # seconds to import, and needed for nothing else

    previous = socket.getdefaulttimeout()
    socket.setdefaulttimeout(STALL_SECONDS)  # torchvision would wait for ever
    try:
        getattr(torchvision.datasets, torchvision_name)(folder, download=True, **options)
    finally:
        socket.setdefaulttimeout(previous)


def _install(aside: Path, data_dir: Path, needed: Collection[str]) -> None:
    """Move each file into its place, unless a different file is there."""
    moves = []
    for new in sorted(path for path in aside.rglob("*") if path.is_file()):
        target = data_dir / new.relative_to(aside)
        if not target.exists() or filecmp.cmp(target, new, shallow=False):
            moves.append((new, target))
        elif target.name in needed:  # the set would be a mixture of two sources
            raise InputError(
                f"the data set in {target.parent} is incomplete or damaged. Its {target.name} "
                "differs from the published file, so the download has replaced nothing. Mend "
                "that copy, or move it away to have the set downloaded."
            )
    for new, target in moves:
        target.parent.mkdir(parents=True, exist_ok=True)
        beside = target.with_name(f".{target.name}{PARTIAL}")
        shutil.move(new, beside)  # this copies, where a link leads to another disk
        beside.replace(target)


def _failure(data_dir: Path, problem: InputError, error: Exception) -> InputError:
    cause = (str(error).strip().splitlines() or [type(error).__name__])[-1].strip()
    if not isinstance(problem, MissingFilesError):
        return InputError(f"{problem} A new download failed ({cause}).")
    return InputError(
        f"data-dir = {str(data_dir)!r} lacks {problem}, and the download failed ({cause}). "
        "Put a good copy in that folder, or set data-dir to one that has it."
    )

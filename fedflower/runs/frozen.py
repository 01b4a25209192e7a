"""``frozen.safetensors``: the tensors that a run never trains, which its checkpoints leave out."""

import contextlib
import itertools
from collections.abc import Callable
from pathlib import Path

import safetensors
import safetensors.numpy

from fedflower.core import files
from fedflower.core.memo import remembered
from fedflower.errors import InputError
from fedflower.runs.checkpoints import Arrays, Checkpoint, model_checksum
from fedflower.runs.contents import FROZEN


def write_frozen(folder: Path, digest: str, arrays: Callable[[], Arrays], *, share: bool) -> None:
    """Give a run its file, as a hard link if the run that it is the baseline of has the same.

    With ``share``, the runs beside it may provide the file too.
    """
    path = folder / FROZEN
    if _holds(path, digest):
        return
    beside = folder.parent.glob(f"*/{FROZEN}") if share else ()
    for other in itertools.chain([folder.parent / FROZEN], beside):
        with contextlib.suppress(OSError):  # such as a file system without links
            if other.lstat().st_uid == folder.stat().st_uid and _holds(other, digest):
                path.hardlink_to(other.resolve())
                return
    files.replace(path, safetensors.numpy.save(arrays(), {"sha256": digest}))


def whole_model(folder: Path, checkpoint: Checkpoint) -> Arrays:
    """Return a checkpoint's model together with its frozen part."""
    if not checkpoint.frozen:
        return checkpoint.model
    with contextlib.suppress(OSError, safetensors.SafetensorError):
        frozen = safetensors.numpy.load_file(folder / FROZEN)
        if model_checksum(frozen) == checkpoint.frozen:
            return frozen | checkpoint.model
    raise InputError(f"{folder / FROZEN} is absent or damaged; a resume writes it anew.")


def _holds(path: Path, digest: str) -> bool:
    with contextlib.suppress(OSError, safetensors.SafetensorError):
        with safetensors.safe_open(path, "numpy") as file:
            if file.metadata() != {"sha256": digest}:
                return False
        stat = path.stat()
        return digest == remembered(
            "frozen file",
            (stat.st_dev, stat.st_ino, stat.st_mtime_ns),
            lambda: model_checksum(safetensors.numpy.load_file(path)),
        )
    return False

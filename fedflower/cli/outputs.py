"""What commands put out: the file that ``--out`` names, which replaces no user's work.

Beside each such file lies a hidden one with its checksum. A file is replaced only if it still has
that checksum, so that fedflower wrote all of it and nobody has edited it since.
"""

import contextlib
import hashlib
from pathlib import Path

import click

from fedflower.core import files
from fedflower.errors import plain, setting_error


def output_path(out: str, *suffixes: str) -> Path:
    """Return the path, if it has one of these endings and may be written. Call this first."""
    path = files.absolute(out)
    if path.suffix.lower() not in suffixes:
        raise setting_error("out", out, f"give a file that ends in {suffixes[0]}.")
    _require_replaceable(path)
    return path


def write_output(path: Path, content: bytes, *, in_run_folder: bool = False) -> None:
    """Write the file in one step, with any folders above it.

    A file with its usual name ``in_run_folder`` belongs to the run, and is always replaced.
    """
    try:
        files.make_folder(path.parent)
        if in_run_folder:
            files.replace(path, content)
            return
        _require_replaceable(path)  # again, as the user may have saved it in the meantime
        files.replace(path, content)
    except OSError as error:
        raise setting_error("out", str(path), f"cannot write it ({error.strerror}).") from None
    with contextlib.suppress(OSError):  # without its checksum, the file is only safer
        files.replace(files.checksum_file(path), files.checksum_of(content))


def is_recorded(path: Path) -> bool:
    """Tell whether a file has a checksum, by which an edit would show."""
    return files.checksum_file(path).exists()


def set_aside(path: Path) -> None:
    """Rename a file that has no checksum, since nothing tells whether it was edited."""
    if path.is_file() and not is_recorded(path):
        digest = hashlib.sha256(path.read_bytes()).hexdigest()[:8]
        kept = path.replace(path.with_stem(f"{path.stem}-earlier-{digest}"))
        click.echo(f"The earlier {path.name} is kept as {kept.name}")


def _require_replaceable(path: Path) -> None:
    if not files.is_replaceable(path):
        advice = "this file exists, and may hold your own work. Choose another name, or delete it."
        raise setting_error("out", str(path), advice)


def warn(text: str) -> None:
    """Print a warning to standard error."""
    click.echo(f"Warning: {plain(text)}", err=True)

"""The file that a command's ``--out`` names."""

from pathlib import Path

from fedflower.core import files
from fedflower.errors import setting_error


def output_path(out: str, *suffixes: str) -> Path:
    """Return the path, if it has one of these endings."""
    if (path := files.absolute(out)).suffix.lower() not in suffixes:
        raise setting_error("out", out, f"give a file that ends in {suffixes[0]}.")
    return path


def write_output(path: Path, content: bytes) -> None:
    """Write the file in one step, with any folders above it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.replace(path, content)
    except OSError as error:
        raise setting_error("out", str(path), f"cannot write it ({error.strerror}).") from None

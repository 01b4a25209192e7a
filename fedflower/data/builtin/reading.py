"""Reporting a named data set's file that is missing or damaged."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from fedflower.errors import InputError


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
        if is_web_page(path):
            cause = "it is a web page, as a failed download leaves"
        raise InputError(
            f"{path} cannot be read: {cause.rstrip('.:')}. Put a good copy in {path.parent}."
        ) from None


def is_web_page(path: Path) -> bool:
    """Tell whether a file begins like HTML, as a proxy's or a server's error page does."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(64).lstrip().startswith(b"<")
    return False

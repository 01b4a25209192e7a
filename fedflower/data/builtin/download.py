"""Downloading a named data set with torchvision, and reporting a damaged copy."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path

from fedflower.errors import InputError

STALL_SECONDS = 30


def download(torchvision_name: str, data_dir: Path, missing: str, **options: str) -> None:
    """Download a data set into ``data_dir``; ``missing`` names the files for the error."""
    import torchvision  # seconds to import, and needed for nothing else

    previous = socket.getdefaulttimeout()
    socket.setdefaulttimeout(STALL_SECONDS)  # torchvision would wait for ever
    try:
        getattr(torchvision.datasets, torchvision_name)(data_dir, download=True, **options)
    except Exception as error:  # urllib, http, tarfile and torchvision each raise their own
        cause = str(error).strip().splitlines()[-1:] or [type(error).__name__]
        raise InputError(
            f"data-dir = {str(data_dir)!r} lacks {missing}, and the download failed "
            f"({cause[0].strip()}). Put a good copy in that folder, or set data-dir to one that "
            "has it."
        ) from error
    finally:
        socket.setdefaulttimeout(previous)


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

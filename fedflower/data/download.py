"""Fetching a named data set with torchvision."""

import socket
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
    except (
        Exception
    ) as error:  # urllib, http, tarfile, zipfile and torchvision each raise their own
        cause = str(error).strip().splitlines()[-1:] or [type(error).__name__]
        raise InputError(
            f"data-dir = {str(data_dir)!r} lacks {missing}, and the download failed "
            f"({cause[0].strip()}). Put a good copy in that folder, or set data-dir to one that "
            "has it."
        ) from error
    finally:
        socket.setdefaulttimeout(previous)

"""Every use of Flower's and Ray's private parts. The architecture page lists them."""

import contextlib
from collections.abc import Iterator

# At Ray's usual 15, any other busy process on the machine starves the clients.
WORKER_NICENESS = {"RAY_worker_niceness": "0"}


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace an attribute, which must exist, within the block."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)

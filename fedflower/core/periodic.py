"""Work that a thread of its own repeats in the background."""

import contextlib
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def repeated(work: Callable[[], float], name: str) -> Iterator[None]:
    """Call ``work`` until the context ends. It returns the seconds to wait before the next call."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(work()):
            pass

    thread = threading.Thread(target=repeat, name=f"fedflower-{name}", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()

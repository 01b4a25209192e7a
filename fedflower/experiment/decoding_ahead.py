"""Decoding a folder into the image cache on another core, while this process imports torch.

Both take seconds and hold Python's lock, so a thread would gain nothing.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator

from fedflower.config.settings import Settings
from fedflower.core.specs import name_of


@contextlib.contextmanager
def decoding_ahead(settings: Settings) -> Iterator[None]:
    """Decode during a block, which loads the data as usual and so waits for the cache's lock."""
    is_folder = settings.has_user_data and os.path.isdir(settings.dataset)  # noqa: PTH112
    model_sets_size = settings.init or (
        name_of(settings.model) == "timm" and not settings.image_size
    )
    if model_sets_size or not (is_folder and _can_fork()):
        yield
        return
    child = multiprocessing.get_context("fork").Process(target=_decode, args=(settings,))
    child.start()
    try:
        yield
    finally:
        child.terminate()
        child.join()


def _can_fork() -> bool:
    has_threads = threading.active_count() > 1 or "torch" in sys.modules
    return sys.platform == "linux" and not (has_threads or multiprocessing.current_process().daemon)


def _decode(settings: Settings) -> None:
    with contextlib.suppress(BaseException):  # the run meets any error itself, and reports it
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no half entry is left
        from fedflower.experiment.allocation import simulated_data

        simulated_data(settings)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

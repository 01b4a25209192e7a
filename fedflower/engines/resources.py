"""How many clients train at once, and on what."""

import math
import os

from fedflower.settings import Settings

MAX_DEFAULT_WORKERS = 8  # each holds its own copy of torch, and on a GPU its own context


def workers_for(settings: Settings) -> int:
    """Return the number of workers: as set, or else as many as the cores allow."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    usual = min(max(1, cores // settings.threads), MAX_DEFAULT_WORKERS)
    return min(settings.workers or usual, settings.clients)


def gpu_share(workers: int, gpus: int) -> float:
    """Return the part of a GPU that each worker reserves; Ray cannot split one across two."""
    if not gpus:
        return 0.0
    return math.floor(1e4 / math.ceil(workers / gpus)) / 1e4  # Ray counts in steps of 0.0001

"""How many clients train at once, and on what."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Machine(NamedTuple):
    """Whole CPUs and GPUs."""

    cpus: int
    gpus: int


class Request(NamedTuple):
    """A Ray cluster, and what each worker needs of it. ``device`` is the setting."""

    address: str
    threads: int = 1
    device: str = "cpu"


def gpu_share(workers: int, gpus: int) -> float:
    """Return the part of a GPU that each worker reserves; Ray cannot split one across two."""
    if not gpus:
        return 0.0
    return math.floor(1e4 / math.ceil(workers / gpus)) / 1e4  # Ray counts in steps of 0.0001


def places(
    workers: int, threads: int, machines: Sequence[Machine], free: Machine, *, on_gpus: bool
) -> tuple[int, float]:
    """Return how many of the workers fit on a cluster, and the share of a GPU that each gets.

    A worker's CPUs and GPU lie on one machine, and ``free`` is what other jobs leave in all.
    """
    count = min(workers, free.cpus // threads)
    if not on_gpus:
        return min(count, sum(machine.cpus // threads for machine in machines)), 0.0
    if not (count and free.gpus):
        return 0, 0.0
    to_a_gpu = math.ceil(count / free.gpus)
    fit = sum(min(machine.cpus // threads, machine.gpus * to_a_gpu) for machine in machines)
    return min(count, fit), gpu_share(count, free.gpus)

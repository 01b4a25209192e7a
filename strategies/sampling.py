"""Keyed random streams, and the sampling of clients."""

import math
import zlib
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

T = TypeVar("T")


def stream(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """Return the random stream for one purpose at one position of a run."""
    key = (zlib.crc32(purpose.encode()), *position)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def sample_sizes(pools: Sequence[int], fraction: float, least: int = 1) -> list[int]:
    """Return max(1, floor(fraction * n)) for each pool of n clients, where 0.29 of 100 is 29.

    Until the total is ``least``, the pool with the smallest sampled share gives one more.
    """
    sizes = [max(1, math.floor(fraction * pool + 1e-9)) for pool in pools]
    for _ in range(min(least, sum(pools)) - sum(sizes)):
        sizes[int(np.argmin(np.divide(sizes, pools)))] += 1
    return sizes


def sample(clients: Sequence[T], size: int, rng: np.random.Generator) -> list[T]:
    """Sample uniformly, without replacement, in random order."""
    return [clients[k] for k in rng.choice(len(clients), size, replace=False)]

"""Random streams that depend on a key alone, never on what was drawn before."""

import zlib

import numpy as np


def stream(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """Return the stream for one purpose at one position: (round, edge round, party)."""
    key = (zlib.crc32(purpose.encode()), *position)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))

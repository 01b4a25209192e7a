"""Random streams that depend on a key alone, never on what was drawn before."""

import contextlib
import random
import sys
import zlib
from collections.abc import Iterator

import numpy as np


def stream(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """Return the stream for one purpose at one position: (round, edge round, client)."""
    key = (zlib.crc32(purpose.encode()), *position)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


@contextlib.contextmanager
def seeded_globals(rng: np.random.Generator) -> Iterator[None]:
    """Seed the global generators for a plug-in's sake, without drawing from ``rng``."""
    seed = int(rng.spawn(1)[0].integers(2**32))
    before = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])  # noqa: NPY002

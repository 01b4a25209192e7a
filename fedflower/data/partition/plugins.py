"""A partition from a plug-in."""

from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from fedflower.core.plugins import Plugin, load
from fedflower.core.seeds import seeded_globals
from fedflower.data.dataset import Indices, Labels


def partition_plugin(
    key: str, spec: str, labels: Labels, clients: int, rng: Generator
) -> list[Indices]:
    """Call a partition's plug-in, and check that it gives each client samples of its own."""
    plugin = load(key, spec)
    partition = plugin.bound(("labels", "clients", "rng"))
    with seeded_globals(rng), plugin.wrap_errors():
        held = [np.asarray(each) for each in partition(labels.copy(), clients, rng)]
    _check_partition(plugin, held, len(labels), clients, may_be_empty=key != "partition")
    return [each.astype(np.int64) for each in held]


def _check_partition(
    plugin: Plugin, held: list[NDArray[Any]], samples: int, clients: int, may_be_empty: bool
) -> None:
    if len(held) != clients:
        raise plugin.refusal(f"it returned {len(held)} lists of positions for {clients} clients.")
    for client, each in enumerate(held):
        if each.ndim != 1 or (each.size and each.dtype.kind not in "iu"):
            found = f"{each.dtype} of shape {each.shape}"
            raise plugin.refusal(f"client {client} got {found}, not a list of positions.")
        if not (each.size or may_be_empty):
            raise plugin.refusal(f"it left client {client} without a sample.")
    everything = np.concatenate(held)
    if everything.size and not 0 <= everything.min() <= everything.max() < samples:
        raise plugin.refusal(f"its positions must be from 0 to {samples - 1}.")
    if len(np.unique(everything)) < len(everything):
        raise plugin.refusal("it uses a sample twice.")

"""Waiting for nodes, and finding the topology on a Grid."""

import time
from collections.abc import Callable

from flwr.serverapp import Grid

from ..errors import RoundError
from ..messaging import managed
from ..topology import Topology
from .options import Options

POLL_SECONDS, START_SECONDS = 0.1, 30.0


def wait_for_nodes(grid: Grid, enough: Callable[[set[int]], bool], seconds: float) -> set[int]:
    """Return the connected nodes as soon as they are enough, or when the time is up."""
    end = time.monotonic() + seconds
    while not enough(nodes := set(grid.get_node_ids())) and time.monotonic() < end:
        time.sleep(POLL_SECONDS)
    return nodes


def wait_for_topology(grid: Grid, topology: Topology, timeout: float) -> None:
    """Give known nodes time to connect. One that stays away is dropped by name in each round."""
    if not topology.is_live:
        wait_for_nodes(grid, set(topology.node_ids).issubset, min(timeout, START_SECONDS))


def connected(grid: Grid, least: int, options: Options, timeout: float) -> list[int]:
    """Wait for the nodes that the options ask for, or else for ``least`` and no new arrival."""
    evaluating = options.min_evaluate_nodes if options.fraction_evaluate else 0
    asked = max(options.min_train_nodes, evaluating, options.min_available_nodes or 0)
    wanted, previous = max(least, asked), set[int]()

    def enough(nodes: set[int]) -> bool:
        nonlocal previous
        settled, previous = nodes == previous, nodes
        return len(nodes) >= wanted and (settled or bool(options.min_available_nodes))

    seconds = timeout if options.min_available_nodes or asked > 1 else min(timeout, START_SECONDS)
    nodes = wait_for_nodes(grid, enough, seconds)
    if len(nodes) < wanted:
        raise RoundError(f"{len(nodes)} nodes connected in {seconds:g} s; {wanted} are needed")
    return managed(grid).nodes_in_order(nodes)

"""Waiting for nodes, and checking that those who came are enough for the rules."""

import time
from collections.abc import Callable, Iterable

from flwr.serverapp import Grid

from .errors import RoundError
from .rules import name_of
from .tier import TooFew
from .tier_rule import AnyRule, min_updates

POLL_SECONDS, START_SECONDS = 0.1, 30.0


def wait_for_nodes(grid: Grid, enough: Callable[[set[int]], bool], seconds: float) -> set[int]:
    """Return the connected nodes as soon as they are enough, or when the time is up."""
    end = time.monotonic() + seconds
    while not enough(nodes := set(grid.get_node_ids())) and time.monotonic() < end:
        time.sleep(POLL_SECONDS)
    return nodes


def wait_for_named(grid: Grid, nodes: Iterable[int], timeout: float) -> None:
    """Give known nodes time to connect. One that stays away is dropped by name in each round."""
    wait_for_nodes(grid, set(nodes).issubset, min(timeout, START_SECONDS))


def connected(grid: Grid, least: int, min_available: int | None, timeout: float) -> set[int]:
    """Wait for ``min_available`` nodes, or else for at least ``least`` and no new arrival."""
    wanted = max(least, min_available or 0)
    previous: set[int] = set()

    def enough(nodes: set[int]) -> bool:
        nonlocal previous
        settled, previous = nodes == previous, nodes
        return len(nodes) >= wanted and (settled or min_available is not None)

    seconds = timeout if min_available else min(timeout, START_SECONDS)
    nodes = wait_for_nodes(grid, enough, seconds)
    if len(nodes) < wanted:
        raise RoundError(f"{len(nodes)} nodes connected in {seconds:g} s; {wanted} are needed")
    return nodes


def require_quorum(name: str, quorum: int, updates: int, source: str) -> None:
    """Refuse a quorum that could never be met."""
    if updates < quorum:
        raise ValueError(f"{name} is {quorum}, but {source} {updates}")


def require_enough(name: str, rule: AnyRule, too_few: TooFew, updates: int, source: str) -> None:
    """Refuse a rule that could never run, unless it has a fallback."""
    if updates < min_updates(rule) and too_few != "mean":
        raise ValueError(
            f"{name} {name_of(rule)} needs {min_updates(rule)} updates, but {source} {updates}"
        )

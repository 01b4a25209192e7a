"""The nodes that are still at work on a message whose deadline has passed."""

import functools
import time
from collections.abc import Callable

from flwr.app import Message
from flwr.serverapp import Grid

LONGEST_LIFE = 1e9  # seconds; a message needs a finite one
MOST_DOUBLINGS = 6


class Stragglers:
    """Says who can take a message, so that a node that hangs costs one deadline and not each.

    A Grid that knows this offers ``is_available(node_id)``. On any other, a node is busy until its
    late reply comes, or the message expires. Each miss in a row doubles a message's life.
    """

    def __init__(self) -> None:
        self._late: dict[int, tuple[str, float]] = {}  # a message's id, and when it expires
        self._misses: dict[int, int] = {}

    def is_available(self, grid: Grid, node_id: int) -> bool:
        """Tell whether a message to this node would be started on."""
        if known := getattr(grid, "is_available", None):
            return bool(known(node_id))
        if node_id in self._late:
            message_id, expiry = self._late[node_id]
            if list(grid.pull_messages([message_id])) or time.time() > expiry:
                del self._late[node_id]
        return node_id not in self._late

    def availability(self, grid: Grid) -> Callable[[int], bool] | None:
        """Return ``is_available`` on this Grid, or ``None`` while no node need be asked about."""
        may_be_busy = self._late or hasattr(grid, "is_available")
        return functools.partial(self.is_available, grid) if may_be_busy else None

    def life(self, node_id: int, timeout: float) -> float:
        """Return the seconds after which nobody need start on a message that is sent now."""
        return min(
            timeout * 2 ** min(1 + self._misses.get(node_id, 0), MOST_DOUBLINGS), LONGEST_LIFE
        )

    def missed(self, grid: Grid, message: Message, message_id: str) -> None:
        """Give up on a message."""
        if abandon := getattr(grid, "abandon", None):
            abandon(message_id)
        else:
            about, node_id = message.metadata, message.metadata.dst_node_id
            self._late[node_id] = message_id, about.created_at + about.ttl
            self._misses[node_id] = self._misses.get(node_id, 0) + 1

    def answered(self, node_id: int) -> None:
        """Note a reply that came in time."""
        self._misses.pop(node_id, None)

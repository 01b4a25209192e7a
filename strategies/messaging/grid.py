"""What a tier needs of a Grid beyond Flower's methods, and the adapter for Flower's own Grids."""

import time
from collections.abc import Iterable
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from .. import internals
from ..report import RoundReport
from ..topology import Topology

SHORTEST_PAUSE, LONGEST_PAUSE = 0.005, 1.0
LONGEST_TTL = 1e9  # seconds; a message needs a finite one
MOST_DOUBLINGS = 5
PREFETCH_BYTES = 2**26  # of replies that a parent takes in before it needs them


class ManagedGrid(Grid):
    """A Grid that can keep deadlines, and that may have real edges between it and its clients."""

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        """Return a new message, as ``Message(...)`` does."""
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    @property
    def has_queue(self) -> bool:
        """Whether a message or its reply may wait in a queue, which its deadline does not count."""
        return False

    def started_at(self, message_id: str) -> float | None:
        """With a queue: return when the deadline's clock started, or None while it stands still."""
        return None

    def wait_for_reply(self, message_id: str, seconds: float) -> None:
        """Return once the reply may have come, or after ``seconds``."""
        time.sleep(min(seconds, SHORTEST_PAUSE))

    def abandon(self, message_id: str) -> None:
        """Give up on a message whose deadline has passed."""

    def unavailable(self, node_ids: Iterable[int]) -> set[int]:
        """Return the nodes among these that would not start on a message, such as stragglers."""
        return set()

    def live_topology(self, strategy: Any, edges: int, *, at_edges: bool) -> Topology | None:
        """Return who is behind each real edge for the strategy's next round, if there are any.

        Unless ``at_edges``, the strategy aggregates each edge's clients in the cloud's process.
        """
        return None

    def on_report(self, server_round: int, report: RoundReport) -> None:
        """Learn who replied in a round, which a Grid cannot see behind real edges."""

    def nodes_in_order(self, node_ids: Iterable[int]) -> list[int]:
        """Sort nodes into the order in which they are dealt to edges."""
        return sorted(node_ids)


class _Forwarding(ManagedGrid):
    """Forwards Flower's methods to another Grid."""

    def __init__(self, grid: Grid) -> None:
        self._inner = grid

    def set_run(self, run: Any) -> None:
        self._inner.set_run(run)

    @property
    def run(self) -> Any:
        return self._inner.run

    def get_node_ids(self) -> Iterable[int]:
        return self._inner.get_node_ids()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self._inner.push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self._inner.pull_messages(message_ids)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self._inner.send_and_receive(messages, timeout=timeout)


class GridWrapper(_Forwarding):
    """Forwards everything to ``grid``. A subclass overrides the methods that it adds to."""

    def __init__(self, grid: Grid) -> None:
        self.grid = managed(grid)
        super().__init__(self.grid)

    @property
    def has_queue(self) -> bool:
        return self.grid.has_queue

    def started_at(self, message_id: str) -> float | None:
        return self.grid.started_at(message_id)

    def wait_for_reply(self, message_id: str, seconds: float) -> None:
        self.grid.wait_for_reply(message_id, seconds)

    def abandon(self, message_id: str) -> None:
        self.grid.abandon(message_id)

    def unavailable(self, node_ids: Iterable[int]) -> set[int]:
        return self.grid.unavailable(node_ids)


class FlowerGrid(_Forwarding):
    """Adapts one of Flower's Grids, which can only be polled and cannot withdraw a message.

    A node that missed its deadline is unavailable until its late reply comes or the message
    expires, so that a node that hangs costs one deadline and not one in each round. Each miss in
    a row doubles the time for which its next message lives.
    """

    def __init__(self, grid: Grid) -> None:
        super().__init__(grid)
        self._open: dict[str, tuple[int, float, float]] = {}  # node, time sent, expiry
        self._late: dict[int, tuple[str, float]] = {}  # message id, expiry
        self._misses: dict[int, int] = {}

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            about, node = message.metadata, message.metadata.dst_node_id
            doublings = min(self._misses.get(node, 0), MOST_DOUBLINGS)
            about.ttl = min(about.ttl * 2**doublings, LONGEST_TTL)
            for message_id in self._inner.push_messages([message]):
                self._open[message_id] = node, time.monotonic(), about.created_at + about.ttl
                ids.append(message_id)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        replies = list(self._inner.pull_messages(message_ids))
        for reply in replies:
            if answered := self._open.pop(reply.metadata.reply_to_message_id, None):
                self._misses.pop(answered[0], None)
        return replies

    def wait_for_reply(self, message_id: str, seconds: float) -> None:
        """Poll more slowly as the wait grows: promptly in a simulation, lightly on a SuperLink."""
        sent = self._open[message_id][1] if message_id in self._open else time.monotonic()
        pause = max((time.monotonic() - sent) / 50, SHORTEST_PAUSE)
        time.sleep(min(pause, LONGEST_PAUSE, seconds))

    def abandon(self, message_id: str) -> None:
        if given_up := self._open.pop(message_id, None):
            node, _, expiry = given_up
            self._late[node] = message_id, expiry
            self._misses[node] = self._misses.get(node, 0) + 1

    def unavailable(self, node_ids: Iterable[int]) -> set[int]:
        late = self._late.keys() & node_ids if self._late else set()
        for node in late:
            message_id, expiry = self._late[node]
            if list(self._inner.pull_messages([message_id])) or time.time() > expiry:
                del self._late[node]
        return late & self._late.keys()

    def nodes_in_order(self, node_ids: Iterable[int]) -> list[int]:
        return internals.in_order(self._inner, node_ids)

    def adapts(self, grid: Grid) -> bool:
        """Tell whether this is the adapter of that Grid."""
        return self._inner is grid


def managed(grid: Grid) -> ManagedGrid:
    """Return the Grid, adapted if it is one of Flower's. Keep the result: it knows who is late."""
    return grid if isinstance(grid, ManagedGrid) else FlowerGrid(grid)

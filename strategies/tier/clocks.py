"""A clock knows which clients are at work, and whose reply comes next. It lasts a whole run."""

import math
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from flwr.app import Message

from ..messaging import Arrays, ManagedGrid
from ..messaging.exchange import CLOCK_SLACK, NOT_CONNECTED
from ..messaging.grid import LONGEST_PAUSE, LONGEST_TTL, SHORTEST_PAUSE
from .children import Clients
from .update import NoUpdate, Update

WAIT_FOR_ALL = "wait-for-all"  # in the config of an exchange to which no schedule applies


@dataclass(eq=False)
class Job:
    """A client's training from the model ``base`` of an edge's ``step``, which ends at ``due``.

    The outcome is a reply, an update, or the reason why there is none.
    """

    step: int
    base: Arrays
    due: float = math.inf
    outcome: Message | Update | str = ""


class Clock(ABC):
    """``jobs`` are those that a step may still use, by the names of the edge and the client."""

    def __init__(self) -> None:
        self.jobs: defaultdict[str, dict[str, Job]] = defaultdict(dict)

    def to_send(self, clients: Clients, messages: list[Message]) -> list[Message]:
        """Return those of the new jobs' messages whose replies the tier's owner is to wait for."""
        return messages

    def hold(self, edge: str, update: Update | NoUpdate) -> None:
        """Keep the reply to one of those messages until it is due."""
        outcome = update.reason if isinstance(update, NoUpdate) else update
        job = self.jobs[edge][update.sender]
        job.outcome, job.due = outcome, self.due(edge, update)

    def due(self, edge: str, update: Update | NoUpdate) -> float:
        """Return when the reply to one of those messages arrives, if the clock decides that."""
        return self.jobs[edge][update.sender].due

    @abstractmethod
    def arrivals(self, clients: Clients) -> Iterator[tuple[str, Job]]:
        """Wait for each of the edge's jobs as it ends, and yield it with its client's name."""

    @abstractmethod
    def drop(self, edge: str, names: Iterable[str]) -> None:
        """Give up these clients' jobs. A client that has begun its job still finishes it."""

    @abstractmethod
    def busy(self, clients: Clients) -> set[int]:
        """Return the nodes that are still at work on a job that was dropped."""

    def of_idle_clients(self, grid: ManagedGrid, messages: list[Message]) -> list[Message]:
        """Return the messages that would not have to wait for a client's training."""
        return messages

    def _ended(self, edge: str) -> Iterator[tuple[str, Job]]:
        """Take out the jobs whose end is known, by that time, and then as they were drawn."""
        jobs = self.jobs[edge]
        for name in sorted(jobs, key=lambda name: jobs[name].due):
            if jobs[name].due < math.inf:
                yield name, jobs.pop(name)


class _Open(NamedTuple):
    """A message that a node has, and has not answered."""

    job: Job
    message_id: str
    sent: float


class WallClock(Clock):
    """Sends the jobs' messages itself, and takes the replies as they really come.

    A node has one message at a time. Its next one waits here, where a newer one can replace it.
    Nodes that are only slow are never abandoned, so they stay members of the run.
    """

    def __init__(self) -> None:
        super().__init__()
        self._open: dict[int, _Open] = {}  # by node
        self._unsent: dict[int, tuple[Job, Message]] = {}

    def to_send(self, clients: Clients, messages: list[Message]) -> list[Message]:
        for message in messages:
            node = message.metadata.dst_node_id
            self._unsent[node] = self.jobs[clients.tier][clients.members[node].name], message
        self._poll(clients)
        return []

    def arrivals(self, clients: Clients) -> Iterator[tuple[str, Job]]:
        began = time.monotonic()
        while True:
            self._poll(clients)
            yield from self._ended(clients.tier)
            if not self.jobs[clients.tier]:
                return
            pause = (time.monotonic() - began) / 50  # a long wait polls lightly
            time.sleep(min(max(pause, SHORTEST_PAUSE), LONGEST_PAUSE))

    def drop(self, edge: str, names: Iterable[str]) -> None:
        dropped = {self.jobs[edge].pop(name) for name in list(names)}
        self._unsent = {node: x for node, x in self._unsent.items() if x[0] not in dropped}

    def busy(self, clients: Clients) -> set[int]:
        self._poll(clients)
        return self._open.keys() & clients.members.keys()

    def of_idle_clients(self, grid: ManagedGrid, messages: list[Message]) -> list[Message]:
        self._collect(grid)
        return [each for each in messages if each.metadata.dst_node_id not in self._open]

    def _abandon(self, grid: ManagedGrid, nodes: Collection[int], why: str) -> None:
        for job, message_id, _ in map(self._open.pop, nodes):
            grid.abandon(message_id)
            _end(job, why)

    def close(self, grid: ManagedGrid) -> None:
        """Stop waiting for any reply."""
        self._abandon(grid, list(self._open), "the run has ended")

    def _poll(self, clients: Clients) -> None:
        grid, timeout = clients.context.grid, clients.context.timeout
        assert grid is not None
        self._collect(grid)
        now = time.monotonic()
        overdue = [node for node, each in self._open.items() if now > each.sent + timeout]
        self._abandon(grid, overdue, f"no reply within {timeout:g} s")
        for node in [node for node in self._unsent if node not in self._open]:
            self._send(grid, *self._unsent.pop(node), timeout)

    def _collect(self, grid: ManagedGrid) -> None:
        nodes = {each.message_id: node for node, each in self._open.items()}
        for reply in grid.pull_messages(list(nodes)) if nodes else ():
            _end(self._open.pop(nodes[reply.metadata.reply_to_message_id]).job, reply)

    def _send(self, grid: ManagedGrid, job: Job, message: Message, timeout: float) -> None:
        node = message.metadata.dst_node_id
        if grid.unavailable([node]) and node in grid.get_node_ids():
            _end(job, "it is still busy with an earlier message")
            return
        message.metadata.ttl = min(3 * timeout + CLOCK_SLACK, LONGEST_TTL)
        if not (ids := list(grid.push_messages([message]))):
            _end(job, NOT_CONNECTED)
            return
        self._open[node] = _Open(job, ids[0], time.monotonic())
        grid.wait_for_reply(ids[0], 0)  # or a large reply on a slow link could hold back others


def _end(job: Job, outcome: Message | str) -> None:
    job.outcome, job.due = outcome, time.monotonic()

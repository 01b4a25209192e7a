"""One parent's registered clients, and their sample counts.

Nobody is waited for, beyond a moment. A newcomer may take minutes to load its images.
"""

import contextlib
import threading
import time
from collections.abc import Callable

from fedflower.core.periodic import repeated
from fedflower.deployment import discovery
from fedflower.deployment.discovery import ClientList, Unavailable
from fedflower.engines.internals.flower_messages import NODE_UNAVAILABLE
from fedflower.runs.deployment import Registration
from fedflower.strategies import messaging

GRACE_SECONDS, POLL_SECONDS, WATCH_SECONDS, RETRY_SECONDS = 2.0, 0.002, 0.1, 30.0
LOADING, BUSY = Unavailable(state="loading"), Unavailable(state="busy")


class Registrar:
    """Asks the nodes that are clients. ``id_of`` gives a node's client id, if that is known.

    ``grid`` adds the run's spec to each message. Until there is one, nobody is asked.
    ``at_work`` gives the nodes that have a message already, whose answers are not waited for.
    """

    def __init__(
        self,
        grid: messaging.ManagedGrid | None,
        is_client: Callable[[int], bool],
        id_of: Callable[[int], int | None],
        at_work: Callable[[], set[int]] = set,
    ) -> None:
        self.grid, self._is_client, self._id_of = grid, is_client, id_of
        self._at_work = at_work
        self._known: dict[int, Registration] = {}
        self._unfit: dict[int, tuple[str, float]] = {}
        self._untold: dict[int, str] = {}  # the reasons that no list has had yet
        self._open: dict[int, tuple[str, float]] = {}  # each query, and until when to wait for it
        self._present: set[int] = set()
        self._lock = threading.RLock()

    def list_clients(
        self, *, asks_again: bool, busy_is_ready: bool = False
    ) -> tuple[dict[int, Registration], dict[int, Unavailable]]:
        """Return the nodes that can take a message, and the others.

        With ``asks_again``, each states its size anew. A slow one keeps its last.
        """
        with self._lock:
            self._ask(again=asks_again)
            while asks_again and self._is_waiting():
                time.sleep(POLL_SECONDS)
                self._collect()
            busy = self.grid.unavailable(self._known) if self.grid and not busy_is_ready else set()
            others = dict.fromkeys(self._open.keys() - self._known.keys(), LOADING)
            others |= dict.fromkeys(busy, BUSY)
            reasons = self._untold | {node: why for node, (why, _) in self._unfit.items()}
            others |= {n: Unavailable(state="unfit", reason=why) for n, why in reasons.items()}
            self._untold = {}
            return {node: each for node, each in self._known.items() if node not in busy}, others

    def begin_anew(self, grid: messaging.ManagedGrid) -> None:
        """Forget every answer, because the run or its spec has changed."""
        with self._lock:
            self.grid = grid
            self._known.clear()
            self._unfit.clear()
            self._untold.clear()

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Ask newcomers at once, from another thread, so that they are ready for the next round."""

        def watch() -> float:
            with self._lock:
                self._ask(again=False)
            return WATCH_SECONDS

        return repeated(watch, "registrar")

    def _ask(self, *, again: bool) -> None:
        if self.grid is None:
            return
        nodes, now = set(filter(self._is_client, self.grid.get_node_ids())), time.monotonic()
        self._collect()
        self._known = {node: each for node, each in self._known.items() if node in nodes}
        for node in self._open.keys() - nodes:
            self.grid.abandon(self._open.pop(node)[0])
        # A node that was unfit has mostly left. Its reason is kept for a while, to be reported.
        self._unfit = {n: each for n, each in self._unfit.items() if now < each[1] + RETRY_SECONDS}
        due = nodes - self._known.keys() - (self._unfit.keys() & self._present)
        if again:
            due |= self._known.keys() - self.grid.unavailable(self._known)
        at_work = self._at_work() if due else set()
        for node in sorted(due - self._open.keys()):
            for message_id in self.grid.push_messages([discovery.query(node, self._id_of(node))]):
                self._open[node] = message_id, now if node in at_work else now + GRACE_SECONDS
        self._present = nodes

    def _is_waiting(self) -> bool:
        return any(time.monotonic() < until for _, until in self._open.values())

    def _collect(self) -> None:
        asked = {message_id: node for node, (message_id, _) in self._open.items()}
        for reply in self.grid.pull_messages(list(asked)) if self.grid and asked else ():
            node, listed = asked[reply.metadata.reply_to_message_id], ClientList.of(reply)
            del self._open[node]
            self._known.pop(node, None)
            self._unfit.pop(node, None)
            self._untold.pop(node, None)
            if isinstance(listed, ClientList) and len(listed.ready) == 1:
                [client], certified = listed.registrations, self._id_of(node)
                self._known[node] = client if certified is None else client._replace(id=certified)
            elif not (reply.has_error() and reply.error.code == NODE_UNAVAILABLE):
                why = listed if isinstance(listed, str) else "it does not say who it is"
                self._unfit[node], self._untold[node] = (why, time.monotonic()), why

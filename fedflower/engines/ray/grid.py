"""Flower's in-memory Grid, with what a deadline needs: a start time, a wait and a way out."""

from collections.abc import Callable, Iterable
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from fedflower.engines.base_grid import BaseGrid
from fedflower.engines.ray.dispatch import Dispatcher


class SimulationGrid(BaseGrid):
    """The Grid of a simulation. Every method that waits raises ``RunError`` if the engine stops."""

    def __init__(
        self, grid: Grid, dispatcher: Dispatcher, delete: Callable[[Iterable[str]], None]
    ) -> None:
        self._grid, self._dispatcher, self._delete = grid, dispatcher, delete

    def set_run(self, run: Any) -> None:
        """Set Flower's description of the run."""
        self._grid.set_run(run)

    @property
    def run(self) -> Any:
        """Flower's description of the run."""
        return self._grid.run

    def get_node_ids(self) -> Iterable[int]:
        """Return the ids of all nodes."""
        return self._grid.get_node_ids()

    def get_nodes(self) -> Iterable[Any]:
        """Return Flower's description of each node."""
        return self._grid.get_nodes()

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Queue messages for the workers, and return the ids of those that have a node."""
        ids = []
        for message in messages:
            for message_id in self._grid.push_messages([message]):
                self._dispatcher.submit(message)
                ids.append(message_id)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Hand over the replies that have come, once."""
        answered = self._dispatcher.collect(message_ids)
        return list(self._grid.pull_messages(answered)) if answered else []

    @property
    def has_queue(self) -> bool:
        """True: messages wait for a worker."""
        return True

    def started_at(self, message_id: str) -> float | None:
        """Return ``time.monotonic()`` of when a worker took the message, or None until then.

        It is None again while a worker that died is replaced. That never lasts for ever: each
        message ahead has the deadline, and a worker that does not start stops the engine.
        """
        return self._dispatcher.started_at(message_id)

    def wait_for_reply(self, message_id: str, seconds: float) -> None:
        """Return once the reply can be pulled, or after ``seconds``."""
        self._dispatcher.wait(message_id, seconds)

    def abandon(self, message_id: str) -> None:
        """Withdraw a message, drop its reply, and replace a worker that is still busy with it."""
        self._dispatcher.abandon(message_id)
        self._delete([message_id])

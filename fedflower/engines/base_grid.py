"""The part of Flower's ``Grid`` that is the same for all of ours."""

from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid


class BaseGrid(Grid):
    """Leaves the nodes and the messages to a subclass."""

    _run: Any = None

    def set_run(self, run: Any) -> None:
        """Remember Flower's description of the run."""
        self._run = run

    @property
    def run(self) -> Any:
        """What ``set_run`` was given."""
        return self._run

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

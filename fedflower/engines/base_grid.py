"""The part of Flower's ``Grid`` that is the same for all of ours."""

from typing import Any

from flwr.app import Error, Message, RecordDict

from fedflower.engines.internals.flower_messages import UNKNOWN_ERROR
from fedflower.strategies import messaging


class BaseGrid(messaging.ManagedGrid):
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


def misaddressed(reply: Message, request: Message) -> Message:
    """Return the error for a reply that does not answer its request, and would never be found."""
    reason = "Flower refused the reply; build it as Message(content, reply_to=message)"
    # Flower's own mods address their errors so, and those say more.
    error = reply.error if reply.has_error() else Error(UNKNOWN_ERROR, reason)
    return Message(error, reply_to=request)

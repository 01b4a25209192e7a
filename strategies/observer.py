"""A way to watch the models that pass through the tiers, for diagnostics."""

from flwr.app import Message

from .layout import Arrays
from .rounds import Place


class Observer:
    """Sees models and must not change them. This base class looks at nothing."""

    def client(self, place: Place, party: str, start: Arrays, end: Arrays, reply: Message) -> None:
        """See a client's checked model, and the one that it started from."""

    def tier(self, place: Place, start: Arrays, end: Arrays) -> None:
        """See an edge's, a group's or the cloud's model before and after averaging."""

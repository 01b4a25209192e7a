"""Where a client's state lies between messages.

In a simulation the server keeps it, and lends it with each message. A deployed client keeps
its own, in its Flower ``Context``.
"""

from flwr.app import ArrayRecord, Context, Message, RecordDict

from fedflower.learning.devices import Weights
from fedflower.methods.hooks import LocalResult
from fedflower.strategies import messaging

# Records that only a simulation's messages have. No strategy sees them.
SIMULATION, STATE, PSEUDO_LABELS = "simulation", "client-state", "pseudo-labels"
ROUNDS_REMEMBERED = 3  # a resumed cloud may ask for a round again


class SimulatedClientState:
    """The state in a simulation's message."""

    def __init__(self, message: Message) -> None:
        self.arrays = messaging.from_record(
            messaging.records_of(message.content, ArrayRecord)[STATE]
        )

    def keep(self, trained: LocalResult, reply: RecordDict) -> None:
        """Hand back the new state, and the pseudo-labels for the server to check."""
        if trained.state is not None:
            reply[STATE] = messaging.to_record(trained.state)
        if trained.pseudo_labels is not None:
            positions, labels = (each.cpu().numpy() for each in trained.pseudo_labels)
            reply[PSEUDO_LABELS] = messaging.to_record({"positions": positions, "labels": labels})


class DeployedClientState:
    """The state that a deployed client had before an edge round."""

    def __init__(self, context: Context, server_round: int, edge_round: int) -> None:
        self._records, self._round = context.state, f"{STATE} {server_round:09d}"
        self._name = f"{self._round} {edge_round:09d}"
        names = sorted(name for name in self._records if name.startswith(STATE))
        self._earlier = [name for name in names if name < self._name]
        for name in names[len(self._earlier) :]:  # what followed did not reach a checkpoint
            del self._records[name]
        self.arrays: Weights = {}
        if self._earlier:
            self.arrays = messaging.from_record(self._records.array_records[self._earlier[-1]])

    def keep(self, trained: LocalResult, reply: RecordDict) -> None:
        """Keep the new state, and the last one of each of a few rounds before."""
        if trained.state is None or not (trained.state or self._earlier):
            return
        before = [name for name in self._earlier if not name.startswith(self._round)]
        for name in set(self._earlier) - set(before[-ROUNDS_REMEMBERED:]):
            del self._records[name]
        self._records[self._name] = messaging.to_record(trained.state)


ClientState = SimulatedClientState | DeployedClientState

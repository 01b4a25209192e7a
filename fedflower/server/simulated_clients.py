"""What only a simulation's server has: every client's state, and the hidden labels.

Both are dealt with at the Grid's border, so no strategy sees them and they count as no traffic.
"""

from collections.abc import Iterable
from typing import Any

from flwr.app import ConfigRecord, Message, MessageType
from flwr.serverapp import Grid

from fedflower.client.state import PSEUDO_LABELS, SIMULATION, STATE
from fedflower.data.dataset import UNLABELLED
from fedflower.experiment.components import Experiment
from fedflower.learning.devices import Weights
from fedflower.strategies import messaging, tier


class SimulatedClients(messaging.GridWrapper):
    """A Grid for one cloud round. It lends each client its state, and checks its pseudo-labels."""

    def __init__(
        self, grid: Grid, experiment: Experiment, state: tier.RoundState, frozen: str
    ) -> None:
        super().__init__(grid)
        self._experiment, self._frozen = experiment, frozen
        self._clients = state.topology.by_node if state.topology else {}
        self.states = dict(state.clients)
        self._right = self._checked = 0

    @property
    def pseudo_label_accuracy(self) -> float | None:
        """The share of the round's accepted pseudo-labels that equal a hidden label."""
        return self._right / self._checked if self._checked else None

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Send the messages, each with its client's state."""
        for message in (messages := list(messages)):
            client = self._clients.get(message.metadata.dst_node_id)
            if client and message.metadata.message_type == MessageType.TRAIN:
                message.content[SIMULATION] = ConfigRecord({"frozen": self._frozen})
                message.content[STATE] = messaging.to_record(self.states.get(client.id, {}))
        return self.grid.push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Return the replies, without what is for the simulation alone."""
        replies = list(self.grid.pull_messages(message_ids))
        for reply in replies:
            if reply.has_content() and (client := self._clients.get(reply.metadata.src_node_id)):
                content: Any = reply.content
                if STATE in content:
                    self.states[client.id] = messaging.from_record(content.pop(STATE))
                if PSEUDO_LABELS in content:
                    self._check(client.id, messaging.from_record(content.pop(PSEUDO_LABELS)))
        return replies

    def _check(self, client_id: int, made: Weights) -> None:
        unlabelled, _ = self._experiment.samples_of(client_id)
        hidden = self._experiment.dataset.train.labels[unlabelled[made["positions"]]]
        self._right += int((hidden == made["labels"]).sum())
        self._checked += int((hidden != UNLABELLED).sum())

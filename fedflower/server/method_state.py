"""The server's side of a method: its state, its broadcast, and its use of the statistics."""

import dataclasses

import numpy as np

from fedflower.errors import RunError
from fedflower.learning.devices import Weights
from fedflower.methods.base import Method
from fedflower.methods.plugins import UNSAVED
from fedflower.server.trainer import ServerTrainer
from fedflower.strategies import messaging, tier

PREFIX = "method/"  # of its arrays in a round's memory, and so in a checkpoint


class MethodState:
    """Calls a method's hooks at the server, around the clients' part of each cloud round."""

    def __init__(self, method: Method, trainer: ServerTrainer, classes: int) -> None:
        self._method, self._trainer, self._has_warned = method, trainer, False
        ranges = method.statistic_ranges(trainer.learner.training.model, classes)
        self.ranges = {name: tier.Range(*each) for name, each in ranges.items()}

    def started(self, state: tier.RoundState) -> tier.RoundState:
        """Return the state for round 1."""
        own = self._method.initial_server_state(self._trainer.side(state.arrays))
        return self._with(state, own)

    def request(self, state: tier.RoundState) -> tier.MethodRequest:
        """Return what goes to the clients beside the model."""
        broadcast = self._method.broadcast(_own(state))
        return tier.MethodRequest(messaging.to_record(broadcast), self.ranges)

    def updated(self, state: tier.RoundState, report: tier.RoundReport) -> tier.RoundState:
        """Return the state once the method has seen a round's statistics, if any came."""
        if not self._has_warned and any(UNSAVED in each.metrics for each in report.results):
            self._has_warned = True
            report.notes.append(
                "the method changes attributes or variables that no checkpoint holds, and each "
                "message gets a fresh copy of it. To keep state for each client, give it "
                "state_dict() and load_state_dict(state)"
            )
        if report.lost or not (report.statistics if self.ranges else _own(state)):
            return state
        server = self._trainer.side(state.arrays)
        return self._with(state, self._method.update_server(server, _own(state), report.statistics))

    def _with(self, state: tier.RoundState, own: Weights) -> tier.RoundState:
        arrays = self._trainer.weights()
        if bad := [name for name, a in (own | arrays).items() if not np.isfinite(a).all()]:
            raise RunError(f"in round {state.round}, the method made {bad[0]!r} NaN or infinite.")
        memory = {name: a for name, a in state.memory.items() if not name.startswith(PREFIX)}
        memory |= {PREFIX + name: array for name, array in own.items()}
        return dataclasses.replace(state, arrays=arrays, memory=memory)


def _own(state: tier.RoundState) -> Weights:
    return {n.removeprefix(PREFIX): a for n, a in state.memory.items() if n.startswith(PREFIX)}

"""A method's state at the server, from one cloud round to the next."""

import dataclasses

import numpy as np

from fedflower.errors import RunError
from fedflower.learning.devices import Weights
from fedflower.methods.base import Method
from fedflower.methods.hooks import ServerHooks
from fedflower.server.trainer import ServerTrainer
from fedflower.strategies import messaging, tier

PREFIX = "method/"  # of its arrays in a round's memory, and so in a checkpoint


class MethodState:
    """Calls a method's hooks at the server, around the clients' part of each cloud round."""

    def __init__(self, method: Method, trainer: ServerTrainer, clients: int) -> None:
        self._hooks = ServerHooks(method, trainer.method_context)
        self._learner, self._clients = trainer.learner, clients
        ranges = self._hooks.statistic_ranges()
        self.ranges = {name: tier.Range(*each) for name, each in ranges.items()}

    def started(self, state: tier.RoundState) -> tier.RoundState:
        """Return the state for round 1."""
        self._learner.load(state.arrays)
        return self._with(state, self._hooks.initial_state())

    def request(self, state: tier.RoundState) -> tier.MethodRequest:
        """Return what goes to the clients beside the model."""
        broadcast = self._hooks.broadcast(_method_state(state))
        return tier.MethodRequest(messaging.to_record(broadcast), self.ranges)

    def updated(self, state: tier.RoundState, report: tier.RoundReport) -> tier.RoundState:
        """Return the state once the method has seen a round's statistics, if any came."""
        before = _method_state(state)
        if report.lost or not (report.statistics if self.ranges else before):
            return state
        self._learner.load(state.arrays)
        return self._with(state, self._hooks.next_state(before, report.statistics, self._clients))

    def _with(self, state: tier.RoundState, method_state: Weights) -> tier.RoundState:
        """Return ``state`` with the method's new state, and with any change to the model."""
        arrays = self._learner.weights()
        for name, array in (method_state | arrays).items():
            if not np.isfinite(array).all():
                raise RunError(f"in round {state.round}, the method made {name!r} NaN or infinite.")
        memory = {name: a for name, a in state.memory.items() if not name.startswith(PREFIX)}
        memory |= {PREFIX + name: array for name, array in method_state.items()}
        return dataclasses.replace(state, arrays=arrays, memory=memory)


def _method_state(state: tier.RoundState) -> Weights:
    return {n.removeprefix(PREFIX): a for n, a in state.memory.items() if n.startswith(PREFIX)}

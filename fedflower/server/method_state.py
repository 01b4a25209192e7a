"""A method at the server: its broadcast, the statistics that it declares, and its state."""

import numpy as np

from fedflower.errors import RunError, setting_error
from fedflower.experiment.components import Experiment
from fedflower.learning.devices import Weights
from fedflower.methods.hooks import ServerHooks, releases_of
from fedflower.server.trainer import ServerTrainer
from fedflower.strategies import messaging, tier


class MethodState:
    """Calls a method's hooks at the server, around the clients' part of each cloud round."""

    def __init__(self, experiment: Experiment, trainer: ServerTrainer) -> None:
        self._method, self._classes = experiment.method, tuple(experiment.dataset.classes)
        self._hooks = ServerHooks(self._method, trainer.method_context)
        self._learner, self._clients = trainer.learner, experiment.settings.clients
        self.statistics = self._declared({})  # of the first round

    def _declared(self, state: Weights) -> tier.Statistics | None:
        method = self._method
        if not (ranges := self._hooks.statistic_ranges(state)):
            return None
        try:
            return tier.Statistics(
                {name: tier.Range(*each) for name, each in ranges.items()},
                method.statistics_norm,
                method.statistics_reducer,
                method.compresses_statistics,
                {name: each.noise for name, each in releases_of(method, state).items()},
                self._classes if method.statistics_reducer == "checked" else (),
            )
        except (TypeError, ValueError) as error:
            raise setting_error("method", method.spec, str(error)) from None

    def started(self, state: tier.RoundState) -> tier.RoundState:
        """Return the state for round 1."""
        self._learner.load(state.arrays)
        return self._with(state, self._hooks.initial_state())

    def request(self, state: tier.RoundState) -> tier.MethodRequest:
        """Return what goes to the clients beside the model."""
        broadcast = self._hooks.broadcast(state.method) | self._learner.teacher
        return tier.MethodRequest(messaging.to_record(broadcast), self._declared(state.method))

    def updated(self, state: tier.RoundState, report: tier.RoundReport) -> tier.RoundState:
        """Return the state once the method has seen a round's statistics, if any came."""
        if report.lost or not (report.statistics if self.statistics else state.method):
            return state
        self._learner.load(state.arrays)
        method_state = self._hooks.next_state(state.method, report.statistics, self._clients)
        return self._with(state, method_state)

    def _with(self, state: tier.RoundState, method_state: Weights) -> tier.RoundState:
        """Return ``state`` with the method's new state, and with any change to the model."""
        arrays = self._learner.weights()
        for name, array in (method_state | arrays).items():
            if not np.isfinite(array).all():
                raise RunError(f"in round {state.round}, the method made {name!r} NaN or infinite.")
        return state.copy(arrays=arrays, method=method_state)

"""Clients of unequal speed, and the simulated clock on which a schedule takes their replies."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedflower.config.settings import Settings
from fedflower.core import registry
from fedflower.core.seeds import stream
from fedflower.faults.injector import STRAGGLED
from fedflower.strategies import messaging, tier

LARGEST_SIGMA = 5


def lognormal(clients: int, seed: int, *, sigma: float = 0.6) -> NDArray[np.float64]:
    """Return exp(``sigma`` * z) for each client, where z is standard normal."""
    if not 0 <= sigma <= LARGEST_SIGMA:
        raise ValueError(f"sigma must be from 0 to {LARGEST_SIGMA}.")
    return stream(seed, "client speeds").lognormal(0, sigma, clients)


SPEEDS: registry.Registry[NDArray[np.float64]] = {
    "equal": lambda clients, seed: np.ones(clients),
    "lognormal": lognormal,
}


class ClientTimes:
    """``slowness`` is the factor on each client's delays, for the whole run."""

    def __init__(self, settings: Settings) -> None:
        self._settings, spec = settings, settings.client_speeds
        factors = registry.build("client-speeds", spec, SPEEDS, settings.clients, settings.seed)
        self.slowness = {f"client-{k}": float(factor) for k, factor in enumerate(factors)}

    def of_reply(self, client: str, metrics: Mapping[str, object]) -> float:
        """Return the time of a client's steps and of its link."""
        stated, settings = metrics.get("steps"), self._settings  # it is only the client's word
        steps = min(max(stated, 0), messaging.MAX_COUNT) if isinstance(stated, int | float) else 0
        return self.slowness.get(client, 1) * (steps * settings.step_delay + settings.edge_delay)

    def of_failure(self, reason: str) -> float:
        """Return the time until an edge knows that a client has failed."""
        return self._settings.deadline if reason == STRAGGLED else 0


class SimulatedClock(tier.Clock):
    """A client trains as soon as it is drawn, and its reply is held until its time has passed.

    Each edge has its own time within a cloud round, which begins at 0. Attackers take no time.
    """

    def __init__(self, times: ClientTimes, attackers: Collection[str]) -> None:
        super().__init__()
        self._times, self._attackers = times, frozenset(attackers)
        self._now: defaultdict[str, float] = defaultdict(float)  # by edge
        self._free_at: dict[str, float] = {}  # when each client ends a job that was dropped

    def due(self, edge: str, update: tier.Update | tier.NoUpdate) -> float:
        """Return when the client, once free, would have made this reply."""
        name, takes = update.sender, 0.0
        if isinstance(update, tier.NoUpdate):
            takes = self._times.of_failure(update.reason)
        elif name not in self._attackers:
            takes = self._times.of_reply(name, update.metrics)
        return max(self._now[edge], self._free_at.get(name, 0)) + takes

    def arrivals(self, clients: tier.Clients) -> Iterator[tuple[str, tier.Job]]:
        """Move the edge's time on to the end of each job in turn."""
        for name, job in self._ended(clients.tier):
            self._now[clients.tier] = max(self._now[clients.tier], job.due)
            yield name, job

    def drop(self, edge: str, names: Iterable[str]) -> None:
        """Give up jobs, but keep their clients busy with those that they have begun."""
        for name in list(names):
            job = self.jobs[edge].pop(name)
            if self._free_at.get(name, 0) < self._now[edge]:
                self._free_at[name] = job.due

    def busy(self, clients: tier.Clients) -> set[int]:
        """Return the nodes that are still at work on a job that was dropped."""
        now, members = self._now[clients.tier], clients.members.items()
        return {node for node, client in members if self._free_at.get(client.name, 0) > now}

    def end_round(self, cloud_delay: float) -> float:
        """Return the time of a cloud round. Clients work on while their edges wait."""
        took = max(self._now.values(), default=0) + cloud_delay
        self._now.clear()
        self._free_at = {name: end - took for name, end in self._free_at.items() if end > took}
        for jobs in self.jobs.values():
            for job in jobs.values():
                job.due -= took
        return took

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Return the jobs between two cloud rounds, with their updates and their models."""
        arrays, listed = dict[str, NDArray[Any]](), []
        for edge, jobs in self.jobs.items():
            for name, job in jobs.items():
                outcome: Any = job.outcome
                if isinstance(outcome, tier.Update):
                    arrays |= _under(name, outcome.payloads.get(tier.MODEL, {}))
                    arrays |= _under(f"{edge}-{job.step}", job.base)
                    outcome = outcome.weight, outcome.metrics, outcome.nbytes
                listed.append((edge, name, job.step, job.due, outcome))
        text = json.dumps({"jobs": listed, "free_at": self._free_at})
        return arrays | {"json": np.frombuffer(text.encode(), np.uint8)}

    def load_state_dict(self, state: Mapping[str, NDArray[Any]]) -> None:
        """Take back what ``state_dict`` returned."""
        saved, models = json.loads(state["json"].tobytes()), defaultdict[str, Any](dict)
        for key, array in state.items():
            owner, _, name = key.partition("/")
            models[owner][name] = array
        self._free_at = saved["free_at"]
        for edge, name, step, due, outcome in saved["jobs"]:
            base = models[f"{edge}-{step}"]
            if not isinstance(outcome, str):
                weight, metrics, nbytes = outcome
                payloads = {tier.MODEL: models[name]} if weight else {}
                outcome = tier.Update(name, weight, metrics, payloads, base, nbytes)
            self.jobs[edge][name] = tier.Job(step, base, due, outcome)


def _under(owner: str, arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    return {f"{owner}/{name}": array for name, array in arrays.items()}

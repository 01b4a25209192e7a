"""A run's schedule at the server, and the simulated time of its rounds."""

from collections.abc import Sequence

from flwr.app import ConfigRecord

from fedflower.core import registry
from fedflower.core.files import Record
from fedflower.errors import setting_error
from fedflower.experiment.components import Experiment
from fedflower.faults.speeds import ClientTimes, SimulatedClock
from fedflower.server.aggregation import SCHEDULES
from fedflower.strategies import HierarchicalStrategy, tier

CLOCK = "schedule/clock"  # its name in a round's state
NAMES_SHOWN = 5


class Timing:
    """``of_round`` is the simulated time of the last cloud round."""

    def __init__(self, experiment: Experiment, kind: str, *, deployed: bool) -> None:
        self._settings, self._has_edges = experiment.settings, kind == "hierarchical"
        self.schedule = registry.build("schedule", self._settings.schedule, SCHEDULES)
        self.times, self.of_round = ClientTimes(self._settings), 0.0
        self._refits = experiment.method.works_on_features
        self._clock: SimulatedClock | None = None
        if self.schedule and not deployed:
            self._clock = SimulatedClock(self.times, [f"client-{k}" for k in experiment.attackers])

    def configure(self, strategy: HierarchicalStrategy, *, has_statistics: bool) -> None:
        """Give the strategy the schedule, or refuse one that does not suit the run."""
        strategy.schedule, strategy.clock = self.schedule, self._clock or strategy.clock
        if not self.schedule:
            return
        method = f"method = {self._settings.method!r}"
        if strategy.has_privacy_wrapper():
            advice = "a privacy wrapper's epsilon does not cover who answers first."
        elif has_statistics and self._refits:
            advice = (
                f"{method} fits its head to each round's sums alone, so it would lack the slow "
                "clients' labels and classes, and its checks would favour whoever answers first."
            )
        elif has_statistics and self.schedule.uses_late_updates:
            advice = f"the statistics of {method} answer one round's broadcast, and no later one."
        else:
            return
        raise setting_error("schedule", self._settings.schedule, f"{advice} Use synchronous.")

    def restore(self, state: tier.RoundState) -> None:
        """Give the clock the clients that were at work after a checkpoint's round."""
        state.restore(CLOCK, self._clock)

    def end_round(self, state: tier.RoundState, report: tier.RoundReport) -> None:
        """Work out the round's time, and put the clock into its state."""
        if self._clock:
            self.of_round = self._clock.end_round(self._settings.cloud_delay)
            state.save(CLOCK, self._clock)
        else:
            self.of_round = self._waiting_for_all(report)

    def evaluation_config(self, server_round: int) -> ConfigRecord:
        """Have the last evaluation, which gives the run's figures, wait for slow clients too."""
        is_last = self.schedule and server_round == self._settings.rounds
        return ConfigRecord({tier.WAIT_FOR_ALL: True} if is_last else {})

    def left_out(self, state: tier.RoundState, lines: Sequence[Record]) -> list[str]:
        """Return notes that name the clients of which no round has used a reply."""
        if not (self.schedule and state.topology and lines[-1]["participants"]):
            return []
        heard = {each["party"] for x in lines for each in x["participants"] + x["abstained"]}
        failed = {each["party"] for x in lines for each in x["dropped"] if each["edge_round"]}
        unheard = [each.name for each in state.topology.clients if each.name not in heard]
        causes = {
            "which no edge round had among its first replies": set(unheard) - failed,
            "whose training failed: see dropped in metrics.jsonl": set(unheard) & failed,
        }
        return [
            f"the model has learnt nothing from {_some([n for n in unheard if n in names])}, {why}"
            for why, names in causes.items()
            if names
        ]

    def _waiting_for_all(self, report: tier.RoundReport) -> float:
        """Return the time if an edge waits for its slowest client, and the cloud for every edge.

        Without edges, clients meet at the cloud in every exchange.
        """
        waits = [(each.place, self.times.of_failure(each.reason)) for each in report.failures]
        waits = [(place, wait) for place, wait in waits if wait]  # a dropout takes no time
        replies = (each for each in report.results if each.place.edge_round)
        waits += [(each.place, self.times.of_reply(each.party, each.metrics)) for each in replies]
        longest: dict[tier.Place, float] = {}
        for place, wait in waits:
            place = place if self._has_edges else place._replace(tier="all")
            longest[place] = max(longest.get(place, 0), wait)
        edges: dict[str, float] = {}
        for place, wait in longest.items():
            edges[place.tier] = edges.get(place.tier, 0) + wait
        meetings = 1 if self._has_edges else self._settings.edge_rounds
        return max(edges.values()) + meetings * self._settings.cloud_delay if edges else 0.0


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more

"""The callback by which a deployed run's topology, files and tolerance follow its membership."""

import shlex
from collections.abc import Callable

from flwr.app import ConfigRecord

from fedflower.core.files import Record
from fedflower.deployment.membership import Membership
from fedflower.runs.deployment import Deployment
from fedflower.runs.result import Run
from fedflower.server.callback import Callback
from fedflower.server.setup import Server
from fedflower.strategies import tier


class FollowMembership(Callback):
    """It comes before the callbacks that write the run folder."""

    def __init__(
        self,
        server: Server,
        membership: Membership,
        say: Callable[[str], None],
        listen: str | None,
        certs: str | None,
    ) -> None:
        self._server, self._membership, self._say = server, membership, say
        self._place, self._shortage = (listen, certs), server.driver.strategy.shortage

    def on_run_start(self, run: Run) -> None:
        self._folder = run.path
        if self._server.needs_clients:
            self._say(
                f"Waiting for clients. To see them: fedflower status {shlex.quote(str(run.path))}"
            )
            self._membership.gather(self._shortage)
        self._server.follow(self._deployment(), self._membership.topology())

    def on_round_start(self, state: tier.RoundState, config: ConfigRecord) -> None:
        server = self._server
        self._changes = self._membership.next_round(self._shortage)
        if (deployment := self._deployment()) != server.experiment.deployment:
            deployment.save(self._folder)
        before, risk = server.driver.bound, server.driver.sampling_risk
        server.follow(deployment, self._membership.topology())
        if server.driver.sampling_risk not in (risk, None):
            self._say(str(server.driver.sampling_risk))
        if (bound := server.driver.bound).statement != before.statement and bound.statement:
            self._say(bound.statement)
        for warning in sorted(set(bound.warnings) - set(before.warnings)):
            self._say(f"Warning: {warning}")

    def on_round_end(self, run: Run, metrics: Record) -> None:
        metrics["membership"] = self._changes | {"tolerated": self._server.driver.bound.always}

    def _deployment(self) -> Deployment:
        members, present = self._membership.members, self._membership.present
        away = [number for number in members if number not in present]
        return Deployment(
            [*members.values()], self._membership.nodes.real_edges, *self._place, away
        )

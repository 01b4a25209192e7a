"""The cloud of one of fedflower's runs, over gRPC or on a SuperLink."""

import contextlib
import dataclasses
import secrets
from collections.abc import Callable
from pathlib import Path

from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from fedflower.callbacks.diagnostics import chosen_diagnostics
from fedflower.client import closing
from fedflower.client.deployed import digest_of
from fedflower.client.run_spec import NodeSpec, TrainingSpec, public_settings
from fedflower.config.settings import Settings
from fedflower.core.files import Record
from fedflower.deployment.grpc_nodes import Admission, listening
from fedflower.deployment.membership import Membership, Nodes
from fedflower.errors import setting_error
from fedflower.runs.contents import CONFIG
from fedflower.runs.deployment import Deployment
from fedflower.runs.folder import require_empty
from fedflower.runs.result import Run
from fedflower.runs.settings import resumed_settings, run_settings
from fedflower.runs.status import Status
from fedflower.server.callback import Callback
from fedflower.server.loop import Engine
from fedflower.server.setup import Server
from fedflower.strategies import tier


def cloud_settings(settings: Settings) -> tuple[Settings, Path | None]:
    """Return a deployed run's settings, and the folder to resume if ``out`` holds such a run."""
    settings, resumed = _with_a_share_for_each(settings), None
    out = Path(settings.out) if settings.out else None
    if out and (out / CONFIG).exists() and Deployment.load(out):
        stated = {key: value for key, value in settings.given.items() if key != "out"}
        if settings.max_clients and "clients" in stated:  # it may have been raised since
            stated["clients"] = run_settings(out, {}).clients
        settings, resumed = resumed_settings(out, stated, repeats_allowed=True), out
    elif out and out.is_dir():
        require_empty(out)  # now, and not once everybody has joined
    values = settings.as_config()
    for key in (
        "attack",
        "fraction-dropouts",
        "fraction-stragglers",
        "client-speeds",
        "ray-address",
        "label-choice",
    ):
        if values[key] not in ("none", "balanced", "equal", "", 0):
            raise setting_error(
                key, values[key], "this is for simulation; leave it out of a deployment."
            )
    return settings, resumed


def _with_a_share_for_each(settings: Settings) -> Settings:
    """Partition a named data set over all the ids that may join."""
    least, most = settings.client_limits
    if most == settings.clients or (settings.has_user_data and most > settings.clients):
        return settings
    return settings.changed({"clients": most, "min-clients": least, "max-clients": most})


class Cloud:
    """A deployed run's server, before its nodes have registered. ``run`` trains it."""

    def __init__(
        self,
        server: Server,
        run: Callable[[Engine, Callback], Run],
        status: Status,
        resumed: Path | None,
    ) -> None:
        self.server, self.settings, self._run, self.status = server, server.settings, run, status
        self.saved, data = Deployment.load(resumed) if resumed else None, server.experiment.dataset
        self._planned = server.experiment.partition.edge
        self._saved_edges = (
            {each.id: each.edge for each in self.saved.members} if self.saved else {}
        )
        if not server.experiment.clients_train:
            raise setting_error(
                "method", self.settings.method, "it needs no clients; use fedflower run."
            )
        training = TrainingSpec(
            settings=public_settings(self.settings),
            classes=data.classes,
            shape=data.shape,
            mean=data.mean,
            std=data.std,
            mirror=data.mirror,
            data="" if self.settings.has_user_data else data.fingerprint,
            arrays=digest_of(server.trainer.weights()),
            buffers=tuple(sorted(server.trainer.buffers)),
            frozen=server.trainer.learner.digest,
            kept_classes=server.experiment.kept_classes,
            pixel_range=data.pixel_range,
        )
        self.spec = NodeSpec(
            run_id=self.saved.run_id if self.saved else secrets.randbits(63),
            max_clients=self.settings.client_limits[1],
            deadline=self.settings.deadline,
            training=training,
        )

    def serve(self, address: str, certs: str | None, say: Callable[[str], None]) -> Run:
        """Listen over gRPC, train with whoever is there, and say goodbye."""
        settings, no_edges = self.settings, self._why_no_real_edges()
        real_edges = self.saved.real_edges if self.saved else None
        admission = Admission(self.spec.max_clients, settings.edges, no_edges, real_edges)
        with listening(
            address, certs, self.spec, admission, say, self.status, self.planned_edge
        ) as nodes:
            strategy = self.server.driver.strategy
            if isinstance(strategy, tier.EdgeOptions) and not no_edges:
                nodes.aggregate_at_edges(strategy, settings.edge_rule)
            run = self.train(nodes.grid, nodes, say, address, certs)
            deployment = self.server.experiment.deployment
            nodes.wait_before_shutdown(deployment.present if deployment else [])
            return run

    def planned_edge(self, client_id: int) -> int:
        """Return the group of a client that is behind no real edge."""
        if (known := self._saved_edges.get(client_id)) is not None:
            return int(known)
        planned = self._planned
        return (
            int(planned[client_id]) if client_id < len(planned) else client_id % self.settings.edges
        )

    def train(
        self,
        grid: Grid,
        nodes: Nodes,
        say: Callable[[str], None],
        listen: str | None = None,
        certs: str | None = None,
    ) -> Run:
        """Wait for the clients, and run the rounds with those that are there in each."""
        limits, deadline = self.settings.client_limits, self.settings.deadline
        membership = Membership(nodes, limits, deadline, say, self.status, self.saved)
        deployment = Deployment([], nodes.real_edges, listen, certs, run_id=self.spec.run_id)
        following = _FollowMembership(self.server, membership, deployment, say)
        return self._run(contextlib.nullcontext(grid), following)

    def _why_no_real_edges(self) -> str | None:
        if self.server.driver.plugin or self.server.driver.kind != "hierarchical":
            return "with the cloud's strategy, clients dial the cloud itself"
        if set(chosen_diagnostics(self.settings)) != {"none"}:
            return "the cloud's diagnostics need clients' updates, which an edge keeps to itself"
        return None


class _FollowMembership(Callback):
    """Hands each round's topology to the server. It comes before the callbacks that write files."""

    def __init__(
        self,
        server: Server,
        membership: Membership,
        deployment: Deployment,
        say: Callable[[str], None],
    ) -> None:
        self._server, self._membership, self._say = server, membership, say
        self._deployment, self._why_too_few = deployment, server.driver.strategy.why_too_few

    def on_run_start(self, run: Run) -> None:
        self._folder, membership = run.path, self._membership
        if self._server.needs_clients:
            topology = membership.wait_for_start(self._why_too_few, run.path)
        else:
            if self._server.owes_closing:
                membership.wait_for_return()
            topology = membership.nodes.topology(list(membership.present.values()))
        self._server.follow(self._current_deployment(), topology)

    def on_round_start(self, state: tier.RoundState, config: ConfigRecord) -> None:
        server, topology = self._server, self._membership.next_round(self._why_too_few)
        if (deployment := self._current_deployment()) != server.experiment.deployment:
            deployment.save(self._folder)
        before, risk = server.driver.bound, server.driver.sampling_risk
        server.follow(deployment, topology)
        if server.driver.sampling_risk not in (risk, None):
            self._say(str(server.driver.sampling_risk))
        if (bound := server.driver.bound).statement != before.statement and bound.statement:
            self._say(bound.statement)
        for warning in sorted(set(bound.warnings) - set(before.warnings)):
            self._say(f"Warning: {warning}")

    def on_round_end(self, run: Run, metrics: Record) -> None:
        tolerated = self._server.driver.bound.always
        metrics["membership"] = self._membership.changes | {"tolerated": tolerated}

    def closing_records(self, grid: Grid) -> closing.Records:
        """Include those that have come during the last round."""
        topology = self._membership.nodes.topology(self._membership.ready())
        self._server.state = dataclasses.replace(self._server.state, topology=topology)
        return {}

    def _current_deployment(self) -> Deployment:
        members, present = self._membership.members, self._membership.present
        return dataclasses.replace(
            self._deployment,
            members=list(members.values()),
            real_edges=self._membership.nodes.real_edges,
            away=[number for number in members if number not in present],
        )

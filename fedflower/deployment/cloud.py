"""What the cloud of a deployment does by either route: check, send the run spec, and train."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from flwr.serverapp import Grid

from fedflower.client import run_spec
from fedflower.client.deployed import digest_of
from fedflower.config.settings import Settings
from fedflower.deployment.following import FollowMembership
from fedflower.deployment.membership import Membership, Nodes
from fedflower.errors import setting_error
from fedflower.runs.deployment import Deployment, Registration
from fedflower.runs.folder import require_empty
from fedflower.runs.result import CONFIG, Run
from fedflower.runs.settings import resumed_settings, run_settings
from fedflower.runs.status import Status
from fedflower.server.callback import Callback
from fedflower.server.loop import Engine
from fedflower.server.setup import Server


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
    for key in ("attack", "fraction-dropouts", "fraction-stragglers", "ray-address"):
        if values[key] not in ("none", "", 0):
            raise setting_error(
                key, values[key], "this is for simulation; leave it out of a deployment."
            )
    return settings, resumed


def _with_a_share_for_each(settings: Settings) -> Settings:
    """Partition a named data set over all the ids that may join."""
    least, most = settings.client_limits
    if most == settings.clients or (settings.own_data and most > settings.clients):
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
        self.run_spec = run_spec.RunSpec(
            settings=run_spec.public_settings(self.settings),
            classes=data.classes,
            shape=data.shape,
            mean=data.mean,
            std=data.std,
            mirror=data.mirror,
            data="" if self.settings.own_data else data.fingerprint,
            arrays=digest_of(server.trainer.weights()),
            buffers=tuple(sorted(server.trainer.buffers)),
            frozen=server.trainer.learner.digest,
            pixel_range=data.pixel_range,
        )

    @property
    def present(self) -> list[Registration]:
        """The clients that took part last."""
        deployment = self.server.experiment.deployment
        return deployment.present if deployment else []

    def attached(self, grid: Grid) -> Grid:
        """Return the Grid, with the run spec added to each message."""
        return run_spec.attached(grid, {run_spec.RECORD: self.run_spec.record()})

    def planned_edge(self, client_id: int) -> int:
        """Return the group of a client that has no edge of its own."""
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
        following = FollowMembership(self.server, membership, say, listen, certs)
        return self._run(contextlib.nullcontext(grid), following)

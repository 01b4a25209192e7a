"""``fedflower cloud``: listening for edges, or for clients that dial the cloud itself."""

import dataclasses
from collections.abc import Callable

from fedflower.client.run_spec import briefing
from fedflower.deployment import discovery
from fedflower.deployment.cloud import Cloud
from fedflower.engines.grpc.certificates import load_credentials
from fedflower.engines.grpc.grid import GrpcGrid, listen
from fedflower.engines.grpc.identity import Identity
from fedflower.runs.deployment import Deployment, Member
from fedflower.runs.result import Run

REJOIN_SECONDS = 120.0  # after which a resumed run goes on with those who are there


def serve_cloud(cloud: Cloud, address: str, certs: str | None, say: Callable[[str], None]) -> Run:
    """Wait for everybody, train, and say goodbye."""
    credentials = load_credentials(certs, "cloud") if certs else None
    door = _Door(cloud, say)
    with listen(address, Identity("cloud"), credentials, admit=door.admit, say=say) as grid:
        say(f"Listening on port {grid.port}, {'with mutual TLS' if certs else 'in plain text'}")
        deployment = cloud.saved or door.gather(grid)
        clients = [Identity("client", member.id) for member in deployment.members]
        edges = [Identity("edge", number) for number in range(cloud.settings.edges)]
        children = edges if deployment.real_edges else clients

        def absent() -> list[str]:
            connected = set(grid.get_node_ids())
            return [str(child) for child in children if child.node_id not in connected]

        if cloud.saved and not cloud.is_finished():
            discovery.wait_for(absent, min(cloud.settings.deadline, REJOIN_SECONDS), say)
        placed = dataclasses.replace(deployment, listen=address, certs=certs)
        run = cloud.train(grid, placed, [client.node_id for client in clients])
        discovery.wait_for(absent, discovery.REDIAL_SECONDS, say)  # so that they hear the goodbye
        return run


class _Door:
    """Decides who may join. The cloud's nodes are all edges, or all clients."""

    def __init__(self, cloud: Cloud, say: Callable[[str], None]) -> None:
        self._cloud, self._settings, self._say = cloud, cloud.settings, say
        self._real_edges = cloud.saved.real_edges if cloud.saved else None
        self._no_edges = cloud.runner.why_no_real_edges()
        self._members: list[Member] = []
        self._roll = discovery.Roll(say)

    def admit(self, node: Identity) -> str | None:
        """Return why a node has no place in this run, if it has none."""
        count = self._settings.edges if node.role == "edge" else self._settings.clients
        if node.role == "edge" and self._no_edges:
            return self._no_edges
        if node.number >= count:
            return f"the run has {node.role}s = {count}, so ids end at {count - 1}"
        if self._real_edges is not None and self._real_edges != (node.role == "edge"):
            if self._real_edges:
                return "this run has real edges, so a client's parent must be one of them"
            return "this run's clients dial the cloud itself, so it has no use for an edge"
        return None

    def gather(self, grid: GrpcGrid) -> Deployment:
        """Return the members, once all of them have joined and loaded their data."""
        discovery.require_all(lambda: self._missing(grid), self._settings.deadline, self._say)
        for node in map(Identity.of_node, grid.get_node_ids()):
            if reason := self.admit(node):
                grid.dismiss(node.node_id, reason)
        return Deployment(sorted(self._members), bool(self._real_edges))

    def _missing(self, grid: GrpcGrid) -> list[str]:
        """Return who is missing. The first kind of node to be complete decides the topology."""
        direct, behind = self._heard(grid)
        where: dict[int, Member] = {}
        twice = [
            f"client-{member.id} to leave edge-{first.edge} or edge-{member.edge}"
            for member in behind
            if (first := where.setdefault(member.id, member)) is not member
        ]
        served, clients = {member.edge for member in behind}, range(self._settings.clients)
        with_edges = [
            *(f"edge-{k} with a client" for k in range(self._settings.edges) if k not in served),
            *(
                f"client-{k}" + " to dial an edge" * (k in direct)
                for k in clients
                if k not in where
            ),
            *twice,
        ]
        without = [f"client-{k}" for k in clients if k not in direct]
        if with_edges and without:
            return with_edges if behind or not (direct or self._no_edges) else without
        self._real_edges = not with_edges
        self._members = behind if self._real_edges else list(direct.values())
        return []

    def _heard(self, grid: GrpcGrid) -> tuple[dict[int, Member], list[Member]]:
        """Return the clients at the cloud, and those behind edges. Ids come from certificates."""
        direct, behind = {}, []
        briefed = briefing(grid, self._cloud.brief)
        for who, members in self._roll.call(briefed, self._settings.deadline).items():
            if who.role == "edge":
                ours = (m for m in members if m.id is not None and m.id < self._settings.clients)
                behind += [member._replace(edge=who.number) for member in ours]
            elif members:
                direct[who.number] = Member(who.number, None, members[0].size)
        return direct, behind

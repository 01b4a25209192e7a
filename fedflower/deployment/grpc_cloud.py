"""``fedflower cloud``: listening for edges, or for clients that dial the cloud itself."""

import dataclasses
from collections.abc import Callable

from fedflower.callbacks.diagnostics import chosen_diagnostics
from fedflower.client.run_spec import attached
from fedflower.deployment import discovery
from fedflower.deployment.cloud import Cloud
from fedflower.engines.grpc.certificates import load_credentials
from fedflower.engines.grpc.grid import GrpcGrid, listen
from fedflower.engines.grpc.identity import Identity
from fedflower.runs.deployment import Deployment, Registration
from fedflower.runs.result import Run

REJOIN_SECONDS = 120.0  # after which a resumed run goes on with those who are there


def serve_cloud(cloud: Cloud, address: str, certs: str | None, say: Callable[[str], None]) -> Run:
    """Wait for everybody, train, and say goodbye."""
    credentials = load_credentials(certs, "cloud") if certs else None
    registrar = _Registrar(cloud, say)
    with listen(address, Identity("cloud"), credentials, admit=registrar.admit, say=say) as grid:
        say(f"Listening on port {grid.port}, {'with mutual TLS' if certs else 'in plain text'}")
        deployment = cloud.saved or registrar.gather(grid)
        clients = [Identity("client", client.id) for client in deployment.members]
        edges = [Identity("edge", number) for number in range(cloud.settings.edges)]
        children = edges if deployment.real_edges else clients

        def absent() -> list[str]:
            connected = set(grid.get_node_ids())
            return [str(child) for child in children if child.node_id not in connected]

        if cloud.saved and not cloud.is_finished():
            discovery.wait_for(absent, min(cloud.settings.deadline, REJOIN_SECONDS), say)
        placed = dataclasses.replace(deployment, listen=address, certs=certs)
        edge_nodes = {str(edge): edge.node_id for edge in edges if deployment.real_edges}
        run = cloud.train(grid, placed, [client.node_id for client in clients], edge_nodes)
        discovery.wait_for(absent, discovery.REDIAL_SECONDS, say)  # so that they hear the goodbye
        return run


def _why_no_real_edges(cloud: Cloud) -> str | None:
    if cloud.server.driver.plugin or cloud.server.driver.kind != "hierarchical":
        return "with the cloud's strategy, clients dial the cloud itself"
    if set(chosen_diagnostics(cloud.settings)) != {"none"}:
        return "the cloud's diagnostics need clients' updates, which an edge keeps to itself"
    return None


class _Registrar:
    """Decides who may join. The cloud's nodes are all edges, or all clients."""

    def __init__(self, cloud: Cloud, say: Callable[[str], None]) -> None:
        self._cloud, self._settings, self._say = cloud, cloud.settings, say
        self._real_edges = cloud.saved.real_edges if cloud.saved else None
        self._no_edges = _why_no_real_edges(cloud)
        self._registrations: list[Registration] = []
        self._discovery = discovery.Discovery(say)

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
        """Return the registered clients, once all of them have joined and loaded their data."""
        discovery.require_all(lambda: self._missing(grid), self._settings.deadline, self._say)
        for node in map(Identity.of_node, grid.get_node_ids()):
            if reason := self.admit(node):
                grid.dismiss(node.node_id, reason)
        return Deployment(sorted(self._registrations), bool(self._real_edges))

    def _missing(self, grid: GrpcGrid) -> list[str]:
        """Return who is missing. The first kind of node to be complete decides the topology."""
        direct, behind = self._heard(grid)
        where: dict[int, Registration] = {}
        twice = [
            f"client-{client.id} to leave edge-{first.edge} or edge-{client.edge}"
            for client in behind
            if (first := where.setdefault(client.id, client)) is not client
        ]
        served, clients = {client.edge for client in behind}, range(self._settings.clients)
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
        self._registrations = behind if self._real_edges else list(direct.values())
        return []

    def _heard(self, grid: GrpcGrid) -> tuple[dict[int, Registration], list[Registration]]:
        """Return the clients at the cloud, and those behind edges. Ids come from certificates."""
        direct, behind = {}, []
        informed = attached(grid, self._cloud.run_spec)
        for who, registrations in self._discovery.query(informed, self._settings.deadline).items():
            if who.role == "edge":
                ours = (
                    m for m in registrations if m.id is not None and m.id < self._settings.clients
                )
                behind += [client._replace(edge=who.number) for client in ours]
            elif registrations:
                direct[who.number] = Registration(who.number, None, registrations[0].size)
        return direct, behind

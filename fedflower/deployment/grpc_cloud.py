"""``fedflower cloud``: listening for edges, or for clients that dial the cloud itself."""

import dataclasses
from collections.abc import Callable

from fedflower.deployment import muster
from fedflower.deployment.brief import briefing
from fedflower.deployment.cloud import Cloud
from fedflower.engines.grpc.certificates import load_credentials
from fedflower.engines.grpc.grid import GrpcGrid, listen
from fedflower.engines.grpc.identity import Identity
from fedflower.runs.deployment import Deployment, Member
from fedflower.runs.result import Run


def serve_cloud(cloud: Cloud, address: str, certs: str | None, say: Callable[[str], None]) -> Run:
    """Wait for everybody, train, and say goodbye."""
    credentials = load_credentials(certs, "cloud") if certs else None
    door = _Door(cloud, say)
    with listen(address, Identity("cloud"), credentials, admit=door.admit, say=say) as grid:
        say(f"Listening on port {grid.port}, {'with mutual TLS' if certs else 'in plain text'}")
        deployment = cloud.saved or door.gather(grid)
        nodes = [Identity("client", member.id).node_id for member in deployment.members]
        return cloud.train(
            grid, dataclasses.replace(deployment, listen=address, certs=certs), nodes
        )


class _Door:
    """Decides who may join. The cloud's nodes are all edges, or all clients."""

    def __init__(self, cloud: Cloud, say: Callable[[str], None]) -> None:
        self._cloud, self._settings, self._say = cloud, cloud.settings, say
        self._real_edges = cloud.saved.real_edges if cloud.saved else None
        self._heard: dict[int, list[Member]] = {}
        self._said: set[str] = set()

    def admit(self, node: Identity) -> str | None:
        """Return why a node has no place in this run, if it has none."""
        count = self._settings.edges if node.role == "edge" else self._settings.clients
        if node.role == "edge" and (reason := self._cloud.runner.why_no_real_edges()):
            return reason
        if node.number >= count:
            return f"the run has {node.role}s = {count}, so ids end at {count - 1}"
        if self._real_edges is not None and self._real_edges != (node.role == "edge"):
            if self._real_edges:
                return "this run has real edges, so a client's parent must be one of them"
            return "this run's clients dial the cloud itself, so it has no use for an edge"
        return None

    def gather(self, grid: GrpcGrid) -> Deployment:
        """Return the members, once all of them have joined and loaded their data."""
        muster.wait_for(lambda: self._missing(grid), self._settings.deadline, self._say)
        members = {member.id: member for each in self._heard.values() for member in each}
        self._real_edges = bool(self._real_edges)
        return Deployment([members[k] for k in sorted(members)], self._real_edges)

    def _missing(self, grid: GrpcGrid) -> list[str]:
        nodes = [Identity.of_node(node) for node in grid.get_node_ids()]
        if any(node.role == "edge" for node in nodes):
            self._real_edges = True
        for node in nodes:
            if reason := self.admit(node):
                grid.dismiss(node.node_id, reason)
        self._listen_to(grid)
        where: dict[int, Member] = {}
        twice = []
        for member in (member for each in self._heard.values() for member in each):
            if (first := where.setdefault(member.id, member)) is not member:
                twice.append(f"client-{member.id} to leave edge-{first.edge} or edge-{member.edge}")
        served = {member.edge for member in where.values()}
        edges = range(self._settings.edges if self._real_edges else 0)
        clients = range(self._settings.clients)
        return [
            *(f"edge-{k} with a client" for k in edges if k not in served),
            *(f"client-{k}" for k in clients if k not in where),
            *twice,
        ]

    def _listen_to(self, grid: GrpcGrid) -> None:
        """Ask the edges, and each client that has not answered yet. Ids come from certificates."""
        connected = grid.get_node_ids()
        known = () if self._real_edges else self._heard.keys() & connected
        self._heard = {node: self._heard[node] for node in known}
        fresh = [node for node in connected if node not in self._heard]
        briefed = briefing(grid, self._cloud.brief)
        for node, answer in muster.ask(briefed, fresh, self._settings.deadline, _number).items():
            who = Identity.of_node(node)
            if isinstance(answer, str):
                if (text := f"{who} cannot take part: {answer}") not in self._said:
                    self._said.add(text)
                    self._say(text)
            elif who.role == "edge":
                ours = (m for m in answer if m.id is not None and m.id < self._settings.clients)
                self._heard[node] = [member._replace(edge=who.number) for member in ours]
            else:
                self._heard[node] = [Member(who.number, None, m.size) for m in answer[:1]]


def _number(node: int) -> int:
    return Identity.of_node(node).number

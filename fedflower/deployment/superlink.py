"""The cloud as a ServerApp on Flower's SuperLink, where edges are groups of SuperNodes."""

import itertools
from collections.abc import Callable

from flwr.serverapp import Grid

from fedflower.client.run_spec import GridWithRecords
from fedflower.deployment.cloud import Cloud
from fedflower.deployment.discovery import Unavailable
from fedflower.deployment.membership import Presence
from fedflower.deployment.registrar import Registrar
from fedflower.errors import InputError
from fedflower.runs.deployment import Registration
from fedflower.runs.result import Run
from fedflower.strategies import tier


def run_on_superlink(cloud: Cloud, grid: Grid, say: Callable[[str], None]) -> Run:
    """Ask each SuperNode for its id, its edge and its size, and train with those that are there."""
    with_spec = GridWithRecords(grid, lambda _: cloud.spec.records())
    return cloud.train(with_spec, _SuperNodes(cloud, with_spec), say)


class _SuperNodes:
    """Each is asked once, when it comes: a message costs a SuperNode a new process."""

    real_edges = False

    def __init__(self, cloud: Cloud, grid: GridWithRecords) -> None:
        self._cloud, self._registrar = cloud, Registrar(grid, lambda _: True, lambda _: None)
        self._ids: dict[int, int] = {}  # by node
        self._has_begun = False

    def list_clients(self) -> Presence:
        heard, others = self._registrar.list_clients(asks_again=False)
        self._ids = {n: k for n, k in self._ids.items() if n in heard and self._has_begun}
        # Those that state an id go first, and the rest take the free ones in order.
        for node in sorted(heard.keys() - self._ids.keys(), key=lambda n: (heard[n].id is None, n)):
            if reason := self._place(node, heard[node]):
                others[node] = Unavailable(state="unfit", reason=reason)
        unfit = [
            f"SuperNode {n} cannot take part: {x.reason}" for n, x in others.items() if x.reason
        ]
        absent = self._cloud.settings.client_limits[0] - len(self._ids)
        if not self._has_begun and 0 < absent <= len(unfit) == len(others):  # nobody else is due
            raise InputError(unfit[0])
        ready = [self._completed(number, heard[node]) for node, number in self._ids.items()]
        return Presence(ready, {f"SuperNode {node}": each for node, each in others.items()})

    def on_start(self) -> None:
        self._has_begun = True

    def topology(self, present: list[Registration]) -> tier.Topology:
        nodes = {number: node for node, number in self._ids.items()}
        clients = (
            tier.Client(
                c.id, nodes.get(c.id, -1 - c.id), f"client-{c.id}", f"edge-{c.edge}", c.size
            )
            for c in present
        )
        return tier.Topology(clients, is_live=True)

    def _place(self, node: int, client: Registration) -> str | None:
        """Give a node its id, or return why it can have none."""
        settings, holders = self._cloud.settings, {k: n for n, k in self._ids.items()}
        number = next(k for k in itertools.count() if k not in holders)
        number = number if client.id is None else client.id
        if number in holders:
            return f"SuperNodes {holders[number]} and {node} both have partition-id={number}."
        if number >= settings.client_limits[1]:
            return "its id is not one of this run's"
        has_edges = self._cloud.server.driver.kind == "hierarchical"
        if has_edges and (client.edge or 0) >= settings.edges:
            return f"its edge is {client.edge}, and the run has edges = {settings.edges}"
        self._ids[node] = number
        return None

    def _completed(self, number: int, client: Registration) -> Registration:
        shares = self._cloud.server.experiment.partition.clients
        size = client.size or (len(shares[number]) if number < len(shares) else None)
        edge = self._cloud.planned_edge(number) if client.edge is None else client.edge
        return client._replace(id=number, edge=edge, size=size)

"""The cloud's nodes over gRPC: edges with their clients, or clients that dial the cloud itself."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from flwr.serverapp import Grid

from fedflower.core.periodic import repeated
from fedflower.deployment import discovery
from fedflower.deployment.discovery import Roll, Sidelined
from fedflower.deployment.membership import SETTLE_SECONDS, Census
from fedflower.deployment.registrar import Registrar
from fedflower.engines.grpc.certificates import load_credentials, watching_expiry
from fedflower.engines.grpc.grid import GrpcGrid, listen
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.grpc.listener import REVOKED
from fedflower.engines.grpc.revocation import Revocations
from fedflower.runs.deployment import Registration
from fedflower.runs.status import AWAY, IDLE, Status
from fedflower.strategies import messaging, tier

EDGE_SECONDS, REVOCATION_SECONDS = 15.0, 1.0
OUTDATED = "its fedflower is too old to follow a changing membership; upgrade it"


@dataclass
class Admission:
    """Who may dial the cloud. Its nodes are all edges or all clients, as the start decides.

    ``no_edges`` says why the run cannot have real edges, if it cannot.
    """

    clients: int | None
    edges: int | None
    no_edges: str | None = None
    real_edges: bool | None = None

    def refusal(self, node: Identity) -> str | None:
        """Return why a node has no place in this run, if it has none."""
        is_edge = node.role == "edge"
        if is_edge and self.no_edges:
            return self.no_edges
        if (count := self.edges if is_edge else self.clients) and node.number >= count:
            return beyond_the_last(node, count)
        if self.real_edges is not None and self.real_edges != is_edge:
            if self.real_edges:
                return "this run has real edges, so a client's parent must be one of them"
            return "this run's clients dial the cloud itself, so it has no use for an edge"
        return None


def beyond_the_last(node: Identity, count: int) -> str:
    """Return the reason to refuse a node whose id is too high."""
    key = "edges" if node.role == "edge" else "max-clients"
    return f"the run has {key} = {count}, so ids end at {count - 1}"


def client_registrar(grid: Grid | None) -> Registrar:
    """Return a parent's registrar. Who a client is comes from its certificate, not its word."""
    return Registrar(
        grid, lambda n: Identity.of_node(n).role == "client", lambda n: Identity.of_node(n).number
    )


def roll_of(registrar: Registrar) -> Roll:
    """Return the clients of a ``client_registrar``, with their sizes of this moment."""
    ready, others = registrar.roll_call(asks_again=True)
    return Roll(
        [Registration(Identity.of_node(n).number, None, each.size) for n, each in ready.items()],
        {Identity.of_node(node).number: each for node, each in others.items()},
    )


class GrpcNodes:
    """``grid`` adds the run's spec to each message. ``planned`` gives a direct client its group."""

    def __init__(
        self,
        links: GrpcGrid,
        grid: Grid,
        admission: Admission,
        revocations: Revocations,
        status: Status,
        planned: Callable[[int], int | None],
    ) -> None:
        self.links, self.grid, self._admission = links, grid, admission
        self._revocations, self._status, self._planned = revocations, status, planned
        self.registrar, self.real_edges = client_registrar(grid), bool(admission.real_edges)
        self._revoked: dict[str, Sidelined] = {}

    def census(self) -> Census:
        """Ask the clients that dial the cloud, and each edge."""
        self.take_up_revocations()
        rolls, others = self._edges_rolls()
        own = roll_of(self.registrar)
        direct = [client._replace(edge=self._planned(client.id)) for client in own.ready]
        behind = [c._replace(edge=k) for k in rolls for c in rolls[k].ready if c.id is not None]
        for roll in (own, *rolls.values()):
            others |= {f"client-{k}": each for k, each in (roll.sidelined or {}).items()}
        if self._admission.real_edges is None:
            self.real_edges = len(behind) >= max(1, len(direct))
            astray = Sidelined("unfit", "some clients dial the cloud and some an edge; choose one")
            others |= {f"client-{c.id}": astray for c in (direct if self.real_edges else behind)}
        revoked, self._revoked = self._revoked, {}
        return Census(behind if self.real_edges else direct, others | revoked)

    def settle(self) -> None:
        """Keep to the kind of node that the run begins with."""
        self._admission.real_edges = self.real_edges
        self.links.announce_work()
        for node in map(Identity.of_node, self.links.get_node_ids()):
            if reason := self._admission.refusal(node):
                self.links.dismiss(node.node_id, reason)

    def topology(self, present: list[Registration]) -> tier.Topology:
        """Return the clients behind their edges, or in their groups."""
        edges = {client.edge for client in present} if self.real_edges else ()
        return tier.Topology(
            (client_of(c.id, f"edge-{c.edge or 0}", c.size) for c in present),
            {f"edge-{k}": Identity("edge", k).node_id for k in edges},
            is_live=True,
        )

    def take_up_revocations(self) -> None:
        """Read the revocation list again, and cut off the cloud's own nodes that are on it."""
        self._revocations.read_file()
        for node in self.links.dismiss_revoked():
            self._revoked[str(node)] = Sidelined("revoked", REVOKED)

    def linger(self, present: list[Registration]) -> None:
        """Give nodes that are dialling time to connect, so that they hear the goodbye."""
        if self._admission.real_edges:
            numbers = (
                range(self._admission.edges) if self._admission.edges else (c.edge for c in present)
            )
            wanted = {Identity("edge", k).node_id for k in numbers}
        else:
            wanted = {Identity("client", client.id).node_id for client in present}
        tier.wait_for_nodes(self.links, wanted.issubset, SETTLE_SECONDS)

    def _edges_rolls(self) -> tuple[dict[int, Roll], dict[str, Sidelined]]:
        edges = [x for x in map(Identity.of_node, self.links.get_node_ids()) if x.role == "edge"]
        queries = [discovery.query(edge.node_id, None, self._revocations.pem) for edge in edges]
        replies = messaging.Exchange(self.grid, queries, window=len(edges), timeout=EDGE_SECONDS)
        rolls, others = {}, {}
        for edge, roll in zip(edges, map(discovery.roll_in, replies), strict=True):
            if isinstance(roll, str) or roll.sidelined is None:
                others[str(edge)] = Sidelined("unfit", roll if isinstance(roll, str) else OUTDATED)
            else:
                rolls[edge.number], self._status.node(str(edge)).state = roll, IDLE
        for name, node in self._status.nodes.items():
            if name.startswith("edge") and name not in map(str, edges) and node.state != "revoked":
                node.state = AWAY
        return rolls, others


def client_of(number: int, edge: str, size: int | None) -> tier.Client:
    """Return a deployed client as a topology lists it."""
    who = Identity("client", number)
    return tier.Client(number, who.node_id, str(who), edge, size)


@contextlib.contextmanager
def listening(
    address: str,
    certs: str | None,
    admission: Admission,
    attach: Callable[[Grid], Grid],
    say: Callable[[str], None],
    status: Status,
    planned: Callable[[int], int | None] = lambda _: None,
) -> Iterator[GrpcNodes]:
    """Be the cloud. Leaving the block says goodbye to the nodes, unless by an exception."""
    credentials = load_credentials(certs, "cloud") if certs else None
    revocations = Revocations(credentials, say)
    with listen(
        address,
        Identity("cloud"),
        credentials,
        admit=admission.refusal,
        say=say,
        is_revoked=revocations.is_revoked,
    ) as links:
        say(f"Listening on port {links.port}, {'with mutual TLS' if certs else 'in plain text'}")
        nodes = GrpcNodes(links, attach(links), admission, revocations, status, planned)

        def check_revocations() -> float:
            nodes.take_up_revocations()
            return REVOCATION_SECONDS

        with (
            repeated(check_revocations, "revocations"),
            watching_expiry(credentials, say),
            nodes.registrar.watching(),
        ):
            yield nodes

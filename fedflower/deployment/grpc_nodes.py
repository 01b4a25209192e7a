"""The cloud's nodes over gRPC: edges with their clients, or clients that dial the cloud itself."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from flwr.app import ConfigRecord, Message

from fedflower.client.run_spec import GridWithRecords, NodeSpec
from fedflower.core.periodic import repeated
from fedflower.deployment import discovery, edge_options
from fedflower.deployment.discovery import ClientList, Unavailable
from fedflower.deployment.membership import SETTLE_SECONDS, Presence
from fedflower.deployment.registrar import Registrar
from fedflower.engines.grpc.certificates import load_credentials, watching_expiry
from fedflower.engines.grpc.grid import GrpcGrid, listen
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.grpc.listener import REVOKED
from fedflower.engines.grpc.revocation import Revocations
from fedflower.engines.internals.flower_messages import CLIENT_APP_RAISED, assume_identity
from fedflower.runs.deployment import Registration
from fedflower.runs.status import AWAY, IDLE, Status
from fedflower.strategies import messaging, tier

EDGE_SECONDS, REVOCATION_SECONDS = 15.0, 1.0
MIXED = Unavailable(
    state="unfit", reason="some clients dial the cloud and some an edge; choose one"
)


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


def refusals(links: GrpcGrid) -> dict[Identity, Unavailable]:
    """Return the nodes that a parent has refused or dismissed since the last call."""
    return {
        node: Unavailable(state="revoked" if reason == REVOKED else "unfit", reason=reason)
        for node, reason in links.take_refusals().items()
    }


def client_registrar(grid: messaging.ManagedGrid | None, links: GrpcGrid) -> Registrar:
    """Return a parent's registrar. A client's id comes from its certificate, not from its reply."""
    return Registrar(
        grid,
        lambda n: Identity.of_node(n).role == "client",
        lambda n: Identity.of_node(n).number,
        links.at_work,
    )


def client_of(number: int, edge: str, size: int | None) -> tier.Client:
    """Return a deployed client as a topology lists it."""
    client = Identity("client", number)
    return tier.Client(number, client.node_id, str(client), edge, size)


class GrpcNodes:
    """The cloud's side of a deployment, for fedflower's run and for a user's app alike.

    ``grid`` adds the run's spec to each message, and the edges' options to those for edges.
    ``planned_edge`` gives a group to a client that dials the cloud.
    """

    def __init__(
        self,
        links: GrpcGrid,
        spec: NodeSpec,
        admission: Admission,
        revocations: Revocations,
        say: Callable[[str], None],
        status: Status,
        planned_edge: Callable[[int], int | None],
    ) -> None:
        self.links, self.grid = links, GridWithRecords(links, self._records_for)
        self.spec, self._admission, self._revocations = spec, admission, revocations
        self._say, self._status, self._planned_edge = say, status, planned_edge
        self.registrar = client_registrar(self.grid, links)
        self.real_edges = bool(admission.real_edges)
        self.min_groups: dict[str, int] = {}  # of each edge that is connected
        self._options: tier.EdgeOptions | None = None
        self._rule_setting: str | None = None
        self._sampling_more: set[str] = set()

    def aggregate_at_edges(
        self, options: tier.EdgeOptions | None, rule_setting: str | None = None
    ) -> None:
        """Have real edges work by these options, or with ``None`` only relay."""
        self._options, self._rule_setting = options, rule_setting

    def list_clients(self) -> Presence:
        """Ask each edge, and the clients that dial the cloud."""
        self.dismiss_revoked()
        behind, unavailable = self._ask_edges()
        ready, others = self.registrar.list_clients(asks_again=True)
        direct = [each._replace(edge=self._planned_edge(each.id)) for each in ready.values()]
        unavailable |= {str(Identity.of_node(node)): each for node, each in others.items()}
        if self._admission.real_edges is None:
            self.real_edges = len(behind) >= max(1, len(direct))
            unavailable |= {
                f"client-{c.id}": MIXED for c in (direct if self.real_edges else behind)
            }
        unavailable = {str(node): why for node, why in refusals(self.links).items()} | unavailable
        if not self.real_edges:
            return Presence(direct, unavailable)
        too_small = self._too_small_edges(behind)
        unavailable |= {f"client-{c.id}": too_small[c.edge] for c in behind if c.edge in too_small}
        return Presence([c for c in behind if c.edge not in too_small], unavailable)

    def on_start(self) -> None:
        """Keep to the kind of node that the run begins with."""
        self._admission.real_edges = self.real_edges
        self.links.announce_work()
        for node in map(Identity.of_node, self.links.get_node_ids()):
            if reason := self._admission.refusal(node):
                self.links.dismiss(node.node_id, reason)

    def topology(self, present: list[Registration]) -> tier.Topology:
        """Return the clients behind their edges, or in their groups."""
        edges = {client.edge for client in present} if self.real_edges else ()
        topology = tier.Topology(
            (client_of(c.id, f"edge-{c.edge or 0}", c.size) for c in present),
            {f"edge-{k}": Identity("edge", k).node_id for k in edges},
            is_live=True,
            min_groups=self.min_groups,
        )
        if self._options:
            asked = tier.edge_sample_sizes(self._options, tier.Topology(topology.clients))
            for edge, size in tier.edge_sample_sizes(self._options, topology).items():
                if size > asked[edge] and edge not in self._sampling_more:
                    self._sampling_more.add(edge)
                    self._say(f"{edge} samples {size} clients, its --min-group, not {asked[edge]}")
        return topology

    def dismiss_revoked(self) -> None:
        """Read the revocation list again, and cut off the cloud's children that are on it."""
        self._revocations.read_file()
        self.links.dismiss_revoked()

    def wait_before_shutdown(self, present: list[Registration]) -> None:
        """Give nodes that are dialling time to connect, so that they hear the goodbye."""
        if not self._admission.real_edges:
            wanted = [Identity("client", client.id) for client in present]
        elif self._admission.edges:
            wanted = [Identity("edge", k) for k in range(self._admission.edges)]
        else:
            wanted = [Identity("edge", client.edge) for client in present]
        node_ids = {node.node_id for node in wanted}
        tier.wait_for_nodes(self.links, node_ids.issubset, SETTLE_SECONDS)

    def _records_for(self, message: Message) -> dict[str, ConfigRecord]:
        records = self.spec.records()
        edge_ids = range(Identity("edge").node_id, Identity("client").node_id)
        if self._options and message.metadata.dst_node_id in edge_ids:
            records[edge_options.RECORD] = edge_options.record_of(self._options, self._rule_setting)
        return records

    def _ask_edges(self) -> tuple[list[Registration], dict[str, Unavailable]]:
        edges = [x for x in map(Identity.of_node, self.links.get_node_ids()) if x.role == "edge"]
        queries = [discovery.query(edge.node_id, None, self._revocations.pem) for edge in edges]
        replies = messaging.Exchange(self.grid, queries, window=len(edges), timeout=EDGE_SECONDS)
        ready: list[Registration] = []
        unavailable, self.min_groups = {}, {}
        for edge, reply in zip(edges, replies, strict=True):
            node, listed = self._status.node(str(edge)), ClientList.of(reply)
            if isinstance(listed, str):
                # Only its own answer makes an edge unfit, which lasts. A lost one gave none.
                if reply.has_content() or reply.error.code == CLIENT_APP_RAISED:
                    unavailable[str(edge)] = Unavailable(state="unfit", reason=listed)
                else:
                    node.state = node.state if node.refused else "busy"
                    self._status.failed(str(edge), self._status.round, listed)
                continue
            node.state, node.refused = IDLE, None
            self.min_groups[str(edge)] = listed.min_group
            ready += [
                c._replace(edge=edge.number) for c in listed.registrations if c.id is not None
            ]
            unavailable |= {f"client-{k}": each for k, each in listed.unavailable.items()}
        connected = {str(Identity.of_node(node_id)) for node_id in self.links.get_node_ids()}
        for name, node in self._status.nodes.items():
            if name.startswith("edge") and name not in connected and not node.refused:
                node.state = AWAY
        return ready, unavailable

    def _too_small_edges(self, clients: list[Registration]) -> dict[int, Unavailable]:
        """Return the aggregating edges that have fewer clients than their ``--min-group``."""
        too_small = {}
        for edge, pool in Counter(c.edge for c in clients).items():
            if self._options and pool < (needed := self.min_groups[f"edge-{edge}"]):
                reason = (
                    f"edge-{edge} has --min-group {needed}, and only {pool} client(s). "
                    f"Connect more clients to it, or start it with --min-group {pool}"
                )
                too_small[edge] = Unavailable(state="alone", reason=reason)
        return too_small


@contextlib.contextmanager
def listening(
    address: str,
    certs: str | None,
    spec: NodeSpec,
    admission: Admission,
    say: Callable[[str], None],
    status: Status,
    planned_edge: Callable[[int], int | None] = lambda _: None,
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
        assume_identity(spec.run_id)
        nodes = GrpcNodes(links, spec, admission, revocations, say, status, planned_edge)

        def check_revocations() -> float:
            nodes.dismiss_revoked()
            return REVOCATION_SECONDS

        with (
            repeated(check_revocations, "revocations"),
            watching_expiry(credentials, say),
            nodes.registrar.watching(),
        ):
            yield nodes

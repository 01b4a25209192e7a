"""``fedflower edge``: a parent to its clients, and a node to the cloud. It needs no torch."""

import itertools
from collections.abc import Callable, Sequence

from flwr.app import ConfigRecord, Message, MessageType

from fedflower.client import closing
from fedflower.client.run_spec import GridWithRecords, NodeSpec
from fedflower.deployment import discovery, edge_options, relay
from fedflower.deployment.discovery import ClientList, ListedClient, Unavailable
from fedflower.deployment.grpc_nodes import beyond_the_last, client_registrar, refusals
from fedflower.deployment.membership import SETTLE_SECONDS
from fedflower.engines.grpc.certificates import Credentials
from fedflower.engines.grpc.grid import GrpcGrid, listen
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.grpc.node import Refusal, serve
from fedflower.engines.grpc.protocol import SILENCE_SECONDS
from fedflower.engines.grpc.revocation import Revocations
from fedflower.errors import InputError
from fedflower.runs.sites import why_withheld
from fedflower.strategies import messaging, tier


def serve_edge(
    parents: Sequence[str | int],
    address: str | int,
    identity: Identity,
    credentials: Credentials | None,
    *,
    rule: str | None,
    min_group: int,
    say: Callable[[str], None],
    patience: float,
) -> None:
    """Listen for clients, and answer the cloud until it says goodbye."""
    revocations = Revocations(credentials, say)
    with listen(
        address, identity, credentials, say=say, is_revoked=revocations.is_revoked
    ) as links:
        say(f"{identity} is listening on port {links.port}")
        edge = _Edge(identity, links, revocations, rule, min_group, say)
        with edge.registrar.watching():
            serve(
                parents,
                identity,
                credentials,
                edge.answer,
                say=say,
                patience=patience,
                on_heartbeat=edge.on_heartbeat,
            )
        # Clients that are dialling get time to connect, so that they hear the goodbye.
        tier.wait_for_nodes(links, lambda ids: set() < edge.known <= ids, SETTLE_SECONDS)


class _Edge:
    """Answers the cloud's messages, which bring the run's spec, the options and the members."""

    def __init__(
        self,
        identity: Identity,
        links: GrpcGrid,
        revocations: Revocations,
        rule: str | None,
        min_group: int,
        say: Callable[[str], None],
    ) -> None:
        self._identity, self._links, self._revocations = identity, links, revocations
        self._rule, self._min_group, self._say = rule, min_group, say
        self.registrar, self.known = client_registrar(None, links), set[int]()
        self._spec: NodeSpec | None = None
        self._server = tier.EdgeServer(tier.EdgeOptions(), min_group)
        self._relay, self._logged = relay.Relay(str(identity), min_group), set[tuple[int, str]]()

    def on_heartbeat(self, sent_at: float) -> None:
        """Draw clients only for as long as the cloud is known to be there."""
        if self._spec is not None:
            self._links.announce_work(until=sent_at + SILENCE_SECONDS)

    def answer(self, message: Message) -> Message:
        """Return the reply to one of the cloud's messages."""
        records = messaging.records_of(message.content, ConfigRecord)
        try:
            spec = NodeSpec.of(message)
            if spec != self._spec:
                self._begin_run(spec)
            if edge_options.RECORD in records:
                del message.content[edge_options.RECORD]
                self._adopt(self._reader.read(records[edge_options.RECORD]))
        except InputError as error:
            raise Refusal(str(error)) from None
        if relay.RECORD in records:
            return self._relay.answer(self._clients, message)
        if discovery.is_query(message):
            if revoked := records["config"].get(discovery.REVOKED_KEY):
                pem = revoked if isinstance(revoked, bytes) else b""
                self._revocations.offer(pem, "from the cloud")
            return self._list_clients(spec.max_clients).reply_to(message)
        if spec.training and closing.is_closing(message):
            return self._close(message, bool(why_withheld(spec.training.settings)))
        return self._run_round(message)

    def _begin_run(self, spec: NodeSpec) -> None:
        """Forget the last run, or the settings that this run had before it was resumed."""
        self._reader = edge_options.OptionsReader(self._rule)
        self._server.clock.close(self._links)
        self._server = tier.EdgeServer(tier.EdgeOptions(), self._min_group)
        self._clients = GridWithRecords(self._links, lambda _: spec.records())
        self._relay.abandon(self._links)
        self.registrar.begin_anew(self._clients)
        self._spec = spec

    def _adopt(self, options: tier.EdgeOptions) -> None:
        privacy = options.edge_privacy
        if privacy and privacy.repeatable and privacy != self._server.options.edge_privacy:
            self._say("Warning: the cloud asks for repeatable noise, which it can subtract")
        self._server.options = options

    def _run_round(self, message: Message) -> Message:
        reply, report = self._server.answer(self._clients, message)
        if message.metadata.message_type == MessageType.EVALUATE and report.all_abstained:
            return reply  # clients need not have test images
        for warning in report.warnings():
            self._say(f"Warning: {warning}")
        return reply

    def _close(self, message: Message, withholds: bool) -> Message:
        reply, missed = closing.pass_on(self._clients, message, withholds=withholds)
        for number, reason in missed.items():
            self._say(f"Warning: client-{number} may not have the final model: {reason}")
        return reply

    def _list_clients(self, max_clients: int | None) -> ClientList:
        """Dismiss the clients that have no place here, and ask the others for their sizes."""
        self._links.dismiss_revoked()
        for node in map(Identity.of_node, self._links.get_node_ids()):
            if max_clients and node.number >= max_clients:
                self._links.dismiss(node.node_id, beyond_the_last(node, max_clients))
        refused = refusals(self._links).items()
        unavailable = {node.number: why for node, why in refused if node.role == "client"}
        # With privacy, whether a client has missed a deadline depends on its data.
        is_private = self._server.options.edge_privacy is not None
        ready, others = self.registrar.list_clients(asks_again=True, busy_is_ready=is_private)
        for node_id, client in others.items():
            number = Identity.of_node(node_id).number
            unavailable.setdefault(number, self._redacted(number, client) if is_private else client)
        self.known |= set(self._links.get_node_ids())
        return ClientList(
            ready=[ListedClient(**each._replace(edge=None)._asdict()) for each in ready.values()],
            unavailable=dict(itertools.islice(unavailable.items(), discovery.MOST_UNAVAILABLE)),
            min_group=self._min_group,
        )

    def _redacted(self, number: int, client: Unavailable) -> Unavailable:
        """Keep a client's reason in this edge's log: it can name its files and classes."""
        if not client.reason:
            return client
        if (number, client.reason) not in self._logged:
            self._logged.add((number, client.reason))
            self._say(f"Warning: client-{number} cannot take part: {client.reason}")
        return Unavailable(state=client.state, reason="with privacy, only its edge's log says why")

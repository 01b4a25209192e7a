"""``fedflower edge``: a parent to its clients, and a node to the cloud. It needs no torch."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from flwr.app import Message, MessageType

from fedflower.client import run_spec
from fedflower.config.settings import Tag
from fedflower.deployment import discovery, edge_options, flower_app, relay
from fedflower.deployment.discovery import Sidelined
from fedflower.deployment.grpc_nodes import beyond_the_last, client_of, client_registrar, roll_of
from fedflower.deployment.membership import SETTLE_SECONDS
from fedflower.engines.grpc.certificates import Credentials
from fedflower.engines.grpc.grid import GrpcGrid, listen
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.grpc.listener import REVOKED
from fedflower.engines.grpc.node import Refusal, serve
from fedflower.engines.grpc.protocol import SILENCE_SECONDS
from fedflower.engines.grpc.revocation import Revocations
from fedflower.errors import InputError
from fedflower.server import aggregation
from fedflower.strategies import tier


def serve_edge(
    parents: Sequence[str | int],
    address: str | int,
    identity: Identity,
    credentials: Credentials | None,
    rule: str | None,
    say: Callable[[str], None],
    patience: float,
) -> None:
    """Listen for clients, and answer the cloud until it says goodbye."""
    revocations = Revocations(credentials, say)
    with listen(
        address, identity, credentials, say=say, is_revoked=revocations.is_revoked
    ) as links:
        say(f"{identity} is listening on port {links.port}")
        edge = _Edge(identity, links, revocations, rule, say)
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
    """Answers the cloud's messages. The cloud tells it the settings, and who counts at it."""

    def __init__(
        self,
        identity: Identity,
        links: GrpcGrid,
        revocations: Revocations,
        rule: str | None,
        say: Callable[[str], None],
    ) -> None:
        self._identity, self._links, self._revocations = identity, links, revocations
        self._rule, self._say, self._relay = rule, say, relay.Relay()
        self.registrar, self.known = client_registrar(None), set[int]()
        self._spec: object = None
        self._is_in_the_run = False
        self._is_private, self._told = False, set[tuple[int, str]]()
        self._server = tier.EdgeServer((), tier.EdgeOptions())

    def on_heartbeat(self, sent_at: float) -> None:
        """Draw clients only for as long as the cloud is known to be there."""
        if self._is_in_the_run:
            self._links.announce_work(until=sent_at + SILENCE_SECONDS)

    def answer(self, message: Message) -> Message:
        """Return the reply to one of the cloud's messages."""
        try:
            self._follow_spec(message)
            if described := message.content.config_records.get(edge_options.RECORD):
                self._options = edge_options.rebuilt(str(described["json"]), self._rule)
        except InputError as error:
            raise Refusal(str(error)) from None
        if relay.RECORD in message.content:
            return self._relay.answer(self._clients, message)
        if message.metadata.message_type == MessageType.QUERY:
            return self._roll_call(message)
        listed: Any = message.content.config_records["members"]
        sizes = (None if size < 0 else size for size in listed["sizes"])
        clients = (
            client_of(k, str(self._identity), n) for k, n in zip(listed["ids"], sizes, strict=True)
        )
        self._server.topology = tier.Topology(clients, is_live=True)
        self._server.options = dataclasses.replace(
            self._options,
            min_train_nodes=listed.get("sampled", 1),
            buffers=listed.get("buffers", self._options.buffers),
        )
        reply, report = self._server.answer(
            self._clients, message, listed.get("timeout", self._deadline)
        )
        for warning in report.warnings():
            self._say(f"Warning: {warning}")
        return reply

    def _follow_spec(self, message: Message) -> None:
        """Begin anew if the message is of another run, or of one with other settings."""
        app, text = flower_app.AppSpec.of(message), run_spec.text_of(message)
        if self._spec is not None and self._spec == (app or text):
            return
        if app:
            self._deadline, self._most, name = app.deadline, app.clients, flower_app.RECORD
            self._is_private = False
        else:
            spec, name = run_spec.read(text), run_spec.RECORD
            settings = spec.settings_for(Tag.EDGE, {"edge-rule": self._rule})
            options = aggregation.tier_options(settings, spec.buffers) | aggregation.edge_options(
                settings
            )
            self._options = tier.EdgeOptions(**options, limits=aggregation.LIMITS)
            self._deadline, self._most = settings.deadline, settings.client_limits[1]
            self._is_private = settings.is_private
        self._spec, self._server = app or text, tier.EdgeServer((), tier.EdgeOptions())
        self._clients = run_spec.attached(self._links, {name: message.content.config_records[name]})
        self._relay.abandon(self._links)
        self.registrar.begin_anew(self._clients)

    def _roll_call(self, message: Message) -> Message:
        if revoked := message.content.config_records["config"].get(discovery.REVOKED):
            self._revocations.offer(
                revoked if isinstance(revoked, bytes) else b"", "from the cloud"
            )
        gone = {
            node.number: Sidelined("revoked", REVOKED) for node in self._links.dismiss_revoked()
        }
        for node in map(Identity.of_node, self._links.get_node_ids()):
            if self._most and node.number >= self._most:
                self._links.dismiss(node.node_id, reason := beyond_the_last(node, self._most))
                gone[node.number] = Sidelined("unfit", reason)
        self._is_in_the_run = True
        ready, others = roll_of(self.registrar)
        self.known |= set(self._links.get_node_ids())
        shown = {number: self._as_sent_up(number, each) for number, each in (others or {}).items()}
        return discovery.registration_reply(ready, message, shown | gone)

    def _as_sent_up(self, number: int, sidelined: Sidelined) -> Sidelined:
        """With privacy, keep a client's own reason here: it can name its files and classes."""
        if not (self._is_private and sidelined.reason):
            return sidelined
        if (number, sidelined.reason) not in self._told:
            self._told.add((number, sidelined.reason))
            self._say(f"Warning: client-{number} cannot take part: {sidelined.reason}")
        return sidelined._replace(reason="with privacy, only its edge's log says why")

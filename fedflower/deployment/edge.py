"""``fedflower edge``: a parent to its clients, and a node to the cloud. It needs no torch."""

from collections.abc import Callable
from typing import Any

from flwr.app import Message, MessageType

from fedflower.client import run_spec
from fedflower.config.tags import Tag
from fedflower.deployment import discovery
from fedflower.engines.grpc.grid import GrpcGrid
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.grpc.node import Refusal
from fedflower.errors import InputError
from fedflower.runs.deployment import Registration
from fedflower.server.aggregation import edge_options, tier_options
from fedflower.strategies import tier


class Edge:
    """Answers the cloud's messages. The cloud tells it the settings and who its clients are."""

    def __init__(self, identity: Identity, rule: str | None, say: Callable[[str], None]) -> None:
        self._identity, self._rule, self._say = identity, rule, say
        self._text: str | None = None
        self._discovery = discovery.Discovery(say)
        self._clients: list[tier.Client] = []
        self._server: tier.EdgeServer | None = None

    def linger(self, grid: GrpcGrid) -> None:
        """Give clients that are dialling time to connect, so that they hear the goodbye."""
        own_clients = {client.node_id for client in self._clients}
        tier.wait_for_nodes(grid, lambda ids: set() < own_clients <= ids, discovery.REDIAL_SECONDS)

    def answer(self, grid: GrpcGrid, message: Message) -> Message:
        """Return the reply to one of the cloud's messages."""
        try:
            spec = run_spec.read(text := run_spec.text_of(message))
            if text != self._text:
                self._settings = spec.settings_for(Tag.EDGE, {"edge-rule": self._rule})
                options = tier_options(self._settings, spec.buffers) | edge_options(self._settings)
                self._options = tier.EdgeOptions(**options)
                self._text, self._server = text, None
        except InputError as error:
            raise Refusal(str(error)) from None
        clients = run_spec.attached(grid, spec)
        if message.metadata.message_type == MessageType.QUERY:
            self._clients, self._server = [], None  # a new run is gathering
            # Who a client is comes from its certificate, not from what it says.
            heard = self._discovery.query(clients, self._settings.deadline).items()
            present = [Registration(who.number, None, said[0].size) for who, said in heard if said]
            return discovery.registration_reply(present, message)
        server = self._server_for(message)
        for node in set(grid.get_node_ids()) - {client.node_id for client in self._clients}:
            grid.dismiss(node, f"the run began without it behind {self._identity}")
        reply, report = server.answer(clients, message, self._settings.deadline)
        for warning in report.warnings():
            self._say(f"Warning: {warning}")
        return reply

    def _server_for(self, message: Message) -> tier.EdgeServer:
        listed: Any = message.content.config_records["members"]
        own_clients = []
        for number, size in zip(listed["ids"], listed["sizes"], strict=True):
            who, edge = Identity("client", number), str(self._identity)
            own_clients.append(
                tier.Client(number, who.node_id, str(who), edge, None if size < 0 else size)
            )
        if self._server is None or own_clients != self._clients:
            self._clients = own_clients
            self._server = tier.EdgeServer(own_clients, self._options)
        return self._server

"""``fedflower edge``: a parent to its clients, and a node to the cloud. It needs no torch."""

from collections.abc import Callable
from typing import Any

from flwr.app import Message, MessageType

from fedflower.client import run_spec
from fedflower.config.settings import Settings
from fedflower.core import registry
from fedflower.deployment import discovery
from fedflower.engines.grpc.grid import GrpcGrid
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.grpc.node import Refusal
from fedflower.errors import InputError
from fedflower.runs.deployment import Member
from fedflower.server.aggregation import COMPRESSORS, build_rule
from fedflower.strategies import enrolment, remote, roster


class Edge:
    """Answers the cloud's messages. The cloud tells it the settings and who its members are."""

    def __init__(self, identity: Identity, rule: str | None, say: Callable[[str], None]) -> None:
        self._identity, self._rule, self._say = identity, rule, say
        self._text: str | None = None
        self._roll = discovery.Roll(say)
        self._members: list[roster.Party] = []
        self._strategy: remote.EdgeStrategy | None = None

    def linger(self, grid: GrpcGrid) -> None:
        """Give clients that are dialling time to connect, so that they hear the goodbye."""
        members = {party.node_id for party in self._members}
        enrolment.wait_for_nodes(grid, lambda ids: set() < members <= ids, discovery.REDIAL_SECONDS)

    def answer(self, grid: GrpcGrid, message: Message) -> Message:
        """Return the reply to one of the cloud's messages."""
        try:
            brief = run_spec.read(text := run_spec.text_of(message))
            if text != self._text:
                self._settings = brief.settings_for(run_spec.FOR_EDGES, {"edge-rule": self._rule})
                self._options = _options(self._settings, brief)
                self._text, self._strategy = text, None
        except InputError as error:
            raise Refusal(str(error)) from None
        clients = run_spec.briefing(grid, brief)
        if message.metadata.message_type == MessageType.QUERY:
            self._members, self._strategy = [], None  # a new run is gathering
            # Who a client is comes from its certificate, not from what it says.
            heard = self._roll.call(clients, self._settings.deadline).items()
            present = [Member(who.number, None, said[0].size) for who, said in heard if said]
            return discovery.introduction(present, message)
        strategy = self._strategy_for(message)
        for node in set(grid.get_node_ids()) - {party.node_id for party in self._members}:
            grid.dismiss(node, f"the run began without it behind {self._identity}")
        reply, report = strategy.answer(clients, message, self._settings.deadline)
        for warning in report.warnings():
            self._say(f"Warning: {warning}")
        return reply

    def _strategy_for(self, message: Message) -> remote.EdgeStrategy:
        listed: Any = message.content.config_records["members"]
        members = []
        for number, size in zip(listed["ids"], listed["sizes"], strict=True):
            who, edge = Identity("client", number), str(self._identity)
            members.append(
                roster.Party(number, who.node_id, str(who), edge, None if size < 0 else size)
            )
        if self._strategy is None or members != self._members:
            self._members = members
            self._strategy = remote.EdgeStrategy(
                members, self._settings.edge_rounds, **self._options
            )
        return self._strategy


def _options(settings: Settings, brief: run_spec.Brief) -> dict[str, Any]:
    return {
        "edge_rule": build_rule("edge-rule", settings.edge_rule),
        "fraction_train": settings.share_drawn,
        "client_compression": registry.build(
            "client-compression", settings.client_compression, COMPRESSORS
        ),
        "edge_compression": registry.build(
            "edge-compression", settings.edge_compression, COMPRESSORS
        ),
        "edge_quorum": settings.edge_quorum,
        "too_few": settings.too_few,
        "buffers": brief.buffers,
        "seed": settings.seed,
    }

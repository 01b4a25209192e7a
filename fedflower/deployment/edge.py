"""``fedflower edge``: a parent to its clients, and a node to the cloud. It needs no torch."""

from collections.abc import Callable
from typing import Any

from flwr.app import Message, MessageType

from fedflower import parts
from fedflower.deployment import brief as briefs
from fedflower.deployment import muster
from fedflower.engines.grpc.grid import GrpcGrid
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.grpc.node import Refusal
from fedflower.errors import InputError
from fedflower.federation.aggregation import COMPRESSORS, build_rule
from fedflower.runs.deployment import Member
from fedflower.settings import Settings
from fedflower.strategies import remote, roster


class Edge:
    """Answers the cloud's messages. The cloud tells it the settings and who its members are."""

    def __init__(self, identity: Identity, rule: str | None, say: Callable[[str], None]) -> None:
        self._identity, self._rule, self._say = identity, rule, say
        self._text: str | None = None
        self._heard: dict[int, Member] = {}
        self._members: list[roster.Party] = []
        self._strategy: remote.EdgeStrategy | None = None

    def admit(self, node: Identity) -> str | None:
        """Return why a client has no place here, once the run has begun."""
        if self._members and node.node_id not in {party.node_id for party in self._members}:
            return f"the run began without {node} behind {self._identity}"
        return None

    def answer(self, grid: GrpcGrid, message: Message) -> Message:
        """Return the reply to one of the cloud's messages."""
        try:
            brief = briefs.read(text := briefs.text_of(message))
            if text != self._text:
                self._settings = brief.settings_for(briefs.FOR_EDGES, {"edge-rule": self._rule})
                self._options = _options(self._settings, brief)
                self._text, self._heard, self._members, self._strategy = text, {}, [], None
        except InputError as error:
            raise Refusal(str(error)) from None
        if message.metadata.message_type == MessageType.QUERY:
            self._members, self._strategy = [], None  # a new run is gathering
            return muster.introduction(self._ask(grid, brief), message)
        strategy = self._strategy_for(message)
        for node in map(Identity.of_node, grid.get_node_ids()):
            if reason := self.admit(node):
                grid.dismiss(node.node_id, reason)
        clients = briefs.briefing(grid, brief)
        reply, report = strategy.answer(clients, message, self._settings.deadline)
        for warning in report.warnings():
            self._say(f"Warning: {warning}")
        return reply

    def _ask(self, grid: GrpcGrid, brief: briefs.Brief) -> list[Member]:
        connected = grid.get_node_ids()
        self._heard = {node: self._heard[node] for node in connected if node in self._heard}
        fresh = [node for node in connected if node not in self._heard]
        clients, deadline = briefs.briefing(grid, brief), self._settings.deadline
        answers = muster.ask(clients, fresh, deadline, lambda node: Identity.of_node(node).number)
        for node, answer in answers.items():
            who = Identity.of_node(node)
            if isinstance(answer, str) or len(answer) != 1:
                self._say(f"{who} cannot take part: {answer}")
            else:  # who it is comes from its certificate, not from what it says
                self._heard[node] = Member(who.number, None, answer[0].size)
        return list(self._heard.values())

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


def _options(settings: Settings, brief: briefs.Brief) -> dict[str, Any]:
    return {
        "edge_rule": build_rule("edge-rule", settings.edge_rule),
        "fraction_train": settings.share_drawn,
        "client_compression": parts.build(
            "client-compression", settings.client_compression, COMPRESSORS
        ),
        "edge_compression": parts.build("edge-compression", settings.edge_compression, COMPRESSORS),
        "edge_quorum": settings.edge_quorum,
        "too_few": settings.too_few,
        "buffers": brief.buffers,
        "seed": settings.seed,
    }

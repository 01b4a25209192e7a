"""The hierarchical strategy cut in two, for edges that are processes of their own.

An edge plays the edge rounds of a strategy that has only that edge, and replies with what a
simulated edge hands the cloud. The cloud takes the same step on those replies. So both ways
give the same model.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from flwr.app import (
    ArrayRecord,
    ConfigRecord,
    Error,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from flwr.serverapp import Grid

from . import accounts
from .enrolment import wait_for_named
from .errors import BadReplyError
from .exchange import UNKNOWN_ERROR, InOrder, address, unaddressed
from .hierarchical import HierarchicalStrategy
from .layout import Arrays, from_record
from .replies import mean_metrics, reason_of
from .roster import Party, Roster, draw, stream
from .rounds import Drop, Place, RoundReport, RoundState

ROUNDS_REMEMBERED = 3  # a resumed cloud may ask for a round again
FAULT = "fault"


class EdgeStrategy(HierarchicalStrategy):
    """One edge: a Grid to its clients, and a node to the cloud."""

    def __init__(self, members: Sequence[Party], edge_rounds: int, **options: Any) -> None:
        super().__init__(1, edge_rounds, window=len(members), **options)
        self.use_roster(Roster(members))
        self._memories: dict[int, Arrays] = {}
        self._reply: Message | None = None
        self._asked: Sequence[int] = ()

    def answer(self, grid: Grid, message: Message, timeout: float) -> tuple[Message, RoundReport]:
        """Play the edge rounds, or the evaluation, that the cloud asks for."""
        config = dict(message.content.config_records["config"])
        number, arrays = int(str(config.pop("server-round"))), message.content["arrays"]
        assert isinstance(arrays, ArrayRecord)
        if message.metadata.message_type == MessageType.EVALUATE:
            self._asked = config.pop("parties")  # type: ignore[assignment]
            state = RoundState(number, from_record(arrays))
            report = self.evaluate_round(grid, state, ConfigRecord(config), timeout)
            return Message(RecordDict({"report": accounts.pack(report)}), reply_to=message), report
        before = max((each for each in self._memories if each < number), default=None)
        state = RoundState(number - 1, from_record(arrays), self._memories.get(before or 0, {}))
        state, report = self.train_round(grid, state, ConfigRecord(config), timeout)
        if before is None and number > 1 and state.memory.keys() - {"counts"}:
            report.notes.append(f"{self._name}: it has restarted, so its rule's state begins anew")
        kept = sorted(each for each in self._memories if each < number)[1 - ROUNDS_REMEMBERED :]
        self._memories = {each: self._memories[each] for each in kept} | {number: state.memory}
        reply, self._reply = self._reply, None
        assert reply is not None
        content = RecordDict() if reply.has_error() else reply.content
        content["report"] = packed = accounts.pack(report)
        if reply.has_error():
            packed[FAULT] = reply.error.reason or ""
        return Message(content, reply_to=message), report

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send the model to those of this edge's clients that the cloud drew."""
        entries, asked = {**config, "server-round": server_round}, set(self._asked)
        parties = (party for party in self._roster.parties if party.id in asked)
        return [address(party, MessageType.EVALUATE, arrays, entries) for party in parties]

    @property
    def _name(self) -> str:
        return self._roster.parties[0].edge

    def _cloud_step(self, number: int, uplinks: Iterable[tuple[str, Message]]) -> None:
        [(_, self._reply)] = uplinks


class CloudStrategy(HierarchicalStrategy):
    """The cloud, whose Grid has the edges for nodes. Its roster still lists their clients."""

    def __init__(self, nodes: Mapping[str, int], edge_rounds: int, **options: Any) -> None:
        super().__init__(len(nodes), edge_rounds, **options)
        self.window = len(nodes)
        self._nodes, self._exchanges = dict(nodes), 1
        self._order: dict[int, int] = {}

    def use_roster(self, roster: Roster) -> None:
        """Work with these clients' edges and no others."""
        super().use_roster(roster)
        self._order = {self._nodes[edge]: place for place, edge in enumerate(roster.edges)}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send each edge the cloud's model."""
        current = self._ensure_round(arrays, grid)
        self._begin_cloud_step(server_round, arrays)
        entries = {**config, **current.config, "server-round": server_round}
        edges = self._roster.edges
        return [self._to_edge(edge, MessageType.TRAIN, arrays, entries) for edge in edges]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Combine the edges' models, and take over what they report of their clients."""
        uplinks = self._reported(replies, self._report, evaluation=False)
        return self._cloud_step(server_round, uplinks), self._end_exchange()

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Draw among all clients, and ask each edge for its share of them."""
        if not self.fraction_evaluate:
            return []
        rng = stream(self.seed, "evaluate", server_round)
        asked: dict[str, list[int]] = {}
        for party in draw(self._roster.parties, self.fraction_evaluate, rng):
            asked.setdefault(party.edge, []).append(party.id)
        entries = {**config, "server-round": server_round}
        return [
            self._to_edge(edge, MessageType.EVALUATE, arrays, entries | {"parties": parties})
            for edge, parties in asked.items()
        ]

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Average the clients' metrics that the edges pass on."""
        report = self._evaluation
        for edge, reply in self._reported(replies, report, evaluation=True):
            if reply.has_error():
                report.dropped.append(Drop(Place("evaluation"), edge, reason_of(reply)))
        return mean_metrics((answer.examples, answer.metrics) for answer in report.answers)

    def _enrol(self, grid: Grid, timeout: float) -> None:
        if not self._waited:
            wait_for_named(grid, self._order, timeout)
            self._waited = True

    def _position(self, node_id: int) -> int:
        return self._order[node_id]

    def _exchange(
        self, grid: Grid, messages: Iterable[Message], arrays: ArrayRecord, timeout: float
    ) -> Iterable[Message]:
        # An edge may wait out the deadline in each edge round, and once more for clients to join.
        return super()._exchange(grid, messages, arrays, timeout * (self.edge_rounds + 2))

    def _to_edge(
        self, edge: str, kind: str, arrays: ArrayRecord, config: dict[str, Any]
    ) -> Message:
        members = self._roster.edges[edge]
        sizes = [-1 if party.size is None else party.size for party in members]
        roster = ConfigRecord({"ids": [party.id for party in members], "sizes": sizes})
        content = RecordDict({"arrays": arrays, "config": ConfigRecord(config), "members": roster})
        return Message(content, self._nodes[edge], kind)

    def _reported(
        self, replies: Iterable[Message], report: RoundReport, *, evaluation: bool
    ) -> Iterator[tuple[str, Message]]:
        """Add each edge's account to the report, and yield its reply or what is wrong with it."""
        assert isinstance(replies, InOrder)
        names = {node: edge for edge, node in self._nodes.items()}
        for reply in replies:
            edge, fault = names[reply.metadata.src_node_id], None
            if reply.has_content():
                record = reply.content.config_records.get("report", ConfigRecord())
                tier = "evaluation" if evaluation else edge
                try:
                    accounts.merge(record, report, tier, self._roster.edges[edge])
                    fault = record.get(FAULT)
                except BadReplyError as error:
                    fault = str(error)
            yield edge, reply if fault is None else unaddressed(Error(UNKNOWN_ERROR, str(fault)))

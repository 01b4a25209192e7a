"""Edges that are processes of their own: the cloud's children, and each edge's own side.

An edge runs ``LocalEdges`` with itself alone, and sends up the update that a simulated edge
hands the cloud. So both ways give the same model.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid

from ..errors import BadReplyError
from ..messaging import Arrays, Exchange, ModelSpec, from_record
from ..messaging.exchange import InOrder
from ..messaging.replies import NoUpdate, Update, last_line, reason_of
from ..messaging.stragglers import Stragglers
from . import edge_report
from .clients import Clients
from .discovery import wait_for_topology
from .edge_samples import edge_sample_sizes
from .local_edges import LocalEdges
from .options import EdgeOptions
from .round import Round
from .rule import TierRule
from .state import CLOUD, EVALUATION, Failure, RoundReport
from .statistics import MethodRequest
from .topology import Client, Topology

ROUNDS_REMEMBERED = 3  # a resumed cloud may ask for a round again
FAULT = "fault"


class RemoteEdges(Clients):
    """The cloud's side. Its Grid has the edges for nodes, and a round is one exchange."""

    def __init__(self, current: Round, options: EdgeOptions) -> None:
        super().__init__(current, 1)
        self.edge_uplink = current.edge_uplink(options)
        self._edge_rounds = options.edge_rounds
        self._sampled = edge_sample_sizes(options, current.topology)

    def deadline(self, timeout: float) -> float:
        """Let an edge wait out the timeout in each edge round, and for clients to join."""
        return timeout * (self._edge_rounds + 2)

    def train_messages(self, arrays: ArrayRecord, config: Mapping[str, Any]) -> list[Message]:
        """Send each edge the cloud's model."""
        entries = {**config, "server-round": self.round.server_round}
        edges = self.round.topology.edges
        messages = [self._to(edge, MessageType.TRAIN, arrays, entries) for edge in edges]
        for message in messages:
            self.round.request.write(message.content)
        return messages

    def updates(self, replies: Iterable[Message]) -> Iterable[Update | NoUpdate]:
        """Yield each edge's update, and take over what it reports of its clients."""
        for edge, (reply,) in self.round.by_tier(replies):
            failure = self._merge_report(edge, reply, edge)
            yield self.round.screened(
                CLOUD, failure or self.edge_uplink.read(edge, reply, self.round.model)
            )

    def evaluate_messages(
        self, sampled: Sequence[Client], model: ArrayRecord, config: Mapping[str, Any]
    ) -> list[Message]:
        """Ask each edge for its share of the sampled clients."""
        return [
            self._to(edge, MessageType.EVALUATE, model, {**config, "parties": [c.id for c in own]})
            for edge, own in Topology(sampled).edges.items()
        ]

    def collect_evaluation(self, replies: Iterable[Message]) -> None:
        """Add the clients' results that the edges pass on to the report."""
        for edge, (reply,) in self.round.by_tier(replies):
            if failure := self._merge_report(edge, reply, EVALUATION.tier):
                self.round.report.failures.append(Failure(EVALUATION, *failure))

    def _to(self, edge: str, kind: str, arrays: ArrayRecord, config: dict[str, Any]) -> Message:
        clients = self.round.topology.edges[edge]
        sizes = [-1 if client.size is None else client.size for client in clients]
        listed = ConfigRecord({"ids": [client.id for client in clients], "sizes": sizes})
        listed.update(sampled=self._sampled.get(edge, 1), buffers=sorted(self.round.spec.buffers))
        listed.update({"timeout": float(self.round.timeout)} if self.round.timeout else {})
        content = RecordDict({"arrays": arrays, "config": ConfigRecord(config), "members": listed})
        return Message(content, self.round.topology.edge_nodes[edge], kind)

    def _merge_report(self, edge: str, reply: Message, tier: str) -> NoUpdate | None:
        if reply.has_error():
            return NoUpdate(edge, reason_of(reply))
        record = reply.content.config_records.get("report", ConfigRecord())
        current, options, known = self.round, self.round.options, len(self.round.report.results)
        clients = current.topology.edges[edge]
        try:
            edge_report.merge(
                record, current.report, tier, clients, options.limits, self._edge_rounds
            )
        except BadReplyError as error:
            return NoUpdate(edge, str(error))
        if options.train_metrics_aggr_fn or options.evaluate_metrics_aggr_fn:
            for result in filter(lambda each: each.examples, current.report.results[known:]):
                metrics = MetricRecord({**result.metrics, options.weighted_by_key: result.examples})
                current.records.append(RecordDict({"metrics": metrics}))
        return NoUpdate(edge, last_line(str(record[FAULT]))) if FAULT in record else None


class EdgeServer:
    """An edge's side: a Grid to its clients, and a node to the cloud.

    ``topology`` and ``options`` may be replaced between rounds. The rule's state stays.
    """

    def __init__(self, clients: Sequence[Client], options: EdgeOptions) -> None:
        self.topology, self.options = Topology(clients), options
        self._memories: dict[int, Arrays] = {}  # after each of the last rounds
        self._rules: dict[str, TierRule] = {}

    def answer(self, grid: Grid, message: Message, timeout: float) -> tuple[Message, RoundReport]:
        """Run the edge rounds, or the evaluation, that the cloud asks for."""
        config: dict[str, Any] = dict(message.content.config_records["config"])
        arrays, clients = message.content.array_records["arrays"], self.topology.clients
        model = from_record(arrays)
        spec = ModelSpec(model, self.options.buffers)
        current = Round(self.options, int(config["server-round"]), model, spec, self.topology)
        current.request = MethodRequest.read(message.content)
        current.is_available = functools.partial(Stragglers().is_available, grid)

        def send(messages: list[Message]) -> InOrder:
            messages.sort(key=lambda each: current.position(each.metadata.dst_node_id))
            return InOrder(Exchange(grid, messages, window=len(clients), timeout=timeout))

        if message.metadata.message_type == MessageType.EVALUATE:
            asked, children = set(config.pop("parties")), Clients(current, 1)
            sampled = [client for client in clients if client.id in asked]
            children.collect_evaluation(send(children.evaluate_messages(sampled, arrays, config)))
            content = RecordDict({"report": edge_report.pack(current.report)})
        else:
            if not self._memories:
                wait_for_topology(grid, self.topology, timeout)
            with self._remembering(current):
                edges = LocalEdges(current, self.options)
                for current.sub_round in range(1, edges.sub_rounds + 1):
                    [edge] = edges.aggregate(send(edges.train_messages(arrays, config)))
            report = edge_report.pack(current.report)
            if isinstance(update := edges.update_of(edge), NoUpdate):
                report[FAULT] = update.reason
            content = RecordDict() if isinstance(update, NoUpdate) else edges.content_of(update)
            content["report"] = report
        return Message(content, reply_to=message), current.report

    @contextlib.contextmanager
    def _remembering(self, current: Round) -> Iterator[None]:
        """Begin from the state that the round before left, and keep this round's."""
        earlier = sorted(each for each in self._memories if each < current.server_round)
        if max(self._memories, default=0) != current.server_round - 1:
            self._rules = {}  # they are built again, from the memory
        current.memory, current.rules = (
            dict(self._memories[earlier[-1]] if earlier else {}),
            self._rules,
        )
        yield
        for rule in self._rules.values():
            rule.save(current.memory)
        if not earlier and current.server_round > 1 and current.memory.keys() - {"counts"}:
            [edge] = self.topology.edges
            current.report.notes.append(
                f"{edge}: it has restarted, so its rule's state begins anew"
            )
        self._memories = {each: self._memories[each] for each in earlier[1 - ROUNDS_REMEMBERED :]}
        self._memories[current.server_round] = current.memory

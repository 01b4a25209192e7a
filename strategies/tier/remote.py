"""Edges that are processes of their own: the cloud's side of the link, and each edge's.

An edge process runs the same ``Tier`` as a simulated edge, and sends up the update that the
simulated one hands the cloud. So both ways give the same model.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from ..errors import BadReplyError
from ..messaging import Arrays, Exchange, ManagedGrid, ModelSpec, from_record, managed, reason_of
from ..report import CLOUD, EVALUATION, Failure, Place, RoundReport
from ..state import RoundState
from ..topology import Client, Topology
from . import edge_report
from .children import Clients, Nodes, Running, in_order
from .clocks import WAIT_FOR_ALL, WallClock
from .context import RoundContext
from .edges import edge_sample_sizes, edge_tiers
from .options import EdgeOptions
from .rule import Rules
from .statistics import MethodRequest
from .tier import Tier
from .update import MODEL, NoUpdate, Step, Update
from .uplink import Uplink

ROUNDS_REMEMBERED = 3  # a resumed cloud may ask for a round again
MEMBERS, REPORT = "members", "report"


def replies_per_edge(options: EdgeOptions, topology: Topology) -> int:
    """Return the most replies of clients that one edge's update can stand for."""
    return options.edge_rounds * max(map(len, topology.edges.values()), default=1)


class RemoteEdges(Nodes):
    """The cloud's side. Its Grid has the edges for nodes, and a cloud round is one exchange."""

    def __init__(self, context: RoundContext, options: EdgeOptions, topology: Topology) -> None:
        replies = replies_per_edge(options, topology)
        super().__init__(context, CLOUD.tier, options.edge_compression, replies)
        self._options, self._topology = options, topology
        self._sampled = edge_sample_sizes(options, topology)
        self.members = {  # to the cloud, an edge is a client
            topology.edge_nodes[edge]: Client(own[0].id, topology.edge_nodes[edge], edge, self.tier)
            for edge, own in topology.edges.items()
        }

    def place(self, step: Step) -> Place:
        return CLOUD

    def train_message(self, step: Step, child: Client, model: ArrayRecord, config: Any) -> Message:
        entries = {**config, "server-round": step.server_round}
        clients = self._topology.edges[child.name]
        message = self._message(child.name, MessageType.TRAIN, clients, model, entries)
        self.context.request.write(message.content)
        return message

    def read(self, child: Client, reply: Message, model: Arrays) -> Update | NoUpdate:
        failure = self._merge_report(child.name, reply, child.name)
        return failure or self.uplink.read(child.name, reply, model)

    def record(self, place: Place, update: Update) -> None:
        if update.weight:  # the clients that made an edge abstain are in the report already
            super().record(place, update)

    def evaluation_messages(
        self, sample: Sequence[Client], model: ArrayRecord, config: Mapping[str, Any]
    ) -> list[Message]:
        """Return the messages that ask each edge for its share of the sampled clients."""
        shares = Topology(sample).edges.items()
        return [self._message(e, MessageType.EVALUATE, own, model, config) for e, own in shares]

    def record_evaluation(self, reply: Message) -> None:
        """Add the clients' results that an edge passes on to the report."""
        edge = self.members[reply.metadata.src_node_id].name
        if failure := self._merge_report(edge, reply, EVALUATION.tier):
            self.context.report.failures.append(Failure(EVALUATION, *failure))

    def _message(
        self, edge: str, kind: str, clients: Sequence[Client], model: ArrayRecord, config: Any
    ) -> Message:
        """Return an edge's message. It hands over the clients that count there in this round."""
        members = {
            "edge": edge,
            "ids": [client.id for client in clients],
            "nodes": [str(client.node_id) for client in clients],  # they need all 64 bits
            "names": [client.name for client in clients],
            "sizes": [-1 if client.size is None else client.size for client in clients],
            "sampled": self._sampled.get(edge, 1),
            "buffers": sorted(self.context.spec.buffers),
            "timeout": float(self.context.timeout),
        }
        records = {"config": ConfigRecord(config), MEMBERS: ConfigRecord(members)}  # type: ignore[arg-type]
        return Message(
            RecordDict({"arrays": model, **records}), self._topology.edge_nodes[edge], kind
        )

    def _merge_report(self, edge: str, reply: Message, tier: str) -> NoUpdate | None:
        if reply.has_error():
            return NoUpdate(edge, reason_of(reply))
        record, clients = reply.content.get(REPORT), self._topology.edges[edge]
        bounds = self._options.limits, self._options.edge_rounds
        try:
            fault = edge_report.merge(record, self.context.report, tier, clients, *bounds)
        except BadReplyError as error:
            fault = str(error)
        return None if fault is None else NoUpdate(edge, fault)


class EdgeServer:
    """An edge's side: it answers the cloud's messages, over a Grid to its clients.

    It sends up no payload that rests on fewer than ``min_group`` clients' updates. ``options`` may
    be replaced between rounds, and the rule's state stays.
    """

    def __init__(self, options: EdgeOptions, min_group: int = 1) -> None:
        self.options, self._min_group = options, min_group
        self._states: dict[int, RoundState] = {}  # after each of the last rounds
        self._rules, self.clock = Rules(), WallClock()

    def answer(self, grid: Grid, message: Message) -> tuple[Message, RoundReport]:
        """Run the edge rounds, or the evaluation, that the cloud asks for."""
        content, grid = message.content, managed(grid)
        members: Any = content[MEMBERS]
        config: Any = content["config"]
        record: Any = content["arrays"]
        listed = zip(*(members[key] for key in ("ids", "nodes", "names", "sizes")), strict=True)
        topology = Topology(
            (
                Client(number, int(node), name, members["edge"], None if size < 0 else size)
                for number, node, name, size in listed
            ),
            is_live=True,
            min_groups={members["edge"]: self._min_group},
        )
        step = Step(int(config["server-round"]))
        options = copy.copy(self.options)
        options.min_train_nodes = members["sampled"]
        if config.get(WAIT_FOR_ALL):
            options.schedule = None
        context = RoundContext(
            options,
            ModelSpec(from_record(record), members["buffers"]),
            self._state_before(step.server_round),
            self._rules,
            MethodRequest.read(content),
            unavailable=grid.unavailable,
            timeout=members["timeout"],
            grid=grid,
        )
        is_hiding = options.edge_privacy or options.secure_aggregation
        if message.metadata.message_type == MessageType.EVALUATE and is_hiding:
            refusal = "with privacy, it passes on no evaluation, which has no noise and no mask"
            answer = RecordDict({REPORT: edge_report.pack(context.report, refusal)})
        elif message.metadata.message_type == MessageType.EVALUATE:
            clients = Clients(context, members["edge"], topology.by_node)
            messages = clients.evaluation_messages(topology.clients, record, config)
            if options.schedule:
                messages = self.clock.of_idle_clients(grid, messages)
            for reply in _exchange(grid, messages, context):
                clients.record_evaluation(reply)
            answer = RecordDict({REPORT: edge_report.pack(context.report)})
        else:
            answer = self._train(grid, context, options, topology, step, content)
        return Message(answer, reply_to=message), context.report

    def _train(
        self,
        grid: ManagedGrid,
        context: RoundContext,
        options: EdgeOptions,
        topology: Topology,
        step: Step,
        content: Any,
    ) -> RecordDict:
        if max(self._states, default=0) != step.server_round - 1:
            self._rules.clear()  # they are built again, from the state
        [edge] = edge_tiers(context, options, topology, self.clock)
        running = Running(edge.run(from_record(content["arrays"]), step, {}))
        while not running.result:
            [batch] = running.batches()
            messages = in_order(batch.messages(content["config"]), [batch.nodes], outgoing=True)
            running.deliver(_exchange(grid, messages, context))
        update = self._without_small_groups(edge, running.result, context.report)
        if edge.senders and (isinstance(update, NoUpdate) or not update.weight):
            self._rules.clear()  # or a rule's momentum would send up later what was withheld
        self._remember(step.server_round, context, edge.name)
        if isinstance(update, NoUpdate):
            return RecordDict({REPORT: edge_report.pack(context.report, update.reason)})
        uplink = Uplink(context.payloads(), options, options.edge_compression)
        answer = uplink.write_compressed(update, step, edge.id)
        answer[REPORT] = edge_report.pack(context.report)
        return answer

    def _without_small_groups(
        self, edge: Tier, update: Update | NoUpdate, report: RoundReport
    ) -> Update | NoUpdate:
        if isinstance(update, NoUpdate):
            return update
        payloads = {}
        for name, arrays in update.payloads.items():
            group = len({each.sender for each in edge.senders if name in each.payloads})
            why = f"the {name} of {group} client(s), since it has --min-group {self._min_group}"
            if group >= self._min_group:
                payloads[name] = arrays
            elif name == MODEL and len({each.party for each in report.results}) < self._min_group:
                return NoUpdate(edge.name, f"it withheld {why}")
            else:
                report.notes.append(f"{edge.name}: withheld {why}")
        # If enough clients replied, their abstentions are no fault, and the edge abstains too.
        return update._replace(payloads=payloads) if MODEL in payloads else Update(edge.name, 0, {})

    def _state_before(self, server_round: int) -> RoundState:
        earlier = [number for number in self._states if number < server_round]
        return self._states[max(earlier)].copy() if earlier else RoundState(0, {})

    def _remember(self, server_round: int, context: RoundContext, edge: str) -> None:
        state = context.state
        self._rules.save(state)
        earlier = sorted(number for number in self._states if number < server_round)
        if not earlier and server_round > 1 and (state.components or state.moments):
            context.report.notes.append(
                f"{edge}: it has restarted, so its rule's state begins anew"
            )
        self._states = {number: self._states[number] for number in earlier[1 - ROUNDS_REMEMBERED :]}
        self._states[server_round] = state


def _exchange(grid: Grid, messages: list[Message], context: RoundContext) -> Exchange:
    """Send all messages at once, since real clients work side by side."""
    return Exchange(grid, messages, window=len(messages), timeout=context.timeout)

"""How a tier reaches its children: nodes by messages, and tiers by running them side by side.

No tier touches a Grid. It pauses until its owner begins an exchange, pauses again with a ``Batch``
of tasks for the owner to send, and is then resumed with each reply. A parent gathers the batches of
all its tiers before it pauses, so the clients of sibling edges train at the same time. There is no
event loop: ``Running`` resumes the coroutine by hand.
"""

import enum
import types
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import (
    AsyncIterator,
    Coroutine,
    Generator,
    Iterable,
    Mapping,
    Sequence,
)
from typing import Any, NamedTuple

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict

from ..compression import Compressor
from ..messaging import Arrays, to_record
from ..messaging.arrays import payload_bytes
from ..report import EVALUATION, ClientResult, Failure, Place, log
from ..sampling import stream
from ..topology import Client, Topology
from .context import RoundContext
from .update import MODEL, NoUpdate, Step, Task, Update
from .uplink import Uplink

Updates = AsyncIterator[Update | NoUpdate]


class Waiting(enum.Enum):
    """What a tier that has no batches to send is paused for."""

    EXCHANGE = "the next exchange to begin"
    REPLY = "the next reply to its batch, or None after the last"


class Children(ABC):
    """The children of the tier called ``tier``. Each update stands for ``replies`` of clients."""

    downlink, uplink_name = "cloud_to_edge", "edge_to_cloud"  # as the report names the links
    sample_size = 0  # the children that a step would sample if none were busy, where that is known

    def __init__(
        self, context: RoundContext, tier: str, compressor: Compressor | None, replies: int = 1
    ) -> None:
        self.context, self.tier, self.payloads = context, tier, context.payloads(replies)
        self.uplink = Uplink(self.payloads, context.options, compressor)

    @abstractmethod
    def updates(self, step: Step, tasks: Sequence[Task]) -> Updates:
        """Have the children do their tasks, and yield each one's update in a fixed order."""

    def place(self, step: Step) -> Place:
        """Return what the report calls a step."""
        return Place(self.tier, step.index_in_round)

    def size(self) -> float:
        """Return the samples of all the children, sampled or not, or 0 if that is unknown."""
        return 0

    def screened(self, place: Place, update: Update) -> Update:
        """Return an update without the metrics that are out of bounds, and note who sent them."""
        metrics, why = self.context.options.limits.screened(update.metrics)
        if why:
            self.context.report.notes.append(
                f"{place}: left out a metric of {update.sender}: {why}"
            )
        return update._replace(metrics=metrics)

    def record(self, place: Place, update: Update) -> None:
        """Add a valid update to the report."""
        report = self.context.report
        report.results.append(ClientResult(place, update.sender, update.weight, update.metrics))
        report.traffic[self.uplink_name] += update.nbytes

    def count_downlink(self, tasks: Sequence[Task]) -> None:
        """Add the arrays that these tasks send to the report. All models have one size."""
        if tasks:
            size = sum(array.nbytes for array in tasks[0].model.values())
            size += payload_bytes(self.context.request.broadcast)
            self.context.report.traffic[self.downlink] += len(tasks) * size


class Nodes(Children):
    """Children that are reached by messages. ``members`` has them by their node ids."""

    members: Mapping[int, Client]

    @abstractmethod
    def train_message(self, step: Step, child: Client, model: ArrayRecord, config: Any) -> Message:
        """Return the message that has a child train."""

    @abstractmethod
    def read(self, child: Client, reply: Message, model: Arrays) -> Update | NoUpdate:
        """Return the update in a child's reply to ``model``."""

    def carried_over(self, step: Step) -> list[Client]:
        """Return the children whose work from an earlier step this one may use."""
        return []

    def would_take(
        self, step: Step, model: Arrays, updates: Sequence[Update | NoUpdate]
    ) -> list[Update | NoUpdate]:
        """Return what a step from ``model`` would aggregate, if its tasks gave these updates."""
        return list(updates)

    def to_send(self, messages: list[Message]) -> list[Message]:
        """Return those of a step's messages that the tier's owner is to send, and to wait for."""
        return messages

    async def updates(self, step: Step, tasks: Sequence[Task]) -> Updates:
        await _pause([Batch(self, step, tasks)])
        self.count_downlink(tasks)
        models = {task.child.node_id: task.model for task in tasks}
        while reply := await _pause(Waiting.REPLY):
            child = self.members[reply.metadata.src_node_id]
            # A subclass's configure_train may have chosen members that were not sampled.
            yield self.read(child, reply, models.get(child.node_id, tasks[-1].model))
            del reply


class Clients(Nodes):
    """Clients, which train on their own data."""

    downlink, uplink_name = "edge_to_client", "client_to_edge"

    def __init__(self, context: RoundContext, tier: str, members: Mapping[int, Client]) -> None:
        super().__init__(context, tier, context.options.client_compression)
        self.members = members
        self._without_size: dict[str, int] = {}  # ids by name, of those who have replied

    def train_message(self, step: Step, child: Client, model: ArrayRecord, config: Any) -> Message:
        context, compressor = self.context, self.uplink.compressor
        entries = {**config, "server-round": step.server_round, "edge-round": step.index_in_round}
        if compressor:
            rng = stream(context.options.seed, "client compression", step.number, child.id)
            sums = [name for name, each in self.payloads.items() if each.compress and name != MODEL]
            entries |= compressor.request(context.spec, sums, rng)
        message = self._message(child, MessageType.TRAIN, model, entries)
        context.request.write(message.content)
        return message

    def read(self, child: Client, reply: Message, model: Arrays) -> Update | NoUpdate:
        if child.size is None:
            self._without_size[child.name] = child.id
        return self.uplink.read(child.name, reply, model)

    def record(self, place: Place, update: Update) -> None:
        super().record(place, update)
        if update.sender in self._without_size:
            self.context.state.sample_counts[self._without_size[update.sender]] = update.weight
        for observer in self.context.observers if update.weight else ():
            observer.on_client_update(place, update)

    def evaluation_messages(
        self, sample: Sequence[Client], model: ArrayRecord, config: Mapping[str, Any]
    ) -> list[Message]:
        """Return the messages that have these clients evaluate ``model``."""
        return [self._message(client, MessageType.EVALUATE, model, config) for client in sample]

    def record_evaluation(self, reply: Message) -> None:
        """Add a client's evaluation, which is worth no more than its metrics, to the report."""
        context, name = self.context, self.members[reply.metadata.src_node_id].name
        result = self.uplink.read(name, reply, None)
        if isinstance(result, NoUpdate):
            context.report.failures.append(Failure(EVALUATION, *result))
        elif fault := context.options.limits.out_of_range(result.metrics):
            context.report.failures.append(Failure(EVALUATION, name, fault))
        else:
            super().record(EVALUATION, self.screened(EVALUATION, result))

    def _message(
        self, client: Client, kind: str, model: ArrayRecord, config: Mapping[str, Any]
    ) -> Message:
        """Return a message with the two records that Flower's own strategies send."""
        options, entries = self.context.options, ConfigRecord({**config, "party-id": client.id})
        content = RecordDict({options.arrayrecord_key: model, options.configrecord_key: entries})
        return Message(content, client.node_id, kind)


class EdgeClients(Clients):
    """An edge weighs all its clients, sampled or not: by their sizes, or their last counts."""

    def __init__(self, context: RoundContext, topology: Topology, edge: str) -> None:
        super().__init__(context, edge, topology.edge_members[edge])
        self._known_size = topology.edge_sizes.get(edge)

    def size(self) -> float:
        if self._known_size is not None:
            return self._known_size
        counts, clients = self.context.state.sample_counts, self.members.values()
        return sum(counts.get(c.id, 0) if c.size is None else c.size for c in clients)


class Tiers(Children):
    """Tiers in this process. Their updates are compressed as they would be on a real link."""

    def place(self, step: Step) -> Place:
        return Place(self.tier, step.index_in_round if step.count_in_round > 1 else None)

    async def updates(self, step: Step, tasks: Sequence[Task]) -> Updates:
        self.count_downlink(tasks)
        runs = [(tier, Running(tier.run(model, step, config))) for tier, model, config in tasks]
        while runs:
            await _pause([batch for _, run in runs for batch in run.batches()])
            for tier, run in runs:
                run.resume()
                while run.pause is Waiting.REPLY:
                    run.resume(await _pause(Waiting.REPLY))
                if run.result:
                    yield self._received(step, tier.id, run.result)
                    run.result = None
                    tier.release()
            if runs := [(tier, run) for tier, run in runs if run.pause]:
                await next_exchange()

    def record(self, place: Place, update: Update) -> None:
        if update.weight:  # the clients that made a tier abstain are in the report already
            super().record(place, update)

    def _received(self, step: Step, child_id: int, update: Update | NoUpdate) -> Update | NoUpdate:
        if isinstance(update, NoUpdate) or not self.uplink.compressor:
            return update
        content = self.uplink.write_compressed(update, step, child_id)
        return self.uplink.read(update.sender, content, update.base)


class Batch(NamedTuple):
    """The tasks that one tier has for its nodes in one step."""

    nodes: Nodes
    step: Step
    tasks: Sequence[Task]

    def messages(self, config: Mapping[str, Any]) -> list[Message]:
        """Return the messages, with ``config`` under the tasks'."""
        records: dict[int, ArrayRecord] = {}  # tasks that share a model share its record
        messages = []
        for child, model, entries in self.tasks:
            if id(model) not in records:
                records[id(model)] = to_record(model)
            record, entries = records[id(model)], {**config, **entries}
            messages.append(self.nodes.train_message(self.step, child, record, entries))
        return self.nodes.to_send(messages)


class Running:
    """A tier's ``run``, which its owner advances from ``pause`` to pause, and to its ``result``."""

    def __init__(self, run: Coroutine[Any, Any, Update | NoUpdate]) -> None:
        self._run = run
        self.pause: Waiting | list[Batch] | None = None
        self.result: Update | NoUpdate | None = None
        self.resume()

    def resume(self, answer: Message | Arrays | None = None) -> None:
        """Give the tier what it waits for, and let it run to its next pause or its end."""
        try:
            self.pause = self._run.send(answer)
        except StopIteration as stop:
            self.pause, self.result = None, stop.value

    def batches(self, model: Arrays | None = None) -> list[Batch]:
        """Begin an exchange, and return its batches. A step that begins now takes any ``model``."""
        if self.pause is Waiting.EXCHANGE:
            self.resume(model)
        return self.pause if isinstance(self.pause, list) else []

    def deliver(self, replies: Iterable[Message]) -> None:
        """Hand over the replies to the batches, in the order that ``in_order`` gives."""
        waiting = deque(self.batches())
        if waiting:  # a tier without children has ended at once
            self.resume()
        for reply in replies:
            while reply.metadata.src_node_id not in waiting[0].nodes.members:
                waiting.popleft()
                self.resume()
            self.resume(reply)
            del reply
        for _ in waiting:
            self.resume()


def in_order(
    messages: Iterable[Message], recipients: Sequence[Nodes], *, outgoing: bool = False
) -> list[Message]:
    """Sort replies or requests by tier and id, and leave out strangers' and repeated ones."""
    ranked: dict[tuple[int, int], Message] = {}
    for message in messages:
        node = message.metadata.dst_node_id if outgoing else message.metadata.src_node_id
        ranks = ((k, n.members[node].id) for k, n in enumerate(recipients) if node in n.members)
        if (rank := next(ranks, None)) is None or rank in ranked:
            log.warning("Ignored a message of node %d, which has no place in this round", node)
        else:
            ranked[rank] = message
    return [ranked[rank] for rank in sorted(ranked)]


async def next_exchange() -> Arrays | None:
    """Pause until the owner begins an exchange, and return any model that it has put in place."""
    model: Arrays | None = await _pause(Waiting.EXCHANGE)
    return model


@types.coroutine
def _pause(reason: Waiting | list[Batch]) -> Generator[Any, Any, Any]:
    return (yield reason)

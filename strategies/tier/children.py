"""How a tier reaches its children: nodes by messages, and tiers by running them side by side.

No tier touches a Grid. One that needs nodes pauses with a ``Batch`` of tasks, and its owner sends
the messages and resumes it with each reply. A parent gathers the batches of all its tiers before
it pauses, so the clients of sibling edges train at the same time. There is no event loop:
``Running`` resumes the coroutine by hand.
"""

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

from ..compression import STYPE, Compressor
from ..messaging import to_record
from ..messaging.arrays import payload_bytes
from ..report import EVALUATION, ClientResult, Failure, Place
from ..sampling import stream
from ..topology import Client
from .context import RoundContext
from .update import MODEL, NoUpdate, Step, Task, Update
from .uplink import Uplink

Updates = AsyncIterator[Update | NoUpdate]
MOD_ORDER = (
    "one of its mods reads the reply after compression_mod has packed it, so it will send whole "
    "models from now on. To compress them, put compression_mod first: mods=[compression_mod, ...]"
)


class Children(ABC):
    """The children of the tier called ``tier``. Each update stands for ``replies`` of clients."""

    downlink, uplink_name = "cloud_to_edge", "edge_to_cloud"  # as the report names the links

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
    def read(self, child: Client, reply: Message, task: Task) -> Update | NoUpdate:
        """Return the update in a child's reply."""

    async def updates(self, step: Step, tasks: Sequence[Task]) -> Updates:
        await _pause([Batch(self, step, tasks)])
        self.count_downlink(tasks)
        by_node = {task.child.node_id: task for task in tasks}
        while reply := await _pause(None):
            child = self.members[reply.metadata.src_node_id]
            # A subclass's configure_train may have chosen members that were not sampled.
            yield self.read(child, reply, by_node.get(child.node_id) or tasks[-1])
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
        if compressor and child.node_id not in context.state.uncompressed:
            rng = stream(context.options.seed, "client compression", step.number, child.id)
            sums = [name for name, each in self.payloads.items() if each.compress and name != MODEL]
            entries |= compressor.request(context.spec, sums, rng)
        message = self._message(child, MessageType.TRAIN, model, entries)
        context.request.write(message.content)
        return message

    def read(self, child: Client, reply: Message, task: Task) -> Update | NoUpdate:
        if reply.has_error() and STYPE in (reply.error.reason or ""):
            self.context.state.uncompressed.add(child.node_id)
            return NoUpdate(child.name, MOD_ORDER)
        if child.size is None:
            self._without_size[child.name] = child.id
        return self.uplink.read(child.name, reply, task.model)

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


class Tiers(Children):
    """Tiers in this process. Their updates are compressed as they would be on a real link."""

    def place(self, step: Step) -> Place:
        return Place(self.tier, step.index_in_round if step.count_in_round > 1 else None)

    async def updates(self, step: Step, tasks: Sequence[Task]) -> Updates:
        self.count_downlink(tasks)
        runs = [(tier, Running(tier.run(model, step, config))) for tier, model, config in tasks]
        while runs := [(tier, run) for tier, run in runs if run.batches]:
            await _pause([batch for _, run in runs for batch in run.batches])
            for tier, run in runs:
                run.resume(None)
                while run.wants_reply:
                    run.resume(await _pause(None))
                if run.result:
                    yield self._received(step, tier.id, run.result)
                    run.result, tier.payloads = None, {}  # or the tiers' models would pile up

    def record(self, place: Place, update: Update) -> None:
        if update.weight:  # the clients that made a tier abstain are in the report already
            super().record(place, update)

    def content_of(self, step: Step, child_id: int, update: Update) -> RecordDict:
        """Return a tier's update as it travels."""
        rng = stream(self.context.options.seed, "edge compression", step.number, child_id)
        return self.uplink.write(update, rng)

    def _received(self, step: Step, child_id: int, update: Update | NoUpdate) -> Update | NoUpdate:
        if isinstance(update, NoUpdate) or not self.uplink.compressor:
            return update
        return self.uplink.read(update.sender, self.content_of(step, child_id, update), update.base)


class Batch(NamedTuple):
    """The tasks that one tier has for its nodes in one step."""

    nodes: Nodes
    step: Step
    tasks: Sequence[Task]

    def messages(self, config: Mapping[str, Any]) -> list[Message]:
        """Return the messages in the order of the nodes' ids, with ``config`` under the tasks'."""
        records: dict[int, ArrayRecord] = {}  # tasks that share a model share its record
        messages = []
        for child, model, entries in sorted(self.tasks, key=lambda task: task.child.id):
            if id(model) not in records:
                records[id(model)] = to_record(model)
            record, entries = records[id(model)], {**config, **entries}
            messages.append(self.nodes.train_message(self.step, child, record, entries))
        return messages


class Running:
    """A tier's ``run``, advanced to where it pauses with ``batches`` or ends with ``result``."""

    def __init__(self, run: Coroutine[Any, Message | None, Update | NoUpdate]) -> None:
        self._run = run
        self.batches: list[Batch] = []
        self.wants_reply = False
        self.result: Update | NoUpdate | None = None
        self.resume(None)

    def resume(self, reply: Message | None) -> None:
        """Go on to the next pause. While a reply is wanted, None ends the current batch."""
        try:
            batches = self._run.send(reply)
        except StopIteration as stop:
            batches, self.result = [], stop.value
        self.batches, self.wants_reply = batches or [], batches is None

    def deliver(self, replies: Iterable[Message]) -> None:
        """Hand over the replies to ``batches``, which must come batch by batch."""
        waiting = deque(self.batches)
        if waiting:  # a tier without children has ended at once
            self.resume(None)
        for reply in replies:
            while reply.metadata.src_node_id not in waiting[0].nodes.members:
                waiting.popleft()
                self.resume(None)
            self.resume(reply)
            del reply
        for _ in waiting:
            self.resume(None)


@types.coroutine
def _pause(batches: list[Batch] | None) -> Generator[Any, Any, Any]:
    """Pause to have batches sent or, with None, to get the next reply."""
    return (yield batches)

"""Clients on a Grid as a tier's children: their messages, and their replies as updates."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict

from ..messaging.arrays import Arrays, payload_bytes
from ..messaging.replies import NoUpdate, Update
from ..sampling import stream
from .round import Round
from .state import EVALUATION, ClientResult, Failure, Place
from .step import TierStep
from .topology import Client
from .uplink import Uplink


class Clients:
    """The children of one round, which has ``sub_rounds`` exchanges with them."""

    def __init__(self, current: Round, sub_rounds: int) -> None:
        self.round, self.sub_rounds = current, sub_rounds

    @property
    def uplink(self) -> Uplink:
        """The link on which clients reply."""
        current, options = self.round, self.round.options
        return Uplink(current.spec, options, options.client_compression, current.request)

    @property
    def step_number(self) -> int:
        """The number of this sub-round, counted from the start of the run."""
        return (self.round.server_round - 1) * self.sub_rounds + self.round.sub_round

    def deadline(self, timeout: float) -> float:
        """Return the seconds to wait for a child, where a client has ``timeout``."""
        return timeout

    def message(
        self, client: Client, kind: str, model: ArrayRecord, config: Mapping[str, Any]
    ) -> Message:
        """Return a client's message, with the two records that Flower's own strategies send."""
        options, entries = self.round.options, ConfigRecord({**config, "party-id": client.id})
        content = RecordDict({options.arrayrecord_key: model, options.configrecord_key: entries})
        return Message(content, client.node_id, kind)

    def train_message(
        self, client: Client, model: ArrayRecord, config: Mapping[str, Any]
    ) -> Message:
        """Return the message that has a client train ``model`` in this sub-round."""
        current, options = self.round, self.round.options
        position = current.server_round, current.sub_round
        entries = {**config, "server-round": position[0], "edge-round": position[1]}
        if options.client_compression:
            rng = stream(options.seed, "client compression", *position, client.id)
            entries |= options.client_compression.request(current.spec, rng)
        current.report.traffic["edge_to_client"] += self.downlink_bytes(model)
        message = self.message(client, MessageType.TRAIN, model, entries)
        current.request.write(message.content)
        return message

    def downlink_bytes(self, model: ArrayRecord) -> int:
        """Return the size of the arrays that go to one child for training."""
        return payload_bytes(model) + payload_bytes(self.round.request.broadcast)

    def collect(
        self, step: TierStep, replies: Iterable[Message], sent: Callable[[Client], Arrays]
    ) -> dict[int, float]:
        """Add the clients' updates to a tier's step, and return the valid ones' weights by id."""
        current, uplink, weights = self.round, self.uplink, {}
        for reply in replies:
            client = current.tiers.by_node[reply.metadata.src_node_id]
            read = uplink.read(client.name, reply, sent(client))
            if update := step.add(current.screened(step.place, read)):
                weights[client.id] = update.weight
                self._record(step.place, update, reply, current.options.train_metrics_aggr_fn)
                if update.weight:
                    current.report.traffic["client_to_edge"] += update.nbytes
                    current.observer.on_client_update(step.place, update)
        return weights

    def evaluate_messages(
        self, sampled: Sequence[Client], model: ArrayRecord, config: Mapping[str, Any]
    ) -> list[Message]:
        """Return the messages that have these clients evaluate ``model``."""
        return [self.message(client, MessageType.EVALUATE, model, config) for client in sampled]

    def collect_evaluation(self, replies: Iterable[Message]) -> None:
        """Add the clients' results and failures to the report."""
        current, uplink = self.round, self.uplink
        for reply in (reply for _, own in current.by_tier(replies) for reply in own):
            result = uplink.read(
                current.tiers.by_node[reply.metadata.src_node_id].name, reply, None
            )
            if isinstance(result, Update):  # an evaluation is worth no more than its metrics
                fault = current.options.limits.out_of_range(result.metrics)
                result = (
                    NoUpdate(result.sender, fault)
                    if fault
                    else current.screened(EVALUATION, result)
                )
            if isinstance(result, NoUpdate):
                current.report.failures.append(Failure(EVALUATION, *result))
            else:
                self._record(EVALUATION, result, reply, current.options.evaluate_metrics_aggr_fn)

    def _record(self, place: Place, update: Update, reply: Message, pooling: object) -> None:
        self.round.report.results.append(
            ClientResult(place, update.sender, update.weight, update.metrics)
        )
        if pooling and update.weight:
            records: Any = {**reply.content.metric_records, **reply.content.config_records}
            self.round.records.append(RecordDict(records))

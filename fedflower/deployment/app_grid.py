"""The Grid that an app's ServerApp gets: its nodes are the clients, and it knows their edges."""

import math
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from flwr.app import ConfigRecord, Error, Message, MessageType, RecordDict

from fedflower.deployment import relay
from fedflower.deployment.grpc_nodes import GrpcNodes
from fedflower.deployment.membership import Membership
from fedflower.deployment.relay import RelayedGrid
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.internals.flower_messages import MESSAGE_EXPIRED, with_content
from fedflower.engines.watched import WatchedGrid
from fedflower.errors import InputError
from fedflower.runs.deployment import ACCOMPLICES
from fedflower.runs.status import Status
from fedflower.strategies import messaging, tier

WAIT_SECONDS, FRESH_SECONDS = 0.05, 0.5
EXPIRED = Error(MESSAGE_EXPIRED, "the message's ttl has passed")


class AppGrid(messaging.GridWrapper):
    """A ``HierarchicalStrategy`` asks it for ``live_topology``, and then talks to the edges."""

    def __init__(
        self,
        nodes: GrpcNodes,
        membership: Membership,
        topology: tier.Topology,
        status: Status,
        say: Callable[[str], None],
    ) -> None:
        self._nodes, self._membership, self._status, self._say = nodes, membership, status, say
        relayed = RelayedGrid(nodes.grid, self._edge_of, nodes.spec.deadline)
        super().__init__(WatchedGrid(relayed, status, lambda node: str(Identity.of_node(node))))
        self._strategy: tier.EdgeOptions | None = None
        self._topology, self._lock = topology, threading.Lock()
        self._open: dict[str, Message] = {}  # without their content
        self._looked = time.monotonic()
        self._has_relayed_training = False

    def live_topology(self, strategy: Any, edges: int, *, at_edges: bool) -> tier.Topology | None:
        """Return who is behind each real edge for the next round, if there are real edges.

        Unless ``at_edges``, the strategy aggregates each edge's clients in the cloud's process.
        """
        if not self._nodes.real_edges:
            return None
        to_start = 0 if strategy is self._strategy else strategy.min_available_nodes or 0
        least = max(to_start, strategy.min_train_nodes)

        def why_too_few(topology: tier.Topology) -> str | None:
            if len(topology.clients) < least:
                return f"the strategy, which needs {least}"
            reason: str | None = strategy.why_too_few(topology)
            return reason

        with self._lock:
            self._nodes.aggregate_at_edges(strategy if at_edges else None)
            self._topology = topology = self._membership.next_round(why_too_few)
            self._looked = time.monotonic()
        if strategy is not self._strategy:
            self._strategy = strategy
            self._introduce(strategy, edges, at_edges)
        return topology if at_edges else tier.Topology(topology.clients, is_live=True)

    def get_node_ids(self) -> list[int]:
        """Return the clients that are ready just now."""
        with self._lock:
            self._topology, self._looked = self._membership.refresh(), time.monotonic()
        return list(self._topology.by_node)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Send messages to clients, or a strategy's to its edges."""
        ids = []
        for message in messages:
            self._refresh_for(message)
            self._require_relaying_edges(message)
            self._note_round(message)
            for message_id in self.grid.push_messages([message]):
                self._open[message_id] = with_content(message, RecordDict())
                ids.append(message_id)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Hand over the replies that have come, once; and an error for a message past its ttl."""
        wanted = list(message_ids)
        replies = list(self.grid.pull_messages(wanted))
        for reply in replies:
            self._open.pop(reply.metadata.reply_to_message_id, None)
        for message in filter(None, map(self._open.get, wanted)):
            if time.time() > message.metadata.created_at + message.metadata.ttl:
                self.abandon(message.metadata.message_id)
                replies.append(Message(EXPIRED, reply_to=message))
        return replies

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Return the replies that come in time, in the order of the clients' ids."""
        end = time.monotonic() + (math.inf if timeout is None else timeout)
        waiting, replies = set(), []
        for message in messages:
            waiting.update(pushed := self.push_messages([message]))
            if pushed:  # all replies are wanted at once, so none is left at its sender
                self.wait_for_reply(pushed[0], 0)
            else:
                replies.append(Message(relay.NOT_CONNECTED, reply_to=message))
        while waiting and time.monotonic() < end:
            self.wait_for_reply(min(waiting), WAIT_SECONDS)
            replies += self.pull_messages(waiting)
            waiting -= {reply.metadata.reply_to_message_id for reply in replies}
        for message_id in waiting:
            self.abandon(message_id)
        return sorted(replies, key=lambda reply: reply.metadata.src_node_id)

    def abandon(self, message_id: str) -> None:
        """Give up on a message."""
        self._open.pop(message_id, None)
        self.grid.abandon(message_id)

    def on_report(self, server_round: int, report: tier.RoundReport) -> None:
        """Note what a strategy has learnt of the clients behind the edges."""
        if self._strategy is None:  # without real edges, the status has seen each reply itself
            return
        for result in report.results:
            self._status.replied(result.party, server_round, time.time())
        for failure in report.failures:
            self._status.failed(failure.party, server_round, failure.reason)

    def _refresh_for(self, message: Message) -> None:
        """Between exchanges, find out where clients are, even if the app never asks again."""
        is_stale = not self._open and time.monotonic() - self._looked > FRESH_SECONDS
        if is_stale and message.metadata.dst_node_id not in self._topology.edge_nodes.values():
            self.get_node_ids()

    def _require_relaying_edges(self, message: Message) -> None:
        """Stop before the first client trains, if an edge would not pass its update on."""
        is_relayed = self._edge_of(message.metadata.dst_node_id) is not None
        if self._has_relayed_training or not (is_relayed and relay.is_training(message)):
            return
        for edge, min_group in self._nodes.min_groups.items():
            if min_group > 1:
                raise InputError(relay.why_refused(edge, min_group))
        self._has_relayed_training = True

    def _edge_of(self, node_id: int) -> int | None:
        client = self._topology.by_node.get(node_id)
        return self._topology.edge_nodes.get(client.edge) if client else None

    def _note_round(self, message: Message) -> None:
        if message.metadata.message_type != MessageType.TRAIN:
            return
        for record in messaging.records_of(message.content, ConfigRecord).values():
            if isinstance(server_round := record.get("server-round"), int):
                if server_round != self._status.round:
                    self._status.begin_round(server_round)
                return

    def _introduce(self, strategy: object, edges: int, at_edges: bool) -> None:
        name, real = type(strategy).__name__, len(self._topology.edges)
        if real != edges:
            self._say(f"Warning: {name} has edges={edges}, and {real} real edge(s) have clients")
        if at_edges:
            self._say(f"{name} aggregates at the real edges. {ACCOMPLICES}")
        else:
            self._say(
                f"Warning: {name} overrides a hook that sees each client's message, so the edges "
                "pass all updates on, and the cloud aggregates for them"
            )

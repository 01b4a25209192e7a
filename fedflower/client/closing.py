"""The closing message, which takes a run's final model to every client. It needs no torch.

A real edge gets it once and passes it on. Of its clients' replies it passes up only their figures.
"""

from collections.abc import Mapping
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedflower.engines.grpc.codec import ROOM
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.grpc.protocol import words
from fedflower.strategies import messaging, tier

ACTION = "close"
MESSAGE_TYPE = f"{MessageType.QUERY}.{ACTION}"
NOVELTY, FIGURES, RECIPIENTS, MISSED = "novelty", "site-figures", "recipients", "missed"
LONGEST_FIGURES = 2**17  # characters

Records = Mapping[str, ArrayRecord | ConfigRecord]
Replies = dict[int, RecordDict | str]  # by client id: its reply's content, or why there is none


def is_closing(message: Message) -> bool:
    """Tell this message from any other."""
    return message.metadata.message_type == MESSAGE_TYPE


def send(
    grid: Grid, topology: tier.Topology, records: Records, *, window: int, timeout: float
) -> Replies:
    """Send the records to every client. Each has ``timeout`` seconds to reply."""
    if not topology.edge_nodes:
        nodes = {client.id: client.node_id for client in topology.clients}
        return _ask(grid, nodes, records, window, timeout)
    ids = {edge: [client.id for client in own] for edge, own in topology.edges.items()}
    messages = []
    for edge, own in ids.items():
        recipients = ConfigRecord({"ids": own, "timeout": timeout})
        content = RecordDict({**records, RECIPIENTS: recipients, ROOM: ConfigRecord()})
        messages.append(Message(content, topology.edge_nodes[edge], MESSAGE_TYPE))
    answers = messaging.Exchange(grid, messages, window=len(messages), timeout=2 * timeout)
    return {
        number: _passed_up(edge, answer, number)
        for edge, answer in zip(ids, answers, strict=True)
        for number in ids[edge]
    }


def pass_on(clients: Grid, message: Message, *, withholds: bool) -> tuple[Message, dict[int, str]]:
    """At an edge: return the answer to the cloud, and why any client missed the message.

    An edge that ``withholds`` tells the cloud nothing, not even who replied.
    """
    records: Any = dict(message.content)
    recipients, _ = records.pop(RECIPIENTS), records.pop(ROOM)
    nodes = {number: Identity("client", number).node_id for number in recipients["ids"]}
    replies = _ask(clients, nodes, records, len(nodes), recipients["timeout"])
    missed = {number: each for number, each in replies.items() if isinstance(each, str)}
    content = RecordDict()
    if not withholds:
        content[MISSED] = ConfigRecord({str(number): why for number, why in missed.items()})
        content[FIGURES] = ConfigRecord({str(k): figures_in(each) for k, each in replies.items()})
    return Message(content, reply_to=message), missed


def figures_in(reply: RecordDict | str) -> str:
    """Return the figures in a client's reply as unchecked JSON, or an empty text."""
    return "" if isinstance(reply, str) else _text(reply, FIGURES, "json")


def with_figures(figures: str) -> RecordDict:
    """Return the content of a client's reply."""
    return RecordDict({FIGURES: ConfigRecord({"json": figures})})


def _ask(
    grid: Grid, nodes: Mapping[int, int], records: Records, window: int, timeout: float
) -> Replies:
    def message(number: int) -> Message:
        config = ConfigRecord({**records["config"], "party-id": number})  # type: ignore[dict-item]
        return Message(RecordDict({**records, "config": config}), nodes[number], MESSAGE_TYPE)

    replies = messaging.Exchange(grid, map(message, nodes), window=window, timeout=timeout)
    return {
        number: messaging.reason_of(reply) if reply.has_error() else reply.content
        for number, reply in zip(nodes, replies, strict=True)
    }


def _passed_up(edge: str, answer: Message, number: int) -> RecordDict | str:
    if answer.has_error():
        return f"{edge} failed: {messaging.reason_of(answer)}"
    if reason := _text(answer.content, MISSED, str(number)):
        return words(reason)
    return with_figures(_text(answer.content, FIGURES, str(number)))


def _text(content: RecordDict, name: str, key: str) -> str:
    value = messaging.records_of(content, ConfigRecord).get(name, ConfigRecord()).get(key)
    return value[:LONGEST_FIGURES] if isinstance(value, str) else ""

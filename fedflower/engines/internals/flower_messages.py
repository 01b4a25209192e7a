"""What our Grids need of Flower's messages: an identity, ids, codes and bytes."""

import copy

from flwr.app import Array, Message, RecordDict
from flwr.common import serde
from flwr.proto.message_pb2 import Message as ProtoMessage
from flwr.supercore.task_identity import TaskIdentity

from fedflower.strategies import internals

SERVER_NODE_ID = 1
UNKNOWN_ERROR, CLIENT_APP_RAISED, MESSAGE_EXPIRED, NODE_UNAVAILABLE = 0, 2, 3, 5  # error codes


def assume_identity(run_id: int) -> None:
    """Let this process build messages, as the server of this run. Flower refuses otherwise."""
    TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = run_id, 1, SERVER_NODE_ID


def set_message_id(message: Message, message_id: str) -> None:
    """Give a message its id, as Flower's own Grids do."""
    message.metadata.__dict__["_message_id"] = message_id


def set_run_id(message: Message, run_id: int) -> None:
    """Say which run a message is of. An edge sends all its messages under one id."""
    message.metadata.__dict__["_run_id"] = run_id


def with_content(message: Message, content: RecordDict) -> Message:
    """Return a message that has a copy of this one's metadata, and other content."""
    return Message(content=content, metadata=copy.copy(message.metadata))  # type: ignore[call-overload, no-any-return]


def copy_of(message: Message) -> Message:
    """Return a message that shares only bytes with this one, far sooner than ``deepcopy``."""
    content = RecordDict()
    for name, record in message.content.items():
        copied = content[name] = record.copy()
        vars(copied)["_data"] = {key: _copied(value) for key, value in record.items()}
    return with_content(message, content)


def _copied(value: object) -> object:
    if isinstance(value, Array):
        return internals.array_of(value.dtype, value.shape, value.stype, value.data)
    return [*value] if isinstance(value, list) else value


def to_bytes(message: Message) -> bytes:
    """Return a message in Flower's protobuf."""
    return bytes(serde.message_to_proto(message).SerializeToString())


def from_bytes(data: bytes) -> Message:
    """Read what ``to_bytes`` made."""
    return serde.message_from_proto(ProtoMessage.FromString(data))


def is_flower_simulation(grid: object) -> bool:
    """Tell the Grid of Flower's simulation from that of real SuperNodes."""
    from flwr.superlink.grid import InMemoryGrid  # slow to import, and no node needs it

    return isinstance(grid, InMemoryGrid)

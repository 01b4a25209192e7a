"""Discovery's messages: asking a client who it is, or an edge which clients it has."""

from collections.abc import Iterable
from typing import Annotated, Literal

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from fedflower.engines.grpc.identity import NUMBERS
from fedflower.engines.grpc.protocol import words
from fedflower.runs.deployment import Registration
from fedflower.strategies import messaging

RECORD, QUERY_KEY, REVOKED_KEY = "clients", "fedflower-discovery", "revoked"
MOST_UNAVAILABLE = 200  # that one reply lists
MOST_CLASSES, LONGEST_CLASS = 20, 100  # of one client's other classes; and in characters

Id = Annotated[int, Field(ge=0, lt=NUMBERS)]


def _few_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(words(name)[:LONGEST_CLASS] for name in names[:MOST_CLASSES])


class Unavailable(BaseModel):
    """A node that is connected, or was just now, and cannot take part."""

    model_config = ConfigDict(frozen=True)

    state: Literal["loading", "busy", "unfit", "revoked", "alone"]
    reason: Annotated[str, AfterValidator(words)] = ""


class ListedClient(BaseModel):
    """A client that is ready, with its edge and its sample count where known."""

    id: Id | None
    edge: Id | None = None
    size: int | None = Field(default=None, ge=0, le=messaging.MAX_COUNT)
    other_classes: Annotated[tuple[str, ...], AfterValidator(_few_names)] = ()


class ClientList(BaseModel):
    """The answer to discovery: a client lists itself, and an edge its clients and its limit."""

    ready: list[ListedClient]
    unavailable: dict[Id, Unavailable] = Field(default={}, max_length=MOST_UNAVAILABLE)
    min_group: int = Field(default=1, ge=1, le=NUMBERS)

    @classmethod
    def of(cls, reply: Message) -> "ClientList | str":
        """Return the list in a reply, or why there is none."""
        if reply.has_error():
            return messaging.reason_of(reply)
        record = messaging.records_of(reply.content, ConfigRecord).get(RECORD, ConfigRecord())
        try:
            return cls.model_validate_json(str(record.get("json")))
        except ValidationError:
            return "it does not say who it is"

    @property
    def registrations(self) -> list[Registration]:
        """The clients that are ready."""
        return [Registration(**dict(each)) for each in self.ready]

    def reply_to(self, question: Message) -> Message:
        """Return the reply that carries this list."""
        record = ConfigRecord({"json": self.model_dump_json()})
        return Message(RecordDict({RECORD: record}), reply_to=question)


def query(node_id: int, client_id: int | None = None, revoked: bytes = b"") -> Message:
    """Return the question. It tells a client its id, and an edge the revocation list."""
    config = ConfigRecord({QUERY_KEY: True})
    if client_id is not None:
        config["party-id"] = client_id
    if revoked:
        config[REVOKED_KEY] = revoked
    return Message(RecordDict({"config": config}), node_id, MessageType.QUERY)


def is_query(message: Message) -> bool:
    """Tell this question from an app's queries."""
    is_of_the_kind = message.metadata.message_type == MessageType.QUERY and message.has_content()
    return is_of_the_kind and QUERY_KEY in message.content.get("config", {})


def registration_reply(registrations: Iterable[Registration], question: Message) -> Message:
    """Return a client's reply, which says who it is."""
    ready = [ListedClient(**each._asdict()) for each in registrations]
    return ClientList(ready=ready).reply_to(question)

"""The protocol's messages, as JSON in one record. Neither side trusts what it reads here.

Members are named by their places in the ``Roster``. Bytes travel in hexadecimal.
"""

import hashlib
from collections.abc import Iterable
from typing import Annotated, Literal, TypeVar

from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    RootModel,
    ValidationError,
)

from ..errors import BadReplyError
from ..messaging import ModelSpec, from_record, to_record
from .fixed_point import MAX_EXPONENT, MIN_EXPONENT, Words

RECORD, WORDS, ROOM = "secure-aggregation", "masked-input", "reply-bytes"
MIN_GROUP, MAX_GROUP = 2, 50  # sharing a secret among n takes time in n², and a group's in n³
MAX_MEMBERS = 2 * MAX_GROUP - 1  # the clients that are left over join the groups
SECRET_BYTES = 16

Bytes = Annotated[
    bytes,
    BeforeValidator(lambda value: bytes.fromhex(value) if isinstance(value, str) else value),
    PlainSerializer(bytes.hex),
]
Short = Annotated[Bytes, Field(max_length=2**13)]
Key = Annotated[Bytes, Field(min_length=32, max_length=32)]
Secret = Annotated[Bytes, Field(min_length=SECRET_BYTES, max_length=SECRET_BYTES)]
Name = Annotated[str, Field(pattern=r"^[a-z0-9 -]{1,40}$")]
Place = Annotated[int, Field(ge=0, lt=MAX_MEMBERS)]
GroupSize = Annotated[int, Field(ge=MIN_GROUP, le=MAX_MEMBERS)]
Exponent = Annotated[int, Field(ge=MIN_EXPONENT, le=MAX_EXPONENT)] | None


class ProtocolError(Exception):
    """The other side has broken the protocol, or this side cannot safely go on."""


class Body(BaseModel):
    """A message, or a part of one."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    def as_bytes(self) -> bytes:
        """Return the one encoding that is sent, signed and hashed."""
        return self.model_dump_json().encode()

    def content(self) -> RecordDict:
        """Return the content of a Flower message that carries this."""
        return RecordDict({RECORD: ConfigRecord({"json": self.as_bytes()})})


class Begin(Body):
    """Step 1, beside the model: train, and advertise keys.

    ``group`` is the run's size of a group, if it has set one, and ``largest`` the most members
    that any group of this round can have. The rest tells how to read the ClientApp's reply.
    """

    step: Literal["advertise keys"] = "advertise keys"
    group: GroupSize | None
    largest: Annotated[int, Field(ge=1, le=MAX_MEMBERS)]
    is_weighted: bool
    weighted_by_key: str
    arrayrecord_key: str


class Keys(Body):
    """A member's public keys for one sum, the digest of its request, and its conditions.

    If it has sent this same input before, ``only_with`` names the members of that sum.
    """

    name: Name
    request: Key
    message_key: Key
    mask_key: Key
    min_group: GroupSize
    only_with: Annotated[list[Name], Field(max_length=MAX_MEMBERS)] | None


class SignedKeys(Body):
    """Keys, with the signature of the certificate's holder."""

    keys: Keys
    certificate: Short
    signature: Short


class Advertised(Body):
    """The reply to step 1. A client that abstains has no keys, and joins no group."""

    signed: SignedKeys | None


class Roster(Body):
    """Step 2: check the group's keys, and share secrets. No sum has fewer than ``least`` inputs."""

    step: Literal["share keys"] = "share keys"
    members: Annotated[list[SignedKeys], Field(min_length=1, max_length=MAX_MEMBERS)]
    least: GroupSize

    @property
    def threshold(self) -> int:
        """The shares that rebuild a secret."""
        return threshold_of(len(self.members), self.least)

    def names(self, places: Iterable[int]) -> list[str]:
        """Return the names of the members at these places, sorted."""
        return sorted(self.members[place].keys.name for place in places)

    def digest(self) -> bytes:
        """Return what binds all later keys and signatures to this group and its request."""
        return hashlib.sha256(self.as_bytes()).digest()


class Shares(Body):
    """What one member encrypts for another."""

    seed: Secret
    mask_secret: Secret
    exponents: list[Exponent]


class Sealed(Body):
    """The reply to step 2: encrypted ``Shares`` by their recipients."""

    shares: dict[Place, Bytes]


class Delivery(Body):
    """Step 3: send the masked input. It has the encrypted ``Shares`` by their senders."""

    step: Literal["masked input"] = "masked input"
    shares: dict[Place, Bytes]


class Survivors(Body):
    """Step 4: sign the list of those whose input came."""

    step: Literal["consistency"] = "consistency"
    places: Annotated[list[Place], Field(max_length=MAX_MEMBERS)]


class Signature(Body):
    """The reply to step 4."""

    signature: Short


class Signatures(Body):
    """Step 5: given enough signatures on that list, hand over shares."""

    step: Literal["unmasking"] = "unmasking"
    signatures: dict[Place, Short]


class Revealed(Body):
    """The reply to step 5: a share of each survivor's seed, and of each dropout's mask secret."""

    shares: dict[Place, Secret]
    exponents: list[Exponent]


class Request(RootModel[Begin | Roster | Delivery | Survivors | Signatures]):
    """Any of the parent's messages."""

    root: Begin | Roster | Delivery | Survivors | Signatures = Field(discriminator="step")


Kind = TypeVar("Kind", bound=BaseModel)


def threshold_of(members: int, least: int) -> int:
    """Return the paper's threshold, for a server that colludes with under a third of a group."""
    return max(2 * members // 3 + 1, least)


def holders_needed(members: int, threshold: int, least: int) -> int:
    """Return how many members must have an array, so that any survivors include ``least``."""
    return members - threshold + least


def parse(kind: type[Kind], data: object) -> Kind:
    """Return the message in some bytes, or raise ``ProtocolError``."""
    try:
        return kind.model_validate_json(data if isinstance(data, bytes) else b"")
    except ValidationError:
        raise ProtocolError("a malformed message") from None


def read(kind: type[Kind], content: RecordDict) -> Kind:
    """Return the message in a Flower message's content, or raise ``ProtocolError``."""
    record = content.get(RECORD)
    return parse(kind, record.get("json") if isinstance(record, ConfigRecord) else None)


def words_content(words: Words) -> RecordDict:
    """Return the reply to step 3."""
    return RecordDict({WORDS: to_record(words._asdict())})


def read_words(content: RecordDict, like: Words) -> Words:
    """Return the masked input in a reply, or raise ``ProtocolError``."""
    record = content.get(WORDS)
    try:
        arrays = from_record(record) if isinstance(record, ArrayRecord) else {}
        return Words(**ModelSpec(like._asdict()).check(arrays, finite=False))
    except BadReplyError:
        raise ProtocolError("a malformed message") from None


def reply_bytes(content: RecordDict) -> int:
    """Return the size of the masked input that a request asks for, for a link that limits it."""
    record = content.get(RECORD)
    room = record.get(ROOM) if isinstance(record, ConfigRecord) else None
    return room if isinstance(room, int) else 0


def group_of(content: RecordDict) -> int | None:
    """Return the group size in a ``Begin`` message, or None."""
    try:
        return read(Begin, content).group
    except ProtocolError:
        return None


def digest(*parts: bytes | str | Iterable[int | None]) -> bytes:
    """Return a hash of the parts and their lengths, so that no other division gives it."""
    hashed = hashlib.sha256()
    for part in parts:
        text = part if isinstance(part, bytes | str) else repr(list(part))
        data = text if isinstance(text, bytes) else text.encode(errors="surrogatepass")
        hashed.update(len(data).to_bytes(8))
        hashed.update(data)
    return hashed.digest()

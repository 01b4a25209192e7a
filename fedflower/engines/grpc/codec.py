"""A message as frames: Flower's protobuf without the arrays' bytes, and then those bytes.

In that outline, an array's data is its length. A model is thus never copied whole, and may pass
protobuf's limit of 2 GB.
"""

import io
import struct
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from flwr.app import Array, ArrayRecord, Message, RecordDict

from fedflower.engines.grpc.protocol import BEGIN, MORE, ProtocolError, words
from fedflower.engines.internals.flower_messages import from_bytes, to_bytes, with_content
from fedflower.strategies import errors, messaging, secure, tier

HEAD = struct.Struct("!QQQ")  # the request's number, and the two parts of a Size
LENGTH = struct.Struct("!Q")
GROWTH, ALLOWANCE = 3, 2**20  # float64 for float32 fits, with room to spare
NUMPY = "numpy.ndarray"
# A request with this record may get a reply that is far larger than itself.
ROOM = "fedflower-app"


class Size(NamedTuple):
    """A message's bytes. The outline has a separate limit, since it is far slower to parse."""

    outline: int
    arrays: int

    def with_statistics(self, request: Message) -> "Size":
        """Return a request's size, plus the room that it offers for statistics or anything else."""
        if request.has_content() and ROOM in request.content:
            return Size(self.outline + ROOMY.outline, self.arrays + ROOMY.arrays)
        content = request.content if request.has_content() else RecordDict()
        asked = tier.MethodRequest.read(content).reply_bytes + secure.reply_bytes(content)
        return Size(self.outline, self.arrays + asked)

    def excess_over(self, request: "Size") -> str | None:
        """Return why a reply of this size is too large for its request, if it is."""
        for part, size, asked in zip(("other records", "arrays"), self, request, strict=True):
            if size > (limit := GROWTH * asked + ALLOWANCE):
                return f"a reply with {size:,} bytes of {part}, where {limit:,} are allowed"
        return None


ROOMY = Size(2**27, 2**27)


@dataclass(frozen=True)
class Packet:
    """A message ready to send. It shares the arrays' bytes, and no later change reaches it."""

    outline: bytes
    arrays: list[bytes]

    @classmethod
    def of(cls, message: Message) -> "Packet":
        """Pack a message."""
        if message.has_error():
            return cls(to_bytes(message), [])
        content = RecordDict()
        for name, record in message.content.items():
            content[name] = _lengths(record) if isinstance(record, ArrayRecord) else record
        outline = to_bytes(with_content(message, content))
        return cls(outline, [array.data for _, array in _arrays(message)])

    @property
    def size(self) -> Size:
        """The packet's size in bytes."""
        return Size(len(self.outline), sum(map(len, self.arrays)))

    def frames(self, number: int, frame_bytes: Callable[[], int]) -> Iterator[bytes]:
        """Yield the frames. Small arrays share one, since each costs a call into gRPC."""
        parts: list[bytes | memoryview] = [BEGIN, HEAD.pack(number, *self.size)]
        room = frame_bytes() - len(BEGIN) - HEAD.size
        for data in (self.outline, *self.arrays):
            piece = memoryview(data)
            while len(piece) > room:
                yield b"".join([*parts, piece[:room]])
                parts, piece, room = [MORE], piece[room:], frame_bytes() - len(MORE)
            parts.append(piece)
            room -= len(piece)
        yield b"".join(parts)


class Assembly:
    """A message that is arriving. Memory grows with the bytes received, not the declared size.

    Make it from the first frame, look at ``number`` and ``size``, and then ``add`` every
    frame, the first included. Any fault is a ``ProtocolError``.
    """

    def __init__(self, first: bytes) -> None:
        if not first.startswith(BEGIN) or len(first) < len(BEGIN) + HEAD.size:
            raise ProtocolError("a malformed frame")
        self.number, outline, arrays = HEAD.unpack_from(first, len(BEGIN))
        self.size = Size(outline, arrays)
        self.missing: int = outline + arrays
        self.message: Message | None = None  # whole once nothing is missing
        self._begun = False
        self._buffer = io.BytesIO()
        self._pieces: deque[tuple[int, Array | None]] = deque([(outline, None)])

    def add(self, frame: bytes) -> None:
        """Take the next frame."""
        if self._begun and not frame.startswith(MORE):
            raise ProtocolError("a malformed frame")
        data = memoryview(frame)[len(MORE) if self._begun else len(BEGIN) + HEAD.size :]
        if len(data) > self.missing:
            raise ProtocolError("a message longer than it had declared")
        self._begun, self.missing = True, self.missing - len(data)
        while self._pieces:
            size, array = self._pieces[0]
            data = data[self._buffer.write(data[: size - self._buffer.tell()]) :]
            if self._buffer.tell() < size:
                return
            whole, self._buffer = self._buffer.getvalue(), io.BytesIO()  # without a copy
            self._pieces.popleft()
            if array is None:
                self._read_outline(whole)
            else:
                array.data = whole
        if self.message is not None:
            _require_valid(self.message)

    def discard(self) -> None:
        """Discard the message, and only count its remaining bytes."""
        self.message, self._buffer = None, io.BytesIO()
        self._pieces.clear()

    def _read_outline(self, outline: bytes) -> None:
        try:
            message = from_bytes(outline)
            pieces = [(LENGTH.unpack(array.data)[0], array) for _, array in _arrays(message)]
        except Exception:  # protobuf and Flower's records have many ways to object
            raise ProtocolError("a malformed message") from None
        if message.has_content() == message.has_error():
            raise ProtocolError("a malformed message")
        if sum(size for size, _ in pieces) != self.size.arrays:
            raise ProtocolError("arrays of another length than it had declared")
        self.message = message
        self._pieces.extend(pieces)


def _lengths(record: ArrayRecord) -> ArrayRecord:
    return ArrayRecord(
        {
            name: Array(array.dtype, tuple(array.shape), array.stype, LENGTH.pack(len(array.data)))
            for name, array in record.items()
        }
    )


def _arrays(message: Message) -> Iterator[tuple[str, Array]]:
    for record in message.content.values() if message.has_content() else ():
        if isinstance(record, ArrayRecord):
            yield from record.items()


def _require_valid(message: Message) -> None:
    """Protect those who call ``Array.numpy()``, which reserves whatever a header asks for."""
    for name, array in _arrays(message):
        try:
            is_declared = bool(array.dtype)  # Flower's older clients and strategies declare none
            if array.stype == NUMPY and (is_declared or array.data):
                messaging.decode(name[:80], array, is_declared=is_declared)
        except errors.BadReplyError as fault:
            raise ProtocolError(f"a message whose {words(fault)}") from None

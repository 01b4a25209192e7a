"""The client mod of secure aggregation. Its replies hold the protocol's messages, and no more."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict

from ..errors import BadReplyError
from ..internals import UNKNOWN_ERROR
from ..messaging import ModelSpec, from_record
from ..secure import MIN_GROUP, RECORD, Ledger, ProtocolError, Signer, messages
from ..secure.fixed_point import Values
from ..secure.member import Member
from ..secure.messages import Advertised, Begin, digest
from .options import Options
from .payloads import ModelPayload, Payload
from .statistics import STATISTICS, MethodRequest
from .summands import Summands
from .update import MODEL, NoUpdate
from .uplink import Uplink

# The model travels under this name, so that a ClientApp without the mod fails before it replies.
GUARDED_MODEL = "model for secure_aggregation_mod"
LEDGER = "secure-aggregation ledger"
LARGE_ARRAY = 256  # values; a smaller statistic, such as a count, may well repeat by itself

CallNext = Callable[[Message, Context], Message]


@dataclass(frozen=True, kw_only=True)
class SecureMod:
    """The mod, for a host that has a certificate, a minimum of its own, or a lasting ledger.

    With ``across_runs``, the ledger also holds an input to the sum that it had in an earlier run.
    """

    signer: Signer | None = None
    min_group: int = MIN_GROUP
    ledger: Ledger | None = None
    across_runs: bool = False
    say: Callable[[str], None] = logging.getLogger("flwr").debug
    warn: Callable[[str], None] = logging.getLogger("flwr").warning

    def __call__(self, message: Message, context: Context, call_next: CallNext) -> Message:
        if not (message.has_content() and RECORD in message.content):
            return call_next(message, context)
        ledger: Any = self.ledger
        if ledger is None:
            ledger = context.state.setdefault(LEDGER, ConfigRecord())
        signer = self.signer or Signer(f"node {context.node_id}")
        member = Member(signer, self.min_group, ledger, context.state, self.say)
        try:
            request = messages.read(messages.Request, message.content).root
            if not isinstance(request, Begin):
                return Message(member.answer(request), reply_to=message)
            member.forget()
            return self._begin(request, member, message, context, call_next)
        except ProtocolError as fault:
            member.forget()
            self.warn(f"This client has left a secure sum: {fault}")
            return Message(Error(UNKNOWN_ERROR, str(fault)), reply_to=message)

    def _begin(
        self, begin: Begin, member: Member, message: Message, context: Context, call_next: CallNext
    ) -> Message:
        """Have the ClientApp train, keep its update, and reply with keys in its place."""
        if begin.largest < self.min_group:
            raise ProtocolError(
                f"it needs a sum of {self.min_group}, and there are {begin.largest}"
            )
        request, content = _request_digest(message, context), message.content
        del content[RECORD]
        try:
            model: Any = content.pop(GUARDED_MODEL)
            content[begin.arrayrecord_key], base = model, from_record(model)
            payloads: dict[str, Payload] = {MODEL: ModelPayload(ModelSpec(base))}
            if statistics := MethodRequest.read(content).statistics:
                payloads[STATISTICS] = statistics
            summands = Summands(payloads, base, is_weighted=begin.is_weighted)
        except (AttributeError, BadReplyError, KeyError, ValueError):
            raise ProtocolError("a malformed message") from None
        if (reply := call_next(message, context)).has_error():
            return reply
        names = Options(
            weighted_by_key=begin.weighted_by_key, arrayrecord_key=begin.arrayrecord_key
        )
        update = Uplink(payloads, names).read("", reply, base)
        try:
            if isinstance(update, NoUpdate):
                raise BadReplyError(update.reason)
            if not update.weight:
                return Message(Advertised(signed=None).content(), reply_to=message)
            values = summands.of(update)
        except BadReplyError as fault:  # which may quote the update
            self.warn(f"This client's update cannot be used: {fault}")
            raise ProtocolError("its update cannot be used; its own log says why") from None
        scope = "" if self.across_runs else str(context.run_id)
        fingerprints = [digest(scope, each).hex() for each in _repeatable(summands, values)]
        member = replace(member, state=context.state)  # which the app may have replaced
        advertised = member.advertise(request, summands.layout, values, fingerprints)
        return Message(advertised.content(), reply_to=message)


def secure_aggregation_mod(message: Message, context: Context, call_next: CallNext) -> Message:
    """Mask a ClientApp's updates where the strategy asks. Put it first in ``mods``."""
    return SecureMod()(message, context, call_next)


def _request_digest(message: Message, context: Context) -> bytes:
    """Return a hash of the run and of the whole request, but for the id that it gives the client.

    A parent that could send each client another model could make all but one update zero.
    """
    metadata = message.metadata
    parts: list[bytes | str] = [str(context.run_id), metadata.message_type, metadata.group_id]
    parts.append(repr(sorted(context.run_config.items())))
    content: RecordDict = message.content
    for name in sorted(content):
        record = content[name]
        if isinstance(record, ArrayRecord):
            arrays = [(key, a.dtype, tuple(a.shape), a.stype) for key, a in record.items()]
            parts += [repr((name, arrays)), *(array.data for array in record.values())]
        else:
            entries = sorted(item for item in record.items() if item[0] != "party-id")
            parts.append(repr((name, type(record).__qualname__, entries)))
    return digest(*parts)


def _repeatable(summands: Summands, values: Values) -> Iterator[bytes]:
    """Yield a hash of the whole input, and of each large statistic. Zeros tell nothing."""
    hashes = {
        key: (digest(array.tobytes()), array.size)
        for key, array in zip(summands.keys[1:], values[1:], strict=True)
        if array is not None and array.any()
    }
    if hashes:
        yield digest(*(hashed for hashed, _ in hashes.values()))
    for (payload, _), (hashed, size) in hashes.items():
        if payload != MODEL and size >= LARGE_ARRAY:
            yield hashed

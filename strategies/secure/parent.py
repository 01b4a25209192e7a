"""The server's side of the steps after the first: it passes messages on, and unmasks one sum."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from ..messaging import reason_of
from . import fixed_point, messages
from .fixed_point import Layout, Values, Words
from .keys import KeyPair, apply_mask, combine
from .member import mask_view
from .messages import (
    Delivery,
    ProtocolError,
    Revealed,
    Roster,
    Sealed,
    Signature,
    Signatures,
    SignedKeys,
    Survivors,
)

Send = Callable[[list[Message]], Iterator[Message]]  # gives one reply for each, in their order
Ask = Callable[[int], RecordDict]  # a step's request, for the member at a place
Take = Callable[[int, RecordDict], None]  # takes that member's reply, or raises ProtocolError


class GroupSum:
    """The sum of one group, whose members' keys are given by their node ids.

    Attributes
    ----------
    dropouts
        By node id, why a member has left. Its input counts all the same, if that had come.
    """

    def __init__(self, layout: Layout, keys: Mapping[int, SignedKeys], least: int) -> None:
        self._layout, self._nodes = layout, list(keys)
        self._roster = Roster(members=list(keys.values()), least=least)
        self.dropouts: dict[int, str] = {}
        self._sealed: dict[int, Mapping[int, bytes]] = {}
        self._total, self._survivors = Words.zeros(layout), list[int]()
        self._signatures: dict[int, bytes] = {}
        self._revealed: dict[int, Revealed] = {}

    def result(self) -> tuple[list[int], Values]:
        """Return the nodes whose inputs are in the sum, and the sum; or raise ``ProtocolError``."""
        if not self._is_alive:
            left, needed = len(self._active), self._roster.threshold
            raise ProtocolError(f"only {left} stayed to the end, of the {needed} needed")
        holders = list(self._revealed.items())[: self._roster.threshold]
        exponents = holders[0][1].exponents
        if any(each.exponents != exponents for each in self._revealed.values()):
            raise ProtocolError("its members disagree on the scale of their values")
        view, total = mask_view(self._roster, self._sealed, exponents), self._total
        for place in self._sealed:
            secret = combine({holder: each.shares[place] for holder, each in holders})
            if place in self._survivors:
                apply_mask(total, secret, view, adds=False)
                continue
            pair = KeyPair(secret)
            for peer in self._survivors:  # add the masks that the dropout would have added
                common = pair.agree(self._roster.members[peer].keys.mask_key)
                apply_mask(total, common, view, adds=place < peer)
        if total.wide[0] != len(self._survivors):
            raise ProtocolError("the masks do not cancel, so a member has broken the protocol")
        values = fixed_point.decode(self._layout, total, exponents, len(self._sealed))
        return [self._nodes[place] for place in self._survivors], values

    @property
    def _active(self) -> list[int]:
        return [place for place, node in enumerate(self._nodes) if node not in self.dropouts]

    @property
    def _is_alive(self) -> bool:
        return len(self._active) >= self._roster.threshold

    def _steps(self) -> Iterator[tuple[str, Ask, Take]]:
        roster = self._roster.content()
        yield self._roster.step, lambda _: RecordDict(dict(roster)), self._take_shares
        yield "masked input", self._delivery, self._take_input
        survivors = Survivors(places=self._survivors)
        yield survivors.step, lambda _: survivors.content(), self._take_signature
        signatures = Signatures(signatures=self._signatures)
        yield signatures.step, lambda _: signatures.content(), self._take_revealed

    def _take_shares(self, place: int, reply: RecordDict) -> None:
        shares = messages.read(Sealed, reply).shares
        if shares.keys() != set(range(len(self._nodes))) - {place}:
            raise ProtocolError("it has no shares for some members")
        self._sealed[place] = shares

    def _delivery(self, place: int) -> RecordDict:
        shares = {sender: each[place] for sender, each in self._sealed.items() if sender != place}
        record = {"json": Delivery(shares=shares).as_bytes(), messages.ROOM: self._total.nbytes}
        return RecordDict({messages.RECORD: ConfigRecord(record)})  # type: ignore[arg-type]

    def _take_input(self, place: int, reply: RecordDict) -> None:
        self._total.add(messages.read_words(reply, self._total))
        self._survivors.append(place)

    def _take_signature(self, place: int, reply: RecordDict) -> None:
        self._signatures[place] = messages.read(Signature, reply).signature

    def _take_revealed(self, place: int, reply: RecordDict) -> None:
        revealed = messages.read(Revealed, reply)
        is_whole = revealed.shares.keys() == self._sealed.keys()
        if not is_whole or len(revealed.exponents) != len(self._layout):
            raise ProtocolError("it has no shares of some members")
        self._revealed[place] = revealed

    @staticmethod
    def run(groups: Sequence["GroupSum"], send: Send) -> None:
        """Take all groups through each step together. One that is below its threshold stops."""
        for steps in zip(*(group._steps() for group in groups), strict=True):
            asked = [
                (group, place, name, ask, take)
                for group, (name, ask, take) in zip(groups, steps, strict=True)
                if group._is_alive
                for place in group._active
            ]
            requests = [
                Message(ask(place), group._nodes[place], MessageType.TRAIN)
                for group, place, _, ask, _ in asked
            ]
            for (group, place, name, _, take), reply in zip(asked, send(requests), strict=True):
                try:
                    if reply.has_error():
                        raise ProtocolError(reason_of(reply))
                    take(place, reply.content)
                except ProtocolError as fault:
                    group.dropouts[group._nodes[place]] = f"at the step {name!r}: {fault}"

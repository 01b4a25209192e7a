"""A client's side of the five steps. It trusts nothing that its parent says."""

import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from ..messaging import from_record, to_record
from . import fixed_point, messages
from .fixed_point import Layout, Part, Values
from .keys import DOMAIN, KeyPair, Signer, apply_mask, seal, split, unseal
from .messages import (
    SECRET_BYTES,
    Advertised,
    Body,
    Bytes,
    Delivery,
    Keys,
    ProtocolError,
    Revealed,
    Roster,
    Sealed,
    Shares,
    Signature,
    Signatures,
    SignedKeys,
    Survivors,
    digest,
)

SESSION, INPUT = "secure-aggregation session", "secure-aggregation input"


class Ledger(Protocol):
    """Maps an input's fingerprint to the members of the sum that the input has been in.

    The difference of two sums that differ in only one member's input would show that input.
    """

    def get(self, fingerprint: str, /) -> object:
        """Return the names, joined by commas, or None."""

    def __setitem__(self, fingerprint: str, names: str, /) -> None: ...


class _Session(Body):
    """What a member keeps between the steps of one sum. Each step adds to it."""

    layout: list[Part]
    exponents: list[int | None]  # the member's, and from step 3 the group's
    fingerprints: list[str]
    message_secret: Bytes
    mask_secret: Bytes
    seed: Bytes
    advertised: SignedKeys
    roster: Roster | None = None
    held: dict[int, Shares] = {}  # noqa: RUF012  # pydantic copies it
    next_step: str = "share keys"
    survivors: list[int] = []  # noqa: RUF012


@dataclass(frozen=True)
class Member:
    """One client. ``state`` is its Flower context's, since a ClientApp may not last between steps.

    Each step is answered once, in its turn. After any fault, the sum's secrets are gone.
    ``say`` writes to the client's own log.
    """

    signer: Signer
    min_group: int
    ledger: Ledger
    state: RecordDict
    say: Callable[[str], None]

    def forget(self) -> None:
        """Give up any sum that is under way."""
        self.state.pop(SESSION, None)
        self.state.pop(INPUT, None)

    def advertise(
        self, request: bytes, layout: Layout, values: Values, fingerprints: Sequence[str]
    ) -> Advertised:
        """Begin a sum with this input. ``request`` is the digest of what it was made from."""
        earlier = {str(names) for names in map(self.ledger.get, fingerprints) if names}
        if len(earlier) > 1:
            raise ProtocolError("parts of its update have been in different sums before")
        message_secret, mask_secret, seed = (secrets.token_bytes(SECRET_BYTES) for _ in range(3))
        keys = Keys(
            name=self.signer.name,
            request=request,
            message_key=KeyPair(message_secret).public,
            mask_key=KeyPair(mask_secret).public,
            min_group=self.min_group,
            only_with=earlier.pop().split(",") if earlier else None,
        )
        signature = self.signer.sign(_signed_keys(keys))
        advertised = SignedKeys(keys=keys, certificate=self.signer.certificate, signature=signature)
        session = _Session(
            layout=list(layout),
            exponents=fixed_point.exponents_of(layout, values),
            fingerprints=list(fingerprints),
            message_secret=message_secret,
            mask_secret=mask_secret,
            seed=seed,
            advertised=advertised,
        )
        self.state[INPUT] = to_record({str(k): a for k, a in enumerate(values) if a is not None})
        self._save(session)
        return Advertised(signed=advertised)

    def answer(self, request: Roster | Delivery | Survivors | Signatures) -> RecordDict:
        """Return the reply to one of the later steps, or raise ``ProtocolError``."""
        kept = self.state.pop(SESSION, None)
        session = messages.parse(_Session, kept["json"]) if kept else None
        if session is None or session.next_step != request.step:
            raise ProtocolError(f"it is not at the step {request.step!r} of any sum")
        if isinstance(request, Roster):
            return self._share_keys(session, request).content()
        assert session.roster is not None
        if isinstance(request, Delivery):
            return messages.words_content(self._masked_input(session, session.roster, request))
        if isinstance(request, Survivors):
            return self._sign_survivors(session, session.roster, request.places).content()
        return self._unmask(session, session.roster, request).content()

    def _share_keys(self, session: _Session, roster: Roster) -> Sealed:
        self._check_roster(session.advertised, roster)
        place = roster.members.index(session.advertised)
        size, group = len(roster.members), roster.digest()
        seeds = split(session.seed, roster.threshold, size)
        mask_secrets = split(session.mask_secret, roster.threshold, size)
        shares = [
            Shares(seed=seed, mask_secret=mask_secret, exponents=session.exponents)
            for seed, mask_secret in zip(seeds, mask_secrets, strict=True)
        ]
        pair, sealed = KeyPair(session.message_secret), {}
        for peer, member in enumerate(roster.members):
            if peer != place:
                # Padded, or its length would tell the parent something of the exponents.
                text = shares[peer].as_bytes().ljust(128 + 6 * len(session.layout))
                secret = pair.agree(member.keys.message_key)
                sealed[peer] = seal(secret, digest(group, [place, peer]), text)
        self._save(session, roster=roster, held={place: shares[place]}, next_step="masked input")
        return Sealed(shares=sealed)

    def _check_roster(self, advertised: SignedKeys, roster: Roster) -> None:
        everyone = [member.keys for member in roster.members]
        names = sorted(keys.name for keys in everyone)
        public = {key for keys in everyone for key in (keys.message_key, keys.mask_key)}
        if advertised not in roster.members:
            raise ProtocolError("the group lacks the keys that it has just made")
        if len(set(names)) < len(names) or len(public) < 2 * len(names):
            raise ProtocolError("a client or a key is in the group twice")
        if roster.least < self.min_group or len(names) < roster.threshold:
            fewest, needed = min(roster.least, len(names)), max(roster.least, self.min_group)
            raise ProtocolError(f"the sum could be of {fewest} client(s), and it needs {needed}")
        for member in roster.members:
            keys = member.keys
            self.signer.verify(keys.name, member.certificate, _signed_keys(keys), member.signature)
            if keys.request != advertised.keys.request:
                raise ProtocolError(f"{keys.name} was sent another model, round or setting")
        only_with = advertised.keys.only_with
        if only_with and (only_with != names or roster.threshold < len(names)):
            raise ProtocolError("it has sent this same update in a sum of other clients")

    def _masked_input(
        self, session: _Session, roster: Roster, delivery: Delivery
    ) -> fixed_point.Words:
        held, pair, group = dict(session.held), KeyPair(session.message_secret), roster.digest()
        [place] = held
        for peer, sealed in delivery.shares.items():
            if peer == place or peer >= len(roster.members):
                raise ProtocolError("it was sent shares from outside the group")
            keys = roster.members[peer].keys
            text = unseal(pair.agree(keys.message_key), digest(group, [peer, place]), sealed)
            shares = text and messages.parse(Shares, text)
            if not shares or len(shares.exponents) != len(session.layout):
                raise ProtocolError(f"the shares of {keys.name} are not for this sum")
            held[peer] = shares
        _require_threshold(held, roster, "shared their keys")
        holders = messages.holders_needed(len(held), roster.threshold, roster.least)
        exponents = fixed_point.common_exponents([s.exponents for s in held.values()], holders)
        words = fixed_point.encode(session.layout, self._input(session), exponents, len(held))
        view = mask_view(roster, held, exponents)
        apply_mask(words, session.seed, view, adds=True)
        pair = KeyPair(session.mask_secret)
        for peer in held.keys() - {place}:
            secret = pair.agree(roster.members[peer].keys.mask_key)
            apply_mask(words, secret, view, adds=place < peer)
        # Above the threshold, the others can unmask the sum without asking this member again.
        if len(roster.members) > roster.threshold:
            self._add_to_ledger(session, roster, held)
        self._save(session, held=held, exponents=exponents, next_step="consistency")
        return words

    def _sign_survivors(self, session: _Session, roster: Roster, places: list[int]) -> Signature:
        survivors = sorted(set(places))
        if not session.held.keys() >= set(survivors):
            raise ProtocolError("a survivor has not shared its keys")
        if roster.members.index(session.advertised) not in survivors:
            raise ProtocolError("it is said to have dropped out")
        _require_threshold(survivors, roster, "sent their input")
        signature = self.signer.sign(_signed_survivors(roster, session.held, survivors))
        self._save(session, survivors=survivors, next_step="unmasking")
        return Signature(signature=signature)

    def _unmask(self, session: _Session, roster: Roster, request: Signatures) -> Revealed:
        if not request.signatures.keys() <= set(session.survivors):
            raise ProtocolError("a client that is no survivor has signed the list")
        _require_threshold(request.signatures, roster, "signed the list of survivors")
        signed = _signed_survivors(roster, session.held, session.survivors)
        for peer, signature in request.signatures.items():
            member = roster.members[peer]
            self.signer.verify(member.keys.name, member.certificate, signed, signature)
        self._add_to_ledger(session, roster, session.survivors)
        self.say(f"The update is in a secure sum of {', '.join(roster.names(session.survivors))}")
        shares = {  # never both secrets of one member, which would unmask its input
            peer: held.seed if peer in session.survivors else held.mask_secret
            for peer, held in session.held.items()
        }
        return Revealed(shares=shares, exponents=session.exponents)

    def _input(self, session: _Session) -> Values:
        record = self.state.pop(INPUT)
        assert isinstance(record, ArrayRecord)
        arrays = from_record(record)
        return [arrays.get(str(k)) for k in range(len(session.layout))]

    def _add_to_ledger(self, session: _Session, roster: Roster, places: Collection[int]) -> None:
        names = ",".join(roster.names(places))
        for fingerprint in session.fingerprints:
            if self.ledger.get(fingerprint) != names:
                self.ledger[fingerprint] = names

    def _save(self, session: _Session, **changes: object) -> None:
        self.state[SESSION] = ConfigRecord({"json": session.model_copy(update=changes).as_bytes()})


def mask_view(roster: Roster, sharers: Collection[int], exponents: fixed_point.Exponents) -> bytes:
    """Return what members must agree on for their masks to cancel.

    Otherwise an accomplice could give all but one member a scale that rounds their inputs to zero.
    """
    return digest(roster.digest(), sorted(sharers), exponents)


def _signed_keys(keys: Keys) -> bytes:
    return DOMAIN + b"keys" + keys.as_bytes()


def _signed_survivors(roster: Roster, sharers: Collection[int], survivors: list[int]) -> bytes:
    return DOMAIN + b"survivors" + digest(roster.digest(), sorted(sharers), survivors)


def _require_threshold(members: Collection[int], roster: Roster, did: str) -> None:
    if len(members) < roster.threshold:
        raise ProtocolError(f"only {len(members)} {did}, of the {roster.threshold} needed")

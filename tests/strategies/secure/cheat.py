"""A parent that takes the five steps by hand, so that a test can change any message."""

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict

from strategies.secure import messages
from strategies.secure.messages import (
    Advertised,
    Begin,
    Delivery,
    Revealed,
    Roster,
    Sealed,
    Signature,
    Signatures,
    Survivors,
)
from strategies.tier.secure_mod import GUARDED_MODEL
from tests.strategies.nodes import record
from tests.strategies.secure.parties import Clients, whole_numbers


class Parent:
    """``refusals`` has each client's first."""

    def __init__(self, clients=6, **options):
        self.grid, self.everyone = Clients(whole_numbers(clients), **options), list(range(clients))
        self.refusals = {}

    def ask(self, k, content, group_id=None):
        [reply] = self.grid.send_and_receive([Message(content, k + 2, "train", group_id=group_id)])
        if reply.has_error():
            self.refusals.setdefault(k, reply.error.reason)
        return reply.content if reply.has_content() else None

    def each(self, clients, request, kind):
        replies = {k: self.ask(k, request(k).content()) for k in clients}
        return {k: messages.read(kind, r) if kind else r for k, r in replies.items() if r}

    def request(self, k, model=0.0, server_round=1):
        names = {"weighted_by_key": "num-examples", "arrayrecord_key": "arrays"}
        begin = Begin(group=None, largest=99, is_weighted=True, **names)
        config = ConfigRecord({"server-round": server_round, "party-id": k})
        arrays = record(w=np.full(8, model, np.float32))
        return RecordDict({**begin.content(), GUARDED_MODEL: arrays, "config": config})

    def advertise(self, clients=None, group_id=None, **request):
        clients = clients or self.everyone
        replies = [self.ask(k, self.request(k, **request), group_id) for k in clients]
        return [messages.read(Advertised, each).signed for each in replies]

    def share(self, keys, clients=None, least=2):
        roster = Roster(members=keys, least=least)
        self.sealed = self.each(clients or self.everyone, lambda _: roster, Sealed)
        return self.sealed

    def delivery(self, k, senders=None):
        senders = set(senders or self.sealed) - {k}
        return Delivery(shares={sender: self.sealed[sender].shares[k] for sender in senders})

    def collect(self, clients=None, senders=None):
        return self.each(clients or self.sealed, lambda k: self.delivery(k, senders), None)

    def confirm(self, survivors, clients=None):
        signed = self.each(clients or survivors, lambda _: Survivors(places=survivors), Signature)
        return {k: each.signature for k, each in signed.items()}

    def unmask(self, signatures, clients=None):
        return self.each(
            clients or signatures, lambda _: Signatures(signatures=signatures), Revealed
        )

    def up_to_inputs(self):
        self.share(self.advertise())
        return self.collect()

    def honestly(self):
        return self.unmask(self.confirm(list(self.up_to_inputs())))

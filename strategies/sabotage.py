"""Simulated faults and attacks, applied to replies before anything checks them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from flwr.app import Message, MetricRecord, RecordDict

from .compression import Compressor, read_model
from .errors import BadReplyError
from .layout import Arrays, Layout, from_record, to_record
from .replies import COUNT_KEY, model_record_name, read_metrics
from .roster import Party
from .rounds import Place
from .rules import Vector

Claim = tuple[Vector, float]  # an update and its sample count


class Saboteur:
    """Decides who fails and who lies. This base class leaves everybody alone."""

    def absence(self, number: int, edge_round: int, party: Party) -> str | None:
        """Return why a drawn client will not reply, if it will not."""
        return None

    def is_bad(self, party: str) -> bool:
        """Tell whether this client or edge forges its updates."""
        return False

    def forge(self, number: int, place: Place, claims: Mapping[str, Claim]) -> dict[str, Claim]:
        """Return what the bad parties of one tier send, having seen what everybody would."""
        return {}


class Delivery(NamedTuple):
    """A party's reply, and the model that it answers."""

    party: str
    sent: Arrays
    reply: Message


def interfere(
    saboteur: Saboteur,
    number: int,
    edge_round: int,
    messages: Sequence[Message],
    send: Callable[..., Iterator[Message]],
    tiers: Mapping[int, tuple[Party, str]],
    layout: Layout,
    compressor: Compressor | None,
) -> Iterator[Message]:
    """Yield the replies of one exchange. Only a tier with a bad client is held in memory."""

    def party_of(message: Message) -> Party:
        return tiers[message.metadata.dst_node_id][0]

    replies = send(absence=lambda message: saboteur.absence(number, edge_round, party_of(message)))
    for tier, group in groupby(messages, key=lambda each: tiers[each.metadata.dst_node_id][1]):
        requests = list(group)
        if not any(saboteur.is_bad(party_of(request).name) for request in requests):
            yield from (next(replies) for _ in requests)
            continue
        records = [request.content.array_records["arrays"] for request in requests]
        sent = {key: from_record(each) for key, each in {id(r): r for r in records}.items()}
        deliveries = [
            Delivery(party_of(request).name, sent[id(record)], next(replies))
            for request, record in zip(requests, records, strict=True)
        ]
        sabotage(saboteur, number, Place(tier, edge_round), deliveries, layout, compressor)
        while deliveries:
            yield deliveries.pop(0).reply


def sabotage(
    saboteur: Saboteur,
    number: int,
    place: Place,
    deliveries: Sequence[Delivery],
    layout: Layout,
    compressor: Compressor | None,
) -> None:
    """Change the bad parties' replies to one tier. Abstentions and faults stay as they are."""
    claims, models = {}, {}
    for party, sent, reply in deliveries:
        try:
            if count := read_metrics(reply)[0]:
                record = reply.content.array_records[model_record_name(reply)]
                model = read_model(record, sent, layout, compressor)
                models[party] = {name: model[name] for name in layout.integers}
                claims[party] = (layout.flatten(model) - layout.flatten(sent), count)
        except BadReplyError:
            continue
    forged = saboteur.forge(number, place, claims)
    for party, sent, reply in deliveries:
        if party in forged:
            update, count = forged[party]
            metrics = MetricRecord({**read_metrics(reply)[1], COUNT_KEY: count})
            arrays = to_record(layout.unflatten(layout.flatten(sent), models[party], update))
            reply.content = RecordDict({"arrays": arrays, "metrics": metrics})

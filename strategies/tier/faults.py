"""Applying a fault injector's failures and attacks, before a tier checks the replies."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from flwr.app import Message, RecordDict

from ..messaging import from_record
from ..messaging.replies import NoUpdate, Update, model_record_name
from ..rules import Vector
from .clients import Clients
from .hooks import FaultInjector
from .round import Round
from .state import CLOUD, Place
from .topology import Client
from .trial import try_rule
from .uplink import Uplink


def with_faulty_clients(
    faults: FaultInjector,
    children: Clients,
    messages: Sequence[Message],
    send: Callable[..., Iterator[Message]],
) -> Iterator[Message]:
    """Yield the replies of one exchange. Only a tier with an attacker is held in memory.

    Attacks are written into the replies, so that a subclass's ``aggregate_train`` meets them too.
    """
    current, uplink = children.round, children.uplink
    position = current.server_round, current.sub_round

    def client_of(message: Message) -> Client:
        return current.tiers.by_node[message.metadata.dst_node_id]

    replies = send(absence=lambda message: faults.absence(*position, client_of(message)))
    for tier, group in groupby(messages, key=lambda message: client_of(message).edge):
        requests = [(client_of(message).name, message.content) for message in group]
        if not any(faults.is_attacker(name) for name, _ in requests):
            yield from (next(replies) for _ in requests)
            continue
        held, updates = [], []
        for name, content in requests:
            sent = content.array_records[
                model_record_name(content, current.options.arrayrecord_key)
            ]
            held.append(next(replies))
            updates.append(uplink.read(name, held[-1], from_record(sent)))
        attacks = _attacks(faults, current, Place(tier, current.sub_round), updates, uplink)
        updates.clear()
        for name, _ in requests:
            if name in attacks:
                held[0].content = attacks.pop(name)
            yield held.pop(0)


def with_hostile_edges(
    faults: FaultInjector, current: Round, updates: Iterable[Update | NoUpdate], uplink: Uplink
) -> Iterable[Update | NoUpdate]:
    """Return the edges' updates, with the attacks of those that are hostile."""
    if not any(map(faults.is_attacker, current.topology.edges)):
        return updates
    attacks = _attacks(faults, current, CLOUD, updates := list(updates), uplink)
    return [
        uplink.read(u.sender, attacks[u.sender], current.model) if u.sender in attacks else u
        for u in updates
    ]


def _attacks(
    faults: FaultInjector,
    current: Round,
    place: Place,
    updates: list[Update | NoUpdate],
    uplink: Uplink,
) -> dict[str, RecordDict]:
    """Return the attackers' replies to one tier. Abstentions and failures stay as they are."""
    spec, valid = current.spec, {u.sender: u for u in updates if isinstance(u, Update) and u.weight}
    claims = {
        name: (spec.flatten(u.arrays) - spec.flatten(u.base), u.weight) for name, u in valid.items()
    }

    def trial(replaced: Mapping[str, Vector]) -> Vector:
        changes = [replaced.get(name, change) for name, (change, _) in claims.items()]
        return try_rule(current.rules[place.tier], spec, list(valid.values()), changes)

    replies = {}
    for name, (change, weight) in faults.attack(current.server_round, place, claims, trial).items():
        model = spec.unflatten(spec.flatten(valid[name].base), valid[name].arrays, change)
        replies[name] = uplink.write(valid[name]._replace(arrays=model, weight=weight))
    return replies

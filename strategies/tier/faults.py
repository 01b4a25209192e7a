"""Applying a fault injector's failures and attacks to every payload, before a tier checks them."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np
from flwr.app import Message, RecordDict

from ..messaging import Arrays
from ..rules import Vector
from ..rules.means import Mean
from ..rules.traits import updates_needed
from .children import Batch, Children, Nodes, Tiers, Updates
from .options import EdgeOptions
from .privacy import clipped
from .update import MODEL, NoUpdate, Step, Task, Update


def with_faulty_clients(
    batches: Sequence[Batch],
    messages: Iterable[Message],
    send: Callable[..., Iterator[Message]],
) -> Iterator[Message]:
    """Yield the replies of one exchange. Only a tier with an attacker is held in memory.

    Attacks are written into the replies, so that a subclass's ``aggregate_train`` meets them too.
    """

    def batch_of(node_id: int) -> Batch:
        return next(batch for batch in batches if node_id in batch.nodes.members)

    def absence(message: Message) -> str | None:
        nodes, step, _ = batch_of(node := message.metadata.dst_node_id)
        position = step.server_round, step.index_in_round
        return nodes.context.faults.absence(*position, nodes.members[node])

    replies = send(absence=absence)
    for (nodes, step, tasks), group in groupby(
        (m.metadata.dst_node_id for m in messages), batch_of
    ):
        clients = [nodes.members[node] for node in group]
        if not any(nodes.context.faults.is_attacker(client.name) for client in clients):
            yield from (next(replies) for _ in clients)
            continue
        held, models = [next(replies) for _ in clients], {t.child.name: t.model for t in tasks}
        updates = [
            nodes.read(client, reply, models.get(client.name, tasks[-1].model))
            for client, reply in zip(clients, held, strict=True)
        ]
        attacks = _attacks(nodes, step, _aimed_at(nodes, step, tasks[0].model, updates))
        updates.clear()
        for client in clients:
            if client.name in attacks:
                held[0].content = attacks.pop(client.name)
            yield held.pop(0)


def _aimed_at(
    nodes: Nodes, step: Step, model: Arrays, updates: Sequence[Update | NoUpdate]
) -> list[Update | NoUpdate]:
    """Return the updates that the step will take, and those of any attackers that it will not."""
    taken = {each.sender: each for each in nodes.would_take(step, model, updates)}
    attackers = {u.sender: u for u in updates if nodes.context.faults.is_attacker(u.sender)}
    return list((taken | attackers).values())


class HostileTiers(Tiers):
    """Edges of which some attack the cloud."""

    async def updates(self, step: Step, tasks: Sequence[Task]) -> Updates:
        updates = [update async for update in super().updates(step, tasks)]
        attacks = _attacks(self, step, updates)
        for task, update in zip(tasks, updates, strict=True):
            attack = attacks.get(update.sender)
            yield self.uplink.read(update.sender, attack, task.model) if attack else update


def _attacks(
    children: Children, step: Step, updates: Sequence[Update | NoUpdate]
) -> dict[str, RecordDict]:
    """Return the attackers' replies to one tier. Abstentions and failures stay as they are.

    Attackers know each payload's bounds, and stay within them.
    """
    valid = {u.sender: u for u in updates if isinstance(u, Update) and u.weight}
    forged: dict[str, Update] = {}
    for name, payload in children.payloads.items():
        senders, spec = [u for u in valid.values() if name in u.payloads], payload.spec
        claims = {
            u.sender: (
                spec.flatten(u.payloads[name]) - spec.flatten(payload.origin(u.base)),
                u.weight,
            )
            for u in senders
        }
        trial = functools.partial(
            _trial, children, name, senders, claims, max(len(updates), children.sample_size)
        )
        where = step.server_round, children.place(step), name
        for sender, (change, weight) in children.context.faults.attack(
            *where, claims, trial
        ).items():
            update = forged.get(sender, valid[sender])
            if name == MODEL:
                update = update._replace(weight=weight)
            else:  # sums grow with the number of samples that is claimed
                change = change * (weight / valid[sender].weight)
            arrays = _sent(children, name, valid[sender], change)
            forged[sender] = update._replace(payloads={**update.payloads, name: arrays})
    return {sender: children.uplink.write(update) for sender, update in forged.items()}


def _sent(children: Children, name: str, update: Update, change: Vector) -> Arrays:
    """Return a payload of an update, with another change and its own integer arrays."""
    payload = children.payloads[name]
    moved = payload.spec.moved(payload.origin(update.base), payload.clamped(change))
    return moved | {key: update.payloads[name][key] for key in payload.spec.integers}


def _trial(
    children: Children,
    name: str,
    senders: Sequence[Update],
    claims: Mapping[str, tuple[Vector, float]],
    sampled: int,
    replaced: Mapping[str, Vector],
) -> Vector:
    """Return what the tier would make of a payload, for each sender. No state changes."""
    payload, options = children.payloads[name], children.context.options
    changes = [replaced.get(sender, change) for sender, (change, _) in claims.items()]
    counts, rule = [each.weight for each in senders], children.context.rules[children.tier]
    privacy = options.edge_privacy if isinstance(options, EdgeOptions) else None
    if privacy and not isinstance(children, Tiers):  # no attacker knows the noise
        bound = payload.norm or privacy.clip
        return Mean()([clipped(change, bound) for change in changes], counts)
    if len(changes) < updates_needed(rule.given, sampled):
        return Mean()(changes, counts)
    rule, base = rule.spare().for_sample(sampled), senders[0].base
    reducer = payload.reducer(rule, base)
    for sender, change in zip(senders, changes, strict=True):
        reducer.add(_sent(children, name, sender._replace(base=base), change), sender.weight)
    combined, _ = reducer.finish(rule, senders)
    if combined is None:
        return np.zeros(payload.spec.size)
    return combined if name == MODEL else combined / len(senders)

"""An edge as a tier: whom it samples, how it aggregates, and what it weighs at the cloud."""

import functools
from collections.abc import Callable, Sequence

from ..messaging import Arrays
from ..rules.traits import updates_needed
from ..sampling import sample, sample_sizes, stream
from ..topology import Client, Topology
from .aggregators import Aggregator, RuleAggregator
from .arrivals import FirstReplies, Quota, ScheduledClients
from .children import Clients, EdgeClients
from .clocks import Clock
from .context import RoundContext
from .options import EdgeOptions, Options, SimulatedSums
from .privacy import PrivateAggregator
from .rule import TierRule
from .secure import MaskedAggregator, MaskingClients, SimulatedAggregator
from .tier import Tier
from .update import Step


def edge_tiers(
    context: RoundContext, options: EdgeOptions, topology: Topology, clock: Clock
) -> list[Tier]:
    """Return the topology's edges, for one cloud round."""

    @functools.lru_cache(maxsize=1)
    def quotas(step: Step) -> dict[str, Quota]:  # a hook may change the options between steps
        return edge_quotas(options, topology)

    return [_edge(context, options, topology, name, quotas, clock) for name in topology.edges]


def edge_sample_sizes(options: Options, topology: Topology) -> dict[str, int]:
    """Return how many clients each edge samples for an edge round."""
    pools = list(map(len, topology.edges.values()))
    sizes = sample_sizes(pools, options.fraction_train, options.min_train_nodes)
    secure = options.secure_aggregation if isinstance(options, EdgeOptions) else None
    least = secure.smallest_sample if secure else 1
    return {
        edge: max(size, min(max(least, topology.min_groups.get(edge, 1)), pool))
        for edge, size, pool in zip(topology.edges, sizes, pools, strict=True)
    }


def edge_quotas(options: EdgeOptions, topology: Topology) -> dict[str, Quota]:
    """Return how many clients each edge draws for an edge round, and how many it waits for."""
    quotas = {}
    for edge, sampled in edge_sample_sizes(options, topology).items():
        if not options.schedule:
            quotas[edge] = Quota(sampled, sampled, sampled)
            continue
        drawn, wanted = options.schedule.sizes(sampled, len(topology.edges[edge]))
        updates = max(updates_needed(options.edge_rule, drawn), topology.min_groups.get(edge, 1))
        quotas[edge] = Quota(drawn, min(drawn, max(wanted, updates, options.edge_quorum)), updates)
    return quotas


def edge_sample(pool: Sequence[Client], size: int, seed: int, step: Step) -> list[Client]:
    """Return an edge's sample. It follows from the seed, so the cloud can count it beforehand."""
    return sample(pool, min(size, len(pool)), stream(seed, "train", step.number, pool[0].id))


def _edge(
    context: RoundContext,
    options: EdgeOptions,
    topology: Topology,
    name: str,
    quotas: Callable[[Step], dict[str, Quota]],
    clock: Clock,
) -> Tier:
    everyone, secure = topology.edges[name], options.secure_aggregation
    has_masks = secure and not isinstance(secure, SimulatedSums)
    clients: Clients = EdgeClients(context, topology, name)
    if has_masks:
        clients = MaskingClients(context, name, clients.members)
    elif options.schedule:
        clients = ScheduledClients(
            context, topology, name, options.schedule, clock, lambda step: quotas(step)[name]
        )

    def rule() -> TierRule:
        return context.rule(name, options.edge_rule)

    def aggregator(step: Step, model: Arrays) -> Aggregator:
        if secure:
            kind = MaskedAggregator if has_masks else SimulatedAggregator
            return kind(clients, rule, options.edge_quorum, secure, step, model)
        if options.edge_privacy:
            return PrivateAggregator(clients, rule, options.edge_privacy, step, model)
        if isinstance(clients, ScheduledClients):
            return FirstReplies(clients, rule, options.edge_quorum, step, model)
        return RuleAggregator(clients, rule, options.edge_quorum, step, model)

    def schedule(step: Step) -> list[Client]:
        # Who is busy depends on the clients' data, and a private round's sample must not.
        busy = set() if options.edge_privacy else context.unavailable(clients.members)
        at_work = clients.carried_over(step)
        busy |= {client.node_id for client in at_work}
        free = [client for client in everyone if client.node_id not in busy] if busy else everyone
        clients.sample_size = quotas(step)[name].drawn
        if at_work and not free:
            return at_work
        # Where nobody is free, the messages fail at once and say why.
        wanted = max(0, clients.sample_size - len(at_work))
        pool, behind = free or everyone, clock.busy(clients) if options.schedule else None
        if not behind:
            return at_work + edge_sample(pool, wanted, options.seed, step)
        # One that is finishing a dropped job would begin late, so it is drawn only if need be.
        shuffled = edge_sample(pool, len(pool), options.seed, step)
        return at_work + sorted(shuffled, key=lambda client: client.node_id in behind)[:wanted]

    rounds, observers = options.edge_rounds, context.observers
    return Tier(name, everyone[0].id, clients, schedule, aggregator, rounds, observers=observers)

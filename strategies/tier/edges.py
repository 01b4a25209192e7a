"""An edge as a tier: whom it samples, how it aggregates, and what it weighs at the cloud."""

import functools
from collections.abc import Callable, Sequence

from ..messaging import Arrays
from ..sampling import sample, sample_sizes, stream
from ..topology import Client, Topology
from .aggregators import Aggregator, RuleAggregator
from .children import Clients
from .context import RoundContext
from .options import EdgeOptions, Options, SimulatedSums
from .privacy import PrivateAggregator
from .rule import TierRule
from .secure import MaskedAggregator, MaskingClients, SimulatedAggregator
from .tier import Tier
from .update import Step


def edge_tiers(context: RoundContext, options: EdgeOptions, topology: Topology) -> list[Tier]:
    """Return the topology's edges, for one cloud round."""

    @functools.lru_cache(maxsize=1)
    def sizes(step: Step) -> dict[str, int]:  # a hook may change the options between steps
        return edge_sample_sizes(options, topology)

    return [_edge(context, options, topology, name, sizes) for name in topology.edges]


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


def edge_sample(pool: Sequence[Client], size: int, seed: int, step: Step) -> list[Client]:
    """Return an edge's sample. It follows from the seed, so the cloud can count it beforehand."""
    return sample(pool, min(size, len(pool)), stream(seed, "train", step.number, pool[0].id))


class EdgeClients(Clients):
    """An edge weighs all its clients, sampled or not: by their sizes, or their last counts."""

    def __init__(self, context: RoundContext, topology: Topology, edge: str) -> None:
        super().__init__(context, edge, topology.edge_members[edge])
        self._known_size = topology.edge_sizes.get(edge)

    def size(self) -> float:
        if self._known_size is not None:
            return self._known_size
        counts, clients = self.context.state.sample_counts, self.members.values()
        return sum(counts.get(c.id, 0) if c.size is None else c.size for c in clients)


def _edge(
    context: RoundContext,
    options: EdgeOptions,
    topology: Topology,
    name: str,
    sizes: Callable[[Step], dict[str, int]],
) -> Tier:
    everyone, secure = topology.edges[name], options.secure_aggregation
    has_masks = secure and not isinstance(secure, SimulatedSums)
    clients: Clients = EdgeClients(context, topology, name)
    if has_masks:
        clients = MaskingClients(context, name, clients.members)

    def rule() -> TierRule:
        return context.rule(name, options.edge_rule)

    def aggregator(step: Step, model: Arrays) -> Aggregator:
        if secure:
            kind = MaskedAggregator if has_masks else SimulatedAggregator
            return kind(clients, rule, options.edge_quorum, secure, step, model)
        if options.edge_privacy:
            return PrivateAggregator(clients, rule, options.edge_privacy, step, model)
        return RuleAggregator(clients, rule, options.edge_quorum, step, model)

    def schedule(step: Step) -> list[Client]:
        # Who is busy depends on the clients' data, and a private round's sample must not.
        busy = set() if options.edge_privacy else context.unavailable(clients.members)
        free = [client for client in everyone if client.node_id not in busy] if busy else everyone
        clients.sample_size = sizes(step)[name]
        # Where nobody is free, the messages fail at once and say why.
        return edge_sample(free or everyone, clients.sample_size, options.seed, step)

    rounds, observers = options.edge_rounds, context.observers
    return Tier(name, everyone[0].id, clients, schedule, aggregator, rounds, observers=observers)

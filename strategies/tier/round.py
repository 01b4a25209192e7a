"""A cloud round in progress: what a strategy holds between its hooks."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict

from ..messaging import Arrays, ModelSpec, from_record
from ..messaging.exchange import InOrder
from ..messaging.replies import NoUpdate, Update
from ..rules import Vector
from ..rules.traits import AnyRule
from ..sampling import stream
from .edge_samples import edge_sample_sizes
from .hooks import FaultInjector, Observer
from .options import EdgeOptions, Options
from .privacy import PrivateMean, PrivateStep
from .rule import TierRule
from .state import Place, RoundReport
from .statistics import MethodRequest, added
from .step import TierStep
from .topology import Topology
from .uplink import Uplink

log = logging.getLogger("flwr")  # where a Flower user already looks


@dataclass
class Round:
    """The training or the evaluation of one cloud round.

    A sub-round is one exchange of messages: an edge round, or a period of the groups.
    ``model`` is the cloud's, and ``tiers`` says which tier takes each reply in this sub-round.
    """

    options: Options
    server_round: int
    model: Arrays
    spec: ModelSpec
    topology: Topology
    memory: Arrays = field(default_factory=dict)
    rules: dict[str, TierRule] = field(default_factory=dict)
    observer: Observer = field(default_factory=Observer)
    faults: FaultInjector | None = None
    request: MethodRequest = field(default_factory=MethodRequest)
    own_loop: bool = False  # else somebody else's loop calls the hooks
    sub_round: int = 1
    report: RoundReport = field(default_factory=RoundReport)
    config: dict[str, Any] = field(default_factory=dict)  # what the cloud's rule tells clients
    records: list[RecordDict] = field(default_factory=list)  # for a function that pools metrics

    timeout: float | None = None  # for a client's reply, if the loop says
    is_available: Callable[[int], bool] | None = None  # unless every node is

    def __post_init__(self) -> None:
        self.tiers = self.topology
        self._flattened: tuple[Arrays, Vector] | None = None

    @property
    def is_private(self) -> bool:
        """Whether the edges release a noisy mean, and nothing else of their clients."""
        return isinstance(getattr(self.options, "edge_rule", None), PrivateMean)

    def rule_of(self, tier: str, rule: AnyRule) -> TierRule:
        """Return a tier's own instance of a rule."""
        if tier not in self.rules or self.rules[tier].rule is not rule:
            self.rules[tier] = TierRule(tier, rule, self.memory, self.options)
        return self.rules[tier]

    def configure(
        self, tier: str, rule: AnyRule, step: int, model: ArrayRecord, children: Mapping[str, int]
    ) -> defaultdict[str, dict[str, Any]]:
        """Begin a tier's step, and return what its rule adds to each child's config."""
        entries: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        if adapter := self.rule_of(tier, rule).adapter:
            adapter.disable_sampling()
            asked = adapter.configure("train", step, from_record(model), self.spec, children, {})
            entries.update({name: request.config for name, request in asked.items()})
        return entries

    def step(self, place: Place, base: Arrays, rule: AnyRule, quorum: int) -> TierStep:
        """Return a tier's step from the model ``base``."""
        aggregator = self.rule_of(place.tier, rule).aggregator(self.spec, self._vector_of(base))
        options = self.options
        step = place, self.spec, rule, aggregator, quorum, options.too_few, self.report
        if not isinstance(rule, PrivateMean):
            return TierStep(*step, options.limits.growth)
        key = f"noise of {place.tier}", self.server_round, self.sub_round
        rng = np.random.default_rng() if options.secret_noise else stream(options.seed, *key)
        sampled = edge_sample_sizes(options, self.topology)[place.tier]
        return PrivateStep(*step, mean=rule, base=base, sampled=sampled, rng=rng)

    def screened(self, place: Place, update: Update | NoUpdate) -> Update | NoUpdate:
        """Return an update without the metrics that are out of bounds, and note who sent them."""
        if isinstance(update, NoUpdate) or (self.is_private and place.edge_round):
            return update
        metrics, why = self.options.limits.screened(update.metrics)
        if why is None:
            return update
        self.report.notes.append(f"{place}: left out a metric of {update.sender}: {why}")
        return update._replace(metrics=metrics)

    def finish_cloud_step(
        self, step: TierStep, optimizer: Callable[[Vector], Vector] | None = None
    ) -> Arrays | None:
        """Return the cloud's new model, if any. A round is lost when each such step in it is."""
        if model := step.finish(optimizer):
            self.observer.on_aggregation(step.place, self.model, model)
            self.report.statistics = added(self.report.statistics, step.statistics.total())
        self.report.lost = step.lost and (self.report.lost or step.place.edge_round in (None, 1))
        return model

    def edge_uplink(self, options: EdgeOptions) -> Uplink:
        """Return the link on which edges reply."""
        replies = options.edge_rounds * max(map(len, self.topology.edges.values()), default=1)
        return Uplink(self.spec, options, options.edge_compression, self.request, replies)

    def position(self, node_id: int) -> int:
        """Return a node's place in the order in which replies are combined."""
        return self.tiers.position.get(node_id, -1)

    def by_tier(self, replies: Iterable[Message]) -> Iterator[tuple[str, Iterator[Message]]]:
        """Group the replies by the tier that takes them. What is ``InOrder`` stays lazy."""
        if not isinstance(replies, InOrder):
            replies = sorted(replies, key=lambda reply: self.position(reply.metadata.src_node_id))
        seen, tier_of = set(), self.tiers.edge_of

        def is_expected(reply: Message) -> bool:
            if (node := reply.metadata.src_node_id) in seen or node not in tier_of:
                log.warning("Ignored a reply from node %d, which was not asked for one", node)
                return False
            seen.add(node)
            return True

        return groupby(filter(is_expected, replies), lambda r: tier_of[r.metadata.src_node_id])

    def _vector_of(self, model: Arrays) -> Vector:
        if model is not self.model:
            return self.spec.flatten(model)
        if self._flattened is None or self._flattened[0] is not model:  # the tiers share this one
            self._flattened = model, self.spec.flatten(model)
        return self._flattened[1]

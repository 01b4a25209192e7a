"""Flower's four hooks, as a facade over a tree of tiers.

``configure_train`` returns the messages that the paused tiers want sent, and ``aggregate_train``
resumes the tiers with the replies. So a cloud round takes one call of each for each edge round.
"""

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from .errors import RoundError
from .messaging import Arrays, from_record, records_of, to_record
from .messaging.exchange import error_reply
from .messaging.metrics import mean_metrics
from .report import CLOUD, RoundReport, log
from .sampling import sample, sample_sizes, stream
from .tier.children import Clients, Nodes, Running, in_order
from .tier.context import RoundContext
from .tier.options import MetricsFn, Options
from .tier.remote import RemoteEdges
from .tier.statistics import STATISTICS
from .tier.tier import Tier
from .tier.update import Step
from .topology import Client

HOOKS = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")
Contents = dict[tuple[int | None, str], RecordDict]  # small records, by edge round and client


class Training:
    """A cloud round in progress: the cloud's tier, paused before or during an exchange."""

    def __init__(
        self, context: RoundContext, cloud: Tier, arrays: ArrayRecord, server_round: int
    ) -> None:
        self.context, self.cloud, self.server_round = context, cloud, server_round
        self.running = Running(cloud.run(from_record(arrays), Step(server_round), {}))
        counts = (batch.step.count_in_round for batch in self.running.batches())
        self.exchanges, self.exchanges_planned = 0, max(counts, default=1)
        self.contents: Contents = {}
        self._arrays = arrays
        self._requests: list[Message] = []

    @property
    def recipients(self) -> list[Nodes]:
        """The children of each tier that takes part in this exchange."""
        return [batch.nodes for batch in self.running.batches()]

    def messages(self, arrays: ArrayRecord, config: ConfigRecord) -> list[Message]:
        """Begin an exchange. Between its own steps, the cloud goes on from any new ``arrays``."""
        model, self._arrays = None if arrays is self._arrays else from_record(arrays), arrays
        batches = self.running.batches(model)
        self._requests = [message for batch in batches for message in batch.messages(config)]
        return list(self._requests)

    def completed(self, replies: Iterable[Message]) -> list[Message]:
        """Return somebody else's list of replies in order, with an error for each that it lacks.

        A rule's allowance counts those too. A message has an id only if it was really sent.
        """
        replies = list(replies)
        answered = {reply.metadata.src_node_id for reply in replies}
        sent = (request for request in self._requests if request.metadata.message_id)
        missing = (request for request in sent if request.metadata.dst_node_id not in answered)
        errors = [error_reply(each, "no reply reached aggregate_train") for each in missing]
        return in_order([*replies, *errors], self.recipients)


class Hooks(Options, Strategy):
    """The hooks of every strategy here. Our own loop in ``base.py`` calls them too."""

    _training_in_progress: Training | None = None
    _open_evaluation: Clients | RemoteEdges | None = None
    _round_of_own_loop: RoundContext | None = None
    _is_in_flowers_loop = False

    @abstractmethod
    def _cloud_tier(self, context: RoundContext) -> Tier:
        """Return the cloud's tier for one round."""

    @abstractmethod
    def _context_for(self, grid: Grid, arrays: ArrayRecord) -> RoundContext:
        """Return the context of a round that somebody else's loop begins."""

    @abstractmethod
    def _evaluators(self, grid: Grid | None) -> Clients | RemoteEdges:
        """Return the nodes that an evaluation goes to, with any that have just connected."""

    @abstractmethod
    def _warnings_about(self, context: RoundContext, before: Arrays, after: Arrays) -> list[str]:
        """Return a warning for each array that could have been a variance, and no longer can."""

    @abstractmethod
    def _summary_lines(self) -> Sequence[str]:
        """Return the lines of the summary."""

    def summary(self) -> None:
        """Log the strategy's settings."""
        self._is_in_flowers_loop = True  # which begins with this call, through any wrapper
        for line in self._summary_lines():
            log.info("%s", line)

    @property
    def overrides_hooks(self) -> bool:
        """Whether a user's class defines a hook, which then expects to see every message."""
        kinds = itertools.takewhile(lambda kind: kind is not Hooks, type(self).__mro__)
        return any(hook in vars(owner) for owner in (self, *kinds) for hook in HOOKS)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Sample the clients for the next edge round or period, and send each its tier's model.

        Their config gains ``server-round`` (the cloud round), ``edge-round`` and ``party-id``.
        """
        if self._training_in_progress is None or not self._training_in_progress.exchanges:
            context = self._round_of_own_loop or self._context_for(grid, arrays)
            self._begin_training(context, arrays, server_round)
        elif self._training_in_progress.server_round != server_round:
            self._refuse_unfinished_round()
        return self._open_training().messages(arrays, config)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Have each tier combine its replies; after the last edge round, combine the edges.

        The arrays are the cloud's new model, or ``None`` while it has not changed. The metrics
        are the clients' over the cloud round so far.
        """
        training, self._training_in_progress = self._open_training(), None  # an error ends it
        cloud, report = training.cloud, training.context.report
        is_own_loop = self._round_of_own_loop is not None
        if self.overrides_hooks or not is_own_loop:
            replies = training.completed(replies)
        if self.train_metrics_aggr_fn:
            edge_round, recipients = training.exchanges + 1, training.recipients
            replies = _noting_contents(replies, recipients, edge_round, training.contents)
        start = cloud.model
        training.running.deliver(replies)
        training.exchanges += 1
        report.notes += self._warnings_about(training.context, start, cloud.model)
        if training.running.result is None:
            self._training_in_progress = training
        else:
            report.lost, report.statistics = cloud.is_lost, cloud.payloads.get(STATISTICS, {})
            if not is_own_loop:
                report.log_warnings(training.server_round)
        metrics = self._client_metrics(report, training.contents, self.train_metrics_aggr_fn)
        return None if cloud.model is start else to_record(cloud.model), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send the cloud's model to a share ``fraction_evaluate`` of all clients."""
        if self._is_in_flowers_loop:  # a loop of the user's own may evaluate at any time
            self._refuse_unfinished_round()
        elif self._training_in_progress and self._training_in_progress.exchanges:
            log.warning(
                "Evaluating in round %d, which has edge rounds or periods left", server_round
            )
        return self._evaluation_messages(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Aggregate the clients' metrics, leaving out bad replies."""
        nodes = self._open_evaluation or self._evaluators(None)
        report, contents = nodes.context.report, Contents()
        report.results = []  # a subclass may call this for each of several lists
        for reply in _noting_contents(in_order(replies, [nodes]), [nodes], None, contents):
            nodes.record_evaluation(reply)
        if not self._open_evaluation:
            report.log_warnings(server_round)
        return self._evaluation_metrics(report, contents)

    def __getstate__(self) -> dict[str, Any]:
        """Leave a round in progress out of a copy: a paused coroutine cannot be copied."""
        return vars(self) | {"_training_in_progress": None, "_round_of_own_loop": None}

    def _begin_training(
        self, context: RoundContext, arrays: ArrayRecord, server_round: int
    ) -> Training:
        training = Training(context, self._cloud_tier(context), arrays, server_round)
        self._training_in_progress = training
        return training

    def _open_training(self) -> Training:
        if self._training_in_progress is None:
            raise RuntimeError("call configure_train before aggregate_train")
        return self._training_in_progress

    def _refuse_unfinished_round(self) -> None:
        training, name = self._training_in_progress, type(self).__name__
        if training and training.exchanges and not self._round_of_own_loop:
            self._training_in_progress, count = None, training.exchanges_planned
            raise RoundError(
                f"the loop around {name} moved on after {training.exchanges} of its {count} edge "
                "rounds or periods. Flower's loop and its wrappers run one in a round, so set "
                f"edge_rounds (or periods) to 1. Or call {name}'s own start(), and make the "
                "wrapper a tier's rule, as in "
                "edge_rule=DifferentialPrivacyServerSideFixedClipping(FedAvg(), ...). "
                "In a loop of your own, give all edge rounds of a cloud round one server_round."
            )

    def _evaluation_messages(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        if not self.fraction_evaluate:
            return []
        nodes = self._open_evaluation or self._evaluators(grid)
        assert nodes.context.state.topology is not None
        clients: Sequence[Client] = nodes.context.state.topology.clients
        busy = nodes.context.unavailable(nodes.members)
        clients = [client for client in clients if client.node_id not in busy] or clients
        [size] = sample_sizes([len(clients)], self.fraction_evaluate, self.min_evaluate_nodes)
        sampled = sample(clients, size, stream(self.seed, "evaluate", server_round))
        return nodes.evaluation_messages(sampled, arrays, {**config, "server-round": server_round})

    def _evaluation_metrics(self, report: RoundReport, contents: Contents) -> MetricRecord | None:
        return self._client_metrics(report, contents, self.evaluate_metrics_aggr_fn)

    def _client_metrics(
        self, report: RoundReport, contents: Contents, pool: MetricsFn | None
    ) -> MetricRecord | None:
        results = [each for each in report.results if each.examples and each.place != CLOUD]
        key = self.weighted_by_key
        if not results:
            return None
        if pool is None:
            means = mean_metrics((each.examples, each.metrics) for each in results)
            return MetricRecord({key: sum(each.examples for each in results), **means})
        records = [  # of a client behind a real edge, only the metrics have come
            contents.get((each.place.edge_round, each.party))
            or RecordDict({"metrics": MetricRecord({**each.metrics, key: each.examples})})
            for each in results
        ]
        return pool(records, key)


def _noting_contents(
    replies: Iterable[Message], recipients: Sequence[Nodes], edge_round: int | None, kept: Contents
) -> Iterator[Message]:
    """Yield the replies, and keep their records without arrays for a function of the user's."""
    for reply in replies:
        if reply.has_content():
            node, content = reply.metadata.src_node_id, reply.content
            name = next(each.members[node].name for each in recipients if node in each.members)
            small: Mapping[str, Any] = {
                **records_of(content, MetricRecord),
                **records_of(content, ConfigRecord),
            }
            kept[edge_round, name] = RecordDict(dict(small))
            del content
        yield reply
        del reply

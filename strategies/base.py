"""What the strategies share: the loop over cloud rounds, and client evaluation."""

import functools
import logging
import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, get_args

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from .bound import Bound
from .compression import Compressor
from .enrolment import START_SECONDS
from .errors import BadReplyError, RoundError
from .exchange import Exchange, InOrder, address
from .layout import Arrays, Layout, from_record, payload_bytes, to_record
from .observer import Observer
from .open_round import OpenRound
from .replies import mean_metrics, read_metrics
from .roster import Party, Roster, draw, stream
from .rounds import Answer, Drop, Place, RoundReport, RoundState, stop_if_lost
from .rules import require_whole
from .sabotage import Saboteur, interfere
from .state import load_state, save_state
from .tier import Tier, TooFew
from .tier_rule import AnyRule, TierRule

log = logging.getLogger("flwr")  # where a Flower user already looks

WINDOW_BYTES, SMALLEST_WINDOW = 2**28, 8


class RoundStrategy(Strategy):
    """A strategy whose unit is one cloud round: state in, state out.

    A round has ``exchanges`` calls of ``configure_train`` and ``aggregate_train``. Methods
    beyond Flower's serve fedflower's runner, and are not part of the public interface.
    """

    def __init__(
        self,
        *,
        exchanges: int,
        fraction_train: float,
        fraction_evaluate: float,
        client_compression: Compressor | None,
        min_available_nodes: int | None,
        edge_quorum: int,
        cloud_quorum: int,
        too_few: TooFew,
        buffers: Collection[str],
        window: int | None,
        seed: int,
    ) -> None:
        if not 0 < fraction_train <= 1:
            raise ValueError(f"fraction_train must be above 0 and at most 1, not {fraction_train}")
        if not 0 <= fraction_evaluate <= 1:
            raise ValueError(f"fraction_evaluate must be from 0 to 1, not {fraction_evaluate}")
        if too_few not in get_args(TooFew):
            raise ValueError(f"too_few must be one of {get_args(TooFew)}, not {too_few!r}")
        for name, value in (("window", window), ("min_available_nodes", min_available_nodes)):
            if value is not None:
                require_whole(name, value)
        self.fraction_train, self.fraction_evaluate = fraction_train, fraction_evaluate
        self.client_compression = client_compression
        self.min_available_nodes, self.too_few = min_available_nodes, too_few
        self.buffers, self.window = frozenset(buffers), window
        self.seed = require_whole("seed", seed, least=0)
        self.edge_quorum = require_whole("edge_quorum", edge_quorum)
        self.cloud_quorum = require_whole("cloud_quorum", cloud_quorum)
        self.saboteur: Saboteur | None = None
        self.tier_rules: dict[str, TierRule] = {}
        self._exchanges, self._played = exchanges, -1
        self._roster, self._roster_is_fixed = Roster([]), False
        self._memory: Arrays = {}
        self._round: OpenRound | None = None
        self._report, self._evaluation = RoundReport(), RoundReport()
        self._observer = Observer()

    @abstractmethod
    def _enrol(self, grid: Grid, timeout: float) -> None:
        """Bring the roster up to date, before each cloud round."""

    @abstractmethod
    def bad_client_bound(self, hostile_edges: int = 0) -> Bound:
        """Return how many bad clients the rules are sure to tolerate, among those enrolled."""

    def use_roster(self, roster: Roster) -> None:
        """Work with these parties and no others."""
        self._roster, self._roster_is_fixed = roster, True

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Run ``num_rounds`` cloud rounds. The arguments and the result are Flower's.

        Raises
        ------
        RoundError
            After three cloud rounds in a row were lost to faults, or when a rule fails. Its
            ``result`` holds the last good model.
        """
        self.summary()
        timeout = math.inf if timeout is None else timeout  # as Flower's Grids take it
        if not self._roster_is_fixed:
            self._roster = Roster([])
        state = RoundState(0, from_record(initial_arrays))
        result = Result(arrays=to_record(state.arrays))

        def evaluate_centrally() -> None:
            if evaluate_fn and (metrics := evaluate_fn(state.round, result.arrays)) is not None:
                result.evaluate_metrics_serverapp[state.round] = metrics

        evaluate_centrally()
        try:
            if num_rounds:
                self._enrol(grid, timeout)
                _announce(self.bad_client_bound())
            while state.round < num_rounds:
                log.info("[CLOUD ROUND %d/%d]", state.round + 1, num_rounds)
                state, report = self.train_round(grid, state, train_config, timeout)
                result.arrays = to_record(state.arrays)
                _keep(result.train_metrics_clientapp, state.round, report)
                stop_if_lost(state, report)
                report = self.evaluate_round(grid, state, evaluate_config, timeout)
                _keep(result.evaluate_metrics_clientapp, state.round, report)
                evaluate_centrally()
        except RoundError as error:
            error.result = result
            raise
        return result

    def train_round(
        self,
        grid: Grid,
        state: RoundState,
        config: ConfigRecord | None,
        timeout: float,
        observer: Observer | None = None,
    ) -> tuple[RoundState, RoundReport]:
        """Run the cloud round after ``state``, which is left as it was."""
        self._enrol(grid, timeout)
        self._memory, self._observer = dict(state.memory), observer or Observer()
        if state.round != self._played:  # not the state that this object left: start from it
            self.tier_rules, self._played = {}, state.round
            load_state(self, self._memory, "strategy")
        number, arrays = state.round + 1, to_record(state.arrays)
        self._open_round(arrays)
        for _ in range(self._exchanges):
            messages = self.configure_train(number, arrays, ConfigRecord(dict(config or {})), grid)
            replies = self._exchange(grid, messages, arrays, timeout)
            trained, self._report.metrics = self.aggregate_train(number, replies)
            arrays = arrays if trained is None else trained
        for rule in self.tier_rules.values():
            rule.save(self._memory)
        save_state(self, self._memory, "strategy")
        self._played = number
        lost = state.lost + 1 if self._report.lost else 0
        return RoundState(number, from_record(arrays), self._memory, lost), self._report

    def evaluate_round(
        self, grid: Grid, state: RoundState, config: ConfigRecord | None, timeout: float
    ) -> RoundReport:
        """Have clients score the model of ``state`` on their own data."""
        self._evaluation = report = RoundReport()
        arrays, config = to_record(state.arrays), ConfigRecord(dict(config or {}))
        messages = self.configure_evaluate(state.round, arrays, config, grid)
        replies = self._exchange(grid, messages, arrays, timeout)
        report.metrics = self.aggregate_evaluate(state.round, replies)
        return report

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send the cloud's model to a share ``fraction_evaluate`` of all clients."""
        if not self.fraction_evaluate:
            return []
        self._enrol(grid, START_SECONDS)
        rng = stream(self.seed, "evaluate", server_round)
        return [
            address(party, MessageType.EVALUATE, arrays, {**config, "server-round": server_round})
            for party in draw(self._roster.parties, self.fraction_evaluate, rng)
        ]

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Average the clients' metrics by sample count, leaving out bad replies."""
        self._evaluation.answers = answers = []
        place = Place("evaluation")
        for party, reply in self._in_order(replies):
            try:
                answers.append(Answer(place, party.name, *read_metrics(reply)))
            except BadReplyError as fault:
                self._evaluation.dropped.append(Drop(place, party.name, str(fault)))
        return mean_metrics((answer.examples, answer.metrics) for answer in answers)

    def _open_round(self, arrays: ArrayRecord) -> None:
        start = from_record(arrays)
        self._round, self._report = OpenRound(start, Layout(start, self.buffers)), RoundReport()

    def _ensure_round(self, arrays: ArrayRecord, grid: Grid) -> OpenRound:
        if self._round is None:  # another loop than ours is calling the hooks
            self._enrol(grid, START_SECONDS)
            self._open_round(arrays)
        return self._current()

    def _current(self) -> OpenRound:
        if self._round is None:
            raise RuntimeError("call configure_train before aggregate_train")
        return self._round

    def _end_exchange(self) -> MetricRecord | None:
        """Move on to the next exchange, and return the clients' mean metrics so far."""
        current = self._current()
        current.edge_round += 1
        if current.edge_round > self._exchanges:
            self._round = None
        of_clients = (a for a in self._report.answers if a.place.edge_round is not None)
        return mean_metrics((answer.examples, answer.metrics) for answer in of_clients)

    def _train_message(
        self, party: Party, number: int, model: ArrayRecord, config: Mapping[str, Any]
    ) -> Message:
        current = self._current()
        entries = {**config, "server-round": number, "edge-round": current.edge_round}
        if self.client_compression:
            rng = stream(self.seed, "client compression", number, current.edge_round, party.id)
            entries |= self.client_compression.request(current.layout, rng)
        self._report.traffic["edge_to_client"] += payload_bytes(model)
        return address(party, MessageType.TRAIN, model, entries)

    def _step(self, number: int) -> int:
        """Return the number of this exchange, counted from the start of the run."""
        return (number - 1) * self._exchanges + self._current().edge_round

    def _rule_of(self, tier: str, rule: AnyRule) -> TierRule:
        if tier not in self.tier_rules or self.tier_rules[tier].rule is not rule:
            self.tier_rules[tier] = TierRule(tier, rule, self._memory, self.seed)
        return self.tier_rules[tier]

    def _entries(
        self, tier: str, rule: AnyRule, step: int, model: ArrayRecord, parties: Mapping[str, int]
    ) -> defaultdict[str, dict[str, Any]]:
        """Begin a tier's step, and return what its rule adds to each party's config."""
        entries: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        if foreign := self._rule_of(tier, rule).foreign:
            foreign.leave_the_draw_to_the_tier()
            layout = self._current().layout
            asked = foreign.configure("train", step, from_record(model), layout, parties, {})
            entries.update({name: request.config for name, request in asked.items()})
        return entries

    def _tier(self, place: Place, base: Arrays, rule: AnyRule, quorum: int) -> Tier:
        current, own = self._current(), self._rule_of(place.tier, rule)
        options = own, quorum, self.too_few, self._report, self._observer
        return Tier(place, current.vector_of(base), current.layout, *options)

    def _tier_of(self, party: Party) -> str:
        """Return the tier that takes this party's reply in the exchange under way."""
        return party.edge

    def _exchange(
        self, grid: Grid, messages: Iterable[Message], arrays: ArrayRecord, timeout: float
    ) -> Iterable[Message]:
        window = self.window or max(SMALLEST_WINDOW, WINDOW_BYTES // max(arrays.count_bytes(), 1))
        ordered = sorted(messages, key=lambda message: self._position(message.metadata.dst_node_id))
        send = functools.partial(Exchange, grid, ordered, window=window, timeout=timeout)
        if self.saboteur and self._round:
            place = self._played + 1, self._round.edge_round
            parties = (self._roster.by_node[message.metadata.dst_node_id] for message in ordered)
            tiers = {party.node_id: (party, self._tier_of(party)) for party in parties}
            layout, compressor = self._round.layout, self.client_compression
            replies = InOrder(
                interfere(self.saboteur, *place, ordered, send, tiers, layout, compressor)
            )
        else:
            replies = InOrder(send())
        # Our own hooks read each reply once. A user's may look at them first, as Flower allows.
        hooks = (self.aggregate_train, self.aggregate_evaluate)
        ours = all(getattr(hook, "__module__", "").startswith(f"{__package__}.") for hook in hooks)
        return replies if ours else list(replies)

    def _position(self, node_id: int) -> int:
        """Return a node's place in the order in which replies are combined."""
        return self._roster.position.get(node_id, -1)

    def _in_order(self, replies: Iterable[Message]) -> Iterator[tuple[Party, Message]]:
        """Pair each party with its reply. What is ``InOrder`` already stays lazy."""
        if not isinstance(replies, InOrder):
            replies = sorted(replies, key=lambda reply: self._position(reply.metadata.src_node_id))
        seen = set()
        for reply in replies:
            node = reply.metadata.src_node_id
            if node in self._roster.by_node and node not in seen:
                seen.add(node)
                yield self._roster.by_node[node], reply
            else:
                log.warning("Ignored a reply from node %d, which was not asked for one", node)

    def _admit_newcomers(self, grid: Grid) -> None:
        if not self._roster_is_fixed:
            self._roster = self._roster.with_newcomers(grid.get_node_ids())


def _announce(bound: Bound) -> None:
    if bound.statement:
        log.info("\t%s", bound.statement)
    for warning in bound.warnings:
        log.warning("%s", warning)


def _keep(history: dict[int, MetricRecord], number: int, report: RoundReport) -> None:
    for warning in report.warnings():
        log.warning("Round %d, %s", number, warning)
    if report.metrics is not None:
        history[number] = report.metrics

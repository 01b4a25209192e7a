"""Any Flower strategy as the only tier, with checked replies, a deadline and a quorum."""

from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from .base import RoundStrategy
from .bound import Bound, two_tier_bound
from .enrolment import connected
from .exchange import address
from .foreign import Foreign, Request
from .layout import Arrays, Layout, from_record, to_record
from .roster import Party, Roster, number_drawn
from .rounds import Place


class FlatStrategy(RoundStrategy):
    """Lets ``inner`` draw the clients, write their config and combine their models.

    A cloud round is ``exchanges`` of its rounds, which it sees numbered without a break.
    """

    def __init__(self, inner: Strategy, exchanges: int, **shared: Any) -> None:
        super().__init__(exchanges=exchanges, **shared)
        self.inner = inner
        self._sent: dict[str, Arrays] = {}

    def summary(self) -> None:
        """Log the inner strategy's settings."""
        self.inner.summary()

    def bad_client_bound(self, hostile_edges: int = 0) -> Bound:
        """Return how many bad clients the inner strategy is sure to tolerate."""
        fraction = getattr(self.inner, "fraction_train", 1.0)
        drawn = number_drawn(len(self._roster.parties), fraction)
        return two_tier_bound(self.inner, {"cloud": drawn}, None)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return the inner strategy's messages, completed for our clients."""
        current = self._ensure_round(arrays, grid)
        messages, self._sent = [], {}
        for party, request in self._ask("train", self._step(server_round), arrays, config):
            self._sent[party.name] = sent = current.start | (request.arrays or {})
            model = to_record(sent) if request.arrays else arrays
            messages.append(self._train_message(party, server_round, model, request.config))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Hand the sound replies to the inner strategy."""
        current = self._current()
        place = Place("cloud", current.edge_round)
        tier = self._tier(place, current.start, self.inner, self.cloud_quorum)
        for party, reply in self._in_order(replies):
            tier.receive(party.name, reply, self._sent[party.name], self.client_compression)
        combined = tier.finish()
        self._report.lost = tier.lost and (self._report.lost or current.edge_round == 1)
        if combined:
            model = combined.model(current.layout)
            self._observer.tier(place, current.start, model)
            current.start = model
        return to_record(current.start) if combined else None, self._end_exchange()

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send the model to the clients that the inner strategy picks."""
        asked = self._ask("evaluate", server_round * self._exchanges, arrays, config)
        return [address(party, MessageType.EVALUATE, arrays, each.config) for party, each in asked]

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Hand the sound replies to the inner strategy."""
        ours = super().aggregate_evaluate(server_round, replies)
        if ours is None:
            return None
        theirs = self._foreign().evaluate([a for a in self._evaluation.answers if a.examples])
        return MetricRecord({**ours, **(theirs or {})})

    def _enrol(self, grid: Grid, timeout: float) -> None:
        if not self._roster.parties:
            nodes = connected(grid, 1, self.min_available_nodes, timeout)
            self._roster = Roster.in_blocks(nodes, 1)

    def _tier_of(self, party: Party) -> str:
        return "cloud"

    def _foreign(self) -> Foreign:
        foreign = self._rule_of("cloud", self.inner).foreign
        assert foreign is not None
        return foreign

    def _ask(
        self, kind: str, step: int, arrays: ArrayRecord, config: ConfigRecord
    ) -> list[tuple[Party, Request]]:
        model, parties = from_record(arrays), self._roster.parties
        numbers = {party.name: party.id for party in parties}
        layout = Layout(model, self.buffers)
        asked = self._foreign().configure(kind, step, model, layout, numbers, config)
        return [(party, asked[party.name]) for party in parties if party.name in asked]

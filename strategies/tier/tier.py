"""One tier of HierFAVG (Liu et al. 2020, arXiv 1905.06641): an edge, a group or the cloud."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..compression import ERROR_KEY
from ..messaging import MAX_COUNT, Arrays
from ..messaging.metrics import pooled_metrics
from ..rules import Vector
from .aggregators import Aggregate, Aggregator
from .children import Children, next_exchange
from .context import Observer
from .update import MODEL, NoUpdate, Step, Update


@dataclass
class Tier:
    """Samples its children, aggregates their updates and moves its model, ``rounds`` times.

    Its result is an update in turn, so a tier can be the child of another. One instance serves
    one call of ``run``, which is a coroutine only so that sibling tiers can train side by side:
    see ``children.py``.

    Attributes
    ----------
    schedule
        Returns the children that a step samples.
    aggregator
        Returns the aggregator of a step, given the step and the model that it starts from.
    optimizer
        Turns the aggregated change into the one that the model takes.
    """

    name: str
    id: int
    children: Children
    schedule: Callable[[Step], Sequence[Any]]
    aggregator: Callable[[Step, Arrays], Aggregator]
    rounds: int = 1
    optimizer: Callable[[Vector], Vector] = lambda change: change
    observers: Sequence[Observer] = ()

    def __post_init__(self) -> None:
        self.payloads: dict[str, Arrays] = {}  # the model, and the statistics summed so far
        self.aggregates: list[Aggregate] = []

    async def run(self, model: Arrays, turn: Step, config: Mapping[str, Any]) -> Update | NoUpdate:
        """Train from the parent's ``model`` during the parent's step ``turn``."""
        self.payloads[MODEL] = model
        for step in turn.split(self.rounds):
            self.payloads[MODEL] = await next_exchange() or self.model
            total = self.aggregator(step, self.model)
            tasks = total.tasks_for(self.schedule(step), config)
            async for update in self.children.updates(step, tasks):
                total.add(update)
                del update  # or it would stay in memory while the next one arrives
                if total.is_full:
                    break
            self._advance(total.finish())
        return self._update_from(model)

    @property
    def model(self) -> Arrays:
        """The tier's current model."""
        return self.payloads[MODEL]

    @property
    def is_lost(self) -> bool:
        """Whether faults have spoiled every step."""
        return all(aggregate.lost for aggregate in self.aggregates)

    @property
    def senders(self) -> list[Update]:
        """The updates that entered the model, without their arrays."""
        return [update for aggregate in self.aggregates for update in aggregate.senders]

    def release(self) -> None:
        """Let go of the model once the parent has it, or sibling tiers' models would pile up."""
        self.payloads = {}

    def _advance(self, aggregate: Aggregate) -> None:
        start, payloads = self.model, self.children.payloads
        self.aggregates.append(aggregate._replace(changes={}))
        if not aggregate.changes:
            return
        for name, change in aggregate.changes.items():
            change = self.optimizer(change) if name == MODEL else change
            before = self.payloads.get(name) or payloads[name].origin(start)
            self.payloads[name] = payloads[name].spec.moved(before, change)
        self.model.update(aggregate.integers)
        for observer in self.observers:
            observer.on_aggregation(aggregate.place, start, self.model)

    def _update_from(self, base: Arrays) -> Update | NoUpdate:
        if self.is_lost:
            return NoUpdate(self.name, "it had no usable update in any edge round")
        if not (successful := [each for each in self.aggregates if each.senders]):
            return Update(self.name, 0, {})
        # If the clients' total size is 0, use the weight of the last successful step.
        weight = self.aggregates[-1].size or sum(each.weight for each in successful[-1].senders)
        metrics = pooled_metrics([(each.weight, each.metrics) for each in self.senders], ERROR_KEY)
        nbytes = sum(a.nbytes for arrays in self.payloads.values() for a in arrays.values())
        return Update(self.name, min(weight, MAX_COUNT), metrics, self.payloads, base, nbytes)

"""An edge round under a schedule: it takes replies in the order of their arrival, until it is full.

A client has one job at a time, and gets its next when a step begins. So no step has two of its
updates, however fast it is.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from flwr.app import Message

from ..messaging import Arrays
from ..topology import Client, Topology
from .aggregators import Aggregate, RuleAggregator
from .children import EdgeClients, Updates
from .clocks import Clock, Job
from .context import RoundContext
from .rule import TierRule
from .schedules import Schedule
from .update import MODEL, NoUpdate, Step, Task, Update


class Quota(NamedTuple):
    """Of the clients ``drawn``, a step waits for so many valid replies, with so many updates."""

    drawn: int
    replies: int
    updates: int

    def is_met(self, updates: int, abstentions: int) -> bool:
        """Tell whether these replies end the step."""
        return updates >= self.updates and updates + abstentions >= self.replies


class ScheduledClients(EdgeClients):
    """An edge's clients, of which some may still be at work on an earlier step's model."""

    def __init__(
        self,
        context: RoundContext,
        topology: Topology,
        edge: str,
        schedule: Schedule,
        clock: Clock,
        quota: Callable[[Step], Quota],
    ) -> None:
        super().__init__(context, topology, edge)
        self._schedule, self._clock, self._jobs = schedule, clock, clock.jobs[edge]
        self.quota = quota
        self._by_name = {client.name: client for client in self.members.values()}

    def carried_over(self, step: Step) -> list[Client]:
        # A client may have left, and a resumed cloud may ask for a step again.
        void = (n for n, j in self._jobs.items() if n not in self._by_name or j.step >= step.number)
        self._clock.drop(self.tier, void)
        return [self._by_name[name] for name in self._jobs]

    def to_send(self, messages: list[Message]) -> list[Message]:
        return self._clock.to_send(self, messages)

    async def updates(self, step: Step, tasks: Sequence[Task]) -> Updates:
        new = [task for task in tasks if task.child.name not in self._jobs]
        self._jobs |= {task.child.name: Job(step.number, task.model) for task in new}
        async for update in super().updates(step, new):
            self._clock.hold(self.tier, update)
        for name, job in self._clock.arrivals(self):
            yield self._update_of(name, job, step, tasks[0].model)

    def would_take(
        self, step: Step, model: Arrays, updates: Sequence[Update | NoUpdate]
    ) -> list[Update | NoUpdate]:
        new, jobs, quota = {each.sender: each for each in updates}, self._jobs, self.quota(step)
        due = {name: job.due for name, job in jobs.items()}
        due |= {name: self._clock.due(self.tier, update) for name, update in new.items()}
        taken: list[Update | NoUpdate] = []
        for name in sorted(due, key=due.__getitem__):
            taken.append(new.get(name) or self._update_of(name, jobs[name], step, model))
            weights = [each.weight for each in taken if isinstance(each, Update)]
            if quota.is_met(len(weights) - weights.count(0), weights.count(0)):
                break
        return taken

    def end_step(self) -> None:
        """Give up the jobs that are left, unless a later step can use them."""
        if not self._schedule.uses_late_updates:
            self._clock.drop(self.tier, self._jobs)

    def _update_of(self, name: str, job: Job, step: Step, model: Arrays) -> Update | NoUpdate:
        update: Update | NoUpdate | Message | str = job.outcome
        if isinstance(update, str):
            return NoUpdate(name, update)
        if isinstance(update, Message):
            update = self.read(self._by_name[name], update, job.base)
        if isinstance(update, NoUpdate) or not (update.weight and self._schedule.uses_late_updates):
            return update
        staleness = step.number - job.step
        update = update._replace(metrics={**update.metrics, "staleness": staleness})
        return self._rebased(update, model, 1 / math.sqrt(1 + staleness)) if staleness else update

    def _rebased(self, update: Update, model: Arrays, scale: float) -> Update:
        """Return a stale update as its scaled change, added to ``model``.

        Buffers stay as the client has them: a variance plus an old change could be negative.
        """
        spec, trained = self.context.spec, update.payloads[MODEL]
        moved = spec.moved(model, scale * spec.change(update.base, trained))
        moved |= {name: trained[name] for name in (*spec.buffers, *spec.integers)}
        return update._replace(payloads={MODEL: moved}, base=model, records={})


class FirstReplies(RuleAggregator):
    """Is full once its quota has come. A failure fills no place."""

    def __init__(
        self,
        children: ScheduledClients,
        rule: Callable[[], TierRule],
        quorum: int,
        step: Step,
        model: Arrays,
    ) -> None:
        super().__init__(children, rule, quorum, step, model)
        self._clients, self._quota = children, children.quota(step)

    @property
    def is_full(self) -> bool:
        return self._quota.is_met(len(self._senders), self._abstentions)

    def finish(self) -> Aggregate:
        self._clients.end_step()
        # Attackers answer first, so the rule allows for its share of all who were drawn.
        self._busy = self._quota.drawn - len(self._senders) - self._abstentions - self._failures
        return super().finish()

"""Secure aggregation at an edge, which learns only the sum of each group of its clients.

The message that has a client train is the protocol's first step. So a group is made of clients
that have an update, and one that abstains or fails in its training hides nobody and costs nothing.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flwr.app import ArrayRecord, Message

from ..errors import BadReplyError
from ..messaging import Arrays, Exchange, reason_of
from ..report import ClientResult, Failure
from ..secure import ProtocolError, fixed_point, groups, messages
from ..secure.fixed_point import Values, Words
from ..secure.messages import Advertised, Begin, SignedKeys
from ..secure.parent import GroupSum
from ..topology import Client
from .aggregators import Aggregate, RuleAggregator
from .children import Clients
from .context import RoundContext
from .options import SecureAggregation
from .payloads import Reducer
from .rule import TierRule
from .secure_mod import GUARDED_MODEL
from .summands import Summands
from .update import NoUpdate, Step, Task, Update

JOIN = "+"  # between the members' names, in a group's


class MaskingClients(Clients):
    """Clients with the mod. Their replies are keys, which stand in for their updates."""

    begin: Begin

    def __init__(self, context: RoundContext, tier: str, members: Mapping[int, Client]) -> None:
        super().__init__(context, tier, members)
        self.keys: dict[str, SignedKeys] = {}

    def train_message(self, step: Step, child: Client, model: ArrayRecord, config: Any) -> Message:
        message = super().train_message(step, child, model, config)
        message.content[GUARDED_MODEL] = message.content.pop(self.begin.arrayrecord_key)
        message.content.update(self.begin.content())
        return message

    def read(self, child: Client, reply: Message, model: Arrays) -> Update | NoUpdate:
        advice = "its ClientApp needs mods=[secure_aggregation_mod]"
        if reply.has_error():
            reason = reason_of(reply)
            lacks_model = repr(self.begin.arrayrecord_key) in reason
            return NoUpdate(child.name, f"{reason}; {advice}" if lacks_model else reason)
        if messages.RECORD not in reply.content:
            return NoUpdate(child.name, f"it replied without a mask; {advice}, first")
        try:
            signed = messages.read(Advertised, reply.content).signed
        except ProtocolError as fault:
            return NoUpdate(child.name, str(fault))
        if signed and _is_another_client(signed.keys.name, child.name):
            return NoUpdate(child.name, f"it poses as {signed.keys.name}")
        if signed:
            self.keys[child.name] = signed
        return Update(child.name, 1 if signed else 0, {})


class SecureAggregator(RuleAggregator):
    """Gives the tier's rule and the payloads' reducers one update for each group.

    The report names a group's members, each with an even share of its weight and no metrics.
    """

    def __init__(
        self,
        children: Clients,
        rule: Callable[[], TierRule],
        quorum: int,
        secure: SecureAggregation,
        step: Step,
        model: Arrays,
    ) -> None:
        super().__init__(children, rule, 1, step, model)
        self._clients, self._client_quorum, self._secure = children, quorum, secure
        self._groups: list[list[Client]] = []
        self._groups_summed = 0
        self._replies: dict[str, Update | NoUpdate] = {}

    def tasks_for(self, sample: Sequence[Any], config: Mapping[str, Any]) -> list[Task]:
        tasks = super().tasks_for(sample, config)
        self._groups = groups.cut(sorted(sample, key=lambda client: client.id), self._secure.size)
        self._busy = self._secure.sums_of(self._busy + len(sample)) - len(self._groups)
        return tasks

    def add(self, update: Update | NoUpdate) -> None:
        self._replies[update.sender] = update
        if isinstance(update, NoUpdate):
            self._report.failures.append(Failure(self._place, *update))
        elif not update.weight:
            self._report.results.append(ClientResult(self._place, update.sender, 0, {}))

    def finish(self) -> Aggregate:
        self._sum_up_to(len(self._groups))
        valid = sum(result.place == self._place for result in self._report.results)
        if self._client_quorum > 1 and valid < self._client_quorum:
            why = f"below its quorum ({valid} of {self._client_quorum} replies)"
            return self._skip(why, lost=True)
        aggregate = super().finish()
        self._name_members_in_report()
        senders = [each for group in aggregate.senders for each in _shares_of(group)]
        # No client's size is known, so those that were not sampled count as the others' mean.
        weight = sum(each.weight for each in senders)
        size = weight * len(self._clients.members) / len(senders) if senders else 0
        return aggregate._replace(senders=senders, size=size)

    def _sum_up_to(self, end: int) -> None:
        due, self._groups_summed = self._groups[self._groups_summed : end], end
        self._sum([members for members in map(self._contributors, due) if members])

    @abstractmethod
    def _sum(self, contributors: Sequence[list[Client]]) -> None:
        """Have ``_take`` see the sum of each group, or ``_fail`` say why there is none."""

    def _contributors(self, group: Sequence[Client]) -> list[Client]:
        """Return the members that have an update, if they are enough to hide one another."""
        replies = [self._replies.get(client.name) for client in group]
        members = [
            client
            for client, reply in zip(group, replies, strict=True)
            if isinstance(reply, Update) and reply.weight
        ]
        if len(members) >= self._secure.least:
            return members
        why = f"{len(members)} of its group had an update, and a sum needs {self._secure.least}"
        if sum(isinstance(reply, Update) for reply in replies) < self._secure.least:
            self._fail(members, why)
            return []
        self._abstentions += 1  # those who abstained would have been enough, so it is no fault
        for client in members:
            self._report.results.append(ClientResult(self._place, client.name, 0, {}))
            self._note(f"{client.name} abstained with its group: {why}")
        return []

    def _take(self, members: Sequence[Client], total: Values) -> None:
        name = JOIN.join(client.name for client in members)
        try:
            update = self._summands.update_from(name, total, len(members))
            self._accept(update)
        except BadReplyError as fault:
            self._fail(members, f"the sum of its group cannot be used: {fault}")
            return
        for share in _shares_of(update):
            self._report.results.append(ClientResult(self._place, share.sender, share.weight, {}))
        nbytes = Words.zeros(self._summands.layout).nbytes
        self._report.traffic[self._clients.uplink_name] += len(members) * nbytes
        for missing in self._payloads.keys() - update.payloads.keys():
            self._note(f"too few of {name} had {missing} for a sum to hide them")

    def _fail(self, members: Sequence[Client], why: str) -> None:
        self._failures += 1
        self._report.failures += [Failure(self._place, client.name, why) for client in members]

    def _suspects(self) -> list[tuple[str, str]]:
        return [
            (name, f"in the sum of {group.replace(JOIN, ', ')}, {reason}")
            for group, reason in super()._suspects()
            for name in group.split(JOIN)
        ]

    def _name_members_in_report(self) -> None:
        """Say of each member what the rule has said of its group."""
        aggregations = self._report.aggregations
        if aggregations and aggregations[-1].place == self._place:
            shares = (aggregations[-1].trimmed_share or {}).items()
            each = {name: share for group, share in shares for name in group.split(JOIN)}
            aggregations[-1] = aggregations[-1]._replace(trimmed_share=each or None)

    @property
    def _is_weighted(self) -> bool:
        rule = self._current_rule()
        return rule.is_weighted or not rule.is_running_mean

    @functools.cached_property
    def _payloads(self) -> Mapping[str, Any]:
        return self._context.payloads(max(map(len, self._groups)))

    @functools.cached_property
    def _summands(self) -> Summands:
        return Summands(self._payloads, self._model, is_weighted=self._is_weighted)

    @functools.cached_property
    def _reducers(self) -> dict[str, Reducer]:
        return {name: p.reducer(self._rule, self._model) for name, p in self._payloads.items()}


class MaskedAggregator(SecureAggregator):
    """Runs the protocol."""

    _clients: MaskingClients

    def tasks_for(self, sample: Sequence[Any], config: Mapping[str, Any]) -> list[Task]:
        tasks = super().tasks_for(sample, config)
        self._clients.begin = Begin(
            group=self._secure.group,
            largest=max(map(len, self._groups)),
            is_weighted=self._is_weighted,
            weighted_by_key=self._options.weighted_by_key,
            arrayrecord_key=self._options.arrayrecord_key,
        )
        return tasks

    def _sum(self, contributors: Sequence[list[Client]]) -> None:
        sums = [begun for begun in map(self._begin, contributors) if begun]
        GroupSum.run([each for _, each in sums], self._send)
        for members, each in sums:
            try:
                nodes, total = each.result()
            except ProtocolError as fault:
                nodes, total, why = [], [], f"its group's sum was given up: {fault}"
            else:
                why = ""
                self._take([client for client in members if client.node_id in nodes], total)
            self._failures += not nodes
            for client in members:
                reason = each.dropouts.get(client.node_id, why)
                if client.node_id not in nodes:
                    self._report.failures.append(Failure(self._place, client.name, reason))
                elif reason:
                    self._note(f"{client.name} is in the sum, but left {reason}")

    def _begin(self, members: Sequence[Client]) -> tuple[list[Client], GroupSum] | None:
        keys = {client: self._clients.keys.pop(client.name) for client in members}
        offers = {client: signed.keys for client, signed in keys.items()}
        left_out, least = groups.agreed(offers, self._secure.least)
        self._report.failures += [Failure(self._place, c.name, why) for c, why in left_out.items()]
        members = [client for client in members if client not in left_out]
        if len(members) < least:
            self._fail(members, f"{len(members)} of its group were left, and a sum needs {least}")
            return None
        by_node = {client.node_id: keys[client] for client in members}
        return members, GroupSum(self._summands.layout, by_node, least)

    def _send(self, requests: list[Message]) -> Exchange:
        assert self._context.grid is not None
        window = self._options.window or len(requests)
        return Exchange(self._context.grid, requests, window=window, timeout=self._context.timeout)


class SimulatedAggregator(SecureAggregator):
    """Gets plain updates, on which simulated attacks can work, and adds the same integers."""

    def add(self, update: Update | NoUpdate) -> None:
        super().add(update)
        waiting = self._groups[self._groups_summed :]
        if waiting and all(client.name in self._replies for client in waiting[0]):
            self._sum_up_to(self._groups_summed + 1)  # so that one group is held at a time

    def _sum(self, contributors: Sequence[list[Client]]) -> None:
        for members in contributors:
            updates: list[Any] = [self._replies.pop(client.name) for client in members]
            try:
                inputs = list(map(self._summands.of, updates))
            except BadReplyError as fault:
                self._fail(members, f"the sum of its group cannot be used: {fault}")
                continue
            size, least = len(members), self._secure.least
            holders = messages.holders_needed(size, messages.threshold_of(size, least), least)
            self._take(members, fixed_point.unmasked_sum(self._summands.layout, inputs, holders))


def _is_another_client(signer: str, sender: str) -> bool:
    """Tell whether two names differ that both come from certificates. Others have node ids."""
    return signer != sender and signer.startswith("client-") and sender.startswith("client-")


def _shares_of(group: Update) -> list[Update]:
    names = group.sender.split(JOIN)
    carried: dict[str, Arrays] = {name: {} for name in group.payloads}
    return [Update(name, group.weight / len(names), {}, carried) for name in names]

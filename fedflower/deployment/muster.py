"""Asking nodes who they are, until every client of the run has been heard of."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedflower.errors import RunError
from fedflower.runs.deployment import Member
from fedflower.strategies import exchange, replies

RECORD, UNSTATED = "members", -1
POLL_SECONDS, REMINDER_SECONDS, NAMES_SHOWN = 0.2, 10.0, 8


def introduction(members: Iterable[Member], query: Message) -> Message:
    """Return the reply to a query: the client itself, or the clients behind an edge."""
    rows = [[UNSTATED if each is None else each for each in member] for member in members]
    record = ConfigRecord({"rows": [number for row in rows for number in row]})
    return Message(RecordDict({RECORD: record}), reply_to=query)


def ask(
    grid: Grid, nodes: Iterable[int], timeout: float, party: Callable[[int], int | None]
) -> dict[int, list[Member] | str]:
    """Return whom each node stands for, or why it cannot say. ``party`` is its id, if known."""
    queries = []
    for node in (nodes := list(nodes)):
        config = ConfigRecord({} if (known := party(node)) is None else {"party-id": known})
        queries.append(Message(RecordDict({"config": config}), node, MessageType.QUERY))
    answers = exchange.Exchange(grid, queries, window=max(1, len(nodes)), timeout=timeout)
    return {node: _members(reply) for node, reply in zip(nodes, answers, strict=True)}


def wait_for(missing: Callable[[], list[str]], seconds: float, say: Callable[[str], None]) -> None:
    """Return once nobody is missing. Meanwhile say who is, and in the end give up."""
    began = reminded = time.monotonic()
    while absent := missing():
        more = f" and {len(absent) - NAMES_SHOWN:,} more" if len(absent) > NAMES_SHOWN else ""
        names, now = ", ".join(absent[:NAMES_SHOWN]) + more, time.monotonic()
        if now - began > seconds:
            raise RunError(
                f"{names} did not join within deadline = {seconds:g} s. Start them, or set "
                "clients and edges to the numbers that there are."
            )
        if now - reminded > max(REMINDER_SECONDS, (now - began) / 2):
            reminded = now
            say(f"Waiting for {names}")
        time.sleep(POLL_SECONDS)


def _members(reply: Message) -> list[Member] | str:
    if reply.has_error():
        return replies.reason_of(reply)
    rows: Any = reply.content.config_records.get(RECORD, ConfigRecord()).get("rows")
    if not isinstance(rows, list) or len(rows) % 3 or not all(type(n) is int for n in rows):
        return "it does not say who it is"
    stated = [None if number < 0 else number for number in rows]
    sizes = [size and min(size, replies.MAX_COUNT) for size in stated[2::3]]
    return list(map(Member, stated[::3], stated[1::3], sizes))

"""Discovery: asking nodes who they are, until every client of the run has registered."""

import functools
import time
from collections.abc import Callable, Iterable
from typing import Any

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedflower.engines.grpc.identity import Identity
from fedflower.errors import RunError
from fedflower.runs.deployment import Registration
from fedflower.strategies import messaging

RECORD, UNSTATED = "members", -1
POLL_SECONDS, REMINDER_SECONDS, NAMES_SHOWN = 0.5, 10.0, 8
REDIAL_SECONDS = 3.0  # longer than a node pauses between two attempts


def registration_reply(registrations: Iterable[Registration], query: Message) -> Message:
    """Return the reply to a query: the client itself, or the clients behind an edge."""
    rows = [[UNSTATED if each is None else each for each in client] for client in registrations]
    record = ConfigRecord({"rows": [number for row in rows for number in row]})
    return Message(RecordDict({RECORD: record}), reply_to=query)


def ask(
    grid: Grid, nodes: Iterable[int], timeout: float, id_of: Callable[[int], int | None]
) -> dict[int, list[Registration] | str]:
    """Return whom each node stands for, or why it cannot say. ``id_of`` gives its id, if known."""
    queries = []
    for node in (nodes := list(nodes)):
        config = ConfigRecord({} if (known := id_of(node)) is None else {"party-id": known})
        queries.append(Message(RecordDict({"config": config}), node, MessageType.QUERY))
    answers = messaging.Exchange(grid, queries, window=max(1, len(nodes)), timeout=timeout)
    return {node: _registrations(reply) for node, reply in zip(nodes, answers, strict=True)}


class Discovery:
    """Asks all the nodes of a gRPC Grid each time, since one may have been replaced meanwhile."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = functools.lru_cache(maxsize=1024)(say)  # each complaint once

    def query(self, grid: Grid, timeout: float) -> dict[Identity, list[Registration]]:
        """Return whom each node that can take part stands for."""
        heard = {}
        answers = ask(grid, grid.get_node_ids(), timeout, lambda n: Identity.of_node(n).number)
        for node, answer in answers.items():
            if isinstance(answer, str):
                self._say(f"{Identity.of_node(node)} cannot take part: {answer}")
            else:
                heard[Identity.of_node(node)] = answer
        return heard


def wait_for(missing: Callable[[], list[str]], seconds: float, say: Callable[[str], None]) -> str:
    """Wait until nobody is missing, saying who is. Return the names of any who still are."""
    began = reminded = time.monotonic()
    while absent := missing():
        more = f" and {len(absent) - NAMES_SHOWN:,} more" if len(absent) > NAMES_SHOWN else ""
        names, now = ", ".join(absent[:NAMES_SHOWN]) + more, time.monotonic()
        if now - began > seconds:
            return names
        if now - reminded > max(REMINDER_SECONDS, (now - began) / 2):
            reminded = now
            say(f"Waiting for {names}")
        time.sleep(POLL_SECONDS)
    return ""


def require_all(
    missing: Callable[[], list[str]], seconds: float, say: Callable[[str], None]
) -> None:
    """Wait until nobody is missing, or end the run."""
    if names := wait_for(missing, seconds, say):
        raise RunError(
            f"{names} did not join within deadline = {seconds:g} s. Start them, or set clients "
            "and edges to the numbers that there are."
        )


def _registrations(reply: Message) -> list[Registration] | str:
    if reply.has_error():
        return messaging.reason_of(reply)
    rows: Any = reply.content.config_records.get(RECORD, ConfigRecord()).get("rows")
    if not isinstance(rows, list) or len(rows) % 3 or not all(type(n) is int for n in rows):
        return "it does not say who it is"
    stated = [None if number < 0 else number for number in rows]
    sizes = [size and min(size, messaging.MAX_COUNT) for size in stated[2::3]]
    return list(map(Registration, stated[::3], stated[1::3], sizes))

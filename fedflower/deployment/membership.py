"""Who takes part in each cloud round, as clients join, leave and move between edges."""

import shlex
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from fedflower.core.files import Record
from fedflower.deployment.discovery import Unavailable
from fedflower.deployment.notices import Notices
from fedflower.errors import InputError, RunError
from fedflower.runs.deployment import Deployment, Registration
from fedflower.runs.status import AWAY, Status
from fedflower.strategies import tier

POLL_SECONDS, REMINDER_SECONDS, NAMES_SHOWN = 0.2, 10.0, 8
SETTLE_SECONDS = 3.0  # longer than a node pauses between two attempts to dial
MOVE_SECONDS = 0.3
STUCK_SECONDS = 10.0  # longer than a client takes to go back to an earlier parent
REJOIN_SECONDS = 120.0  # after which a resumed run goes on with those who are there
CAUSES = {
    AWAY: "did not join (start them)",
    "loading": "still loading data",
    "busy": "still at earlier work",
}

Clients = dict[int, Registration]
WhyTooFew = Callable[[tier.Topology], str | None]


class Presence(NamedTuple):
    """The clients that are ready, once for each parent that lists them; and other nodes by name."""

    ready: list[Registration]
    unavailable: Mapping[str, Unavailable]


class Nodes(Protocol):
    """The cloud's view of its nodes, over gRPC or on a SuperLink."""

    real_edges: bool

    def list_clients(self) -> Presence:
        """Return who is there now."""

    def on_start(self) -> None:
        """Fix what was left open until the run began."""

    def topology(self, present: list[Registration]) -> tier.Topology:
        """Return these clients as a topology."""


class Membership:
    """Each client is at one edge for a whole cloud round, so it cannot count twice in one.

    ``members`` are all the clients that have ever joined, ``present`` those of the current
    round, and ``changes`` says how those differ from the round before.
    """

    def __init__(
        self,
        nodes: Nodes,
        limits: tuple[int, int | None],
        deadline: float,
        say: Callable[[str], None],
        status: Status,
        saved: Deployment | None = None,
    ) -> None:
        self.nodes, (self._least, self._most), self._deadline = nodes, limits, deadline
        self._say, self._status, self._is_resumed = say, status, saved is not None
        self.members = {each.id: each for each in saved.members} if saved else {}
        self.present = {each.id: each for each in saved.present} if saved else {}
        self.changes: Record = {}
        self._unavailable: Mapping[str, Unavailable] = {}
        self._claimed_twice, self._last_seen, self._has_started = set[int](), set[int](), False
        self._is_under_way, self._notices = False, Notices(status, say)

    def wait_for_start(self, why_too_few: WhyTooFew, folder: Path) -> tier.Topology:
        """Wait until the run in ``folder`` can start or resume, and return its first topology."""
        self._say(f"Waiting for clients. To see them: fedflower status {shlex.quote(str(folder))}")
        expected = set(self.present if self._is_resumed else range(self._most or 0))
        # Clients that had left are not waited for again, but a site that is being added is.
        least = self._least - (len(self.members) - len(self.present))
        began = changed = time.monotonic()
        before: set[int] = set()

        def why_not_ready(found: Clients) -> str | None:
            nonlocal before, changed
            now = time.monotonic()
            if set(found) != before:
                before, changed = set(found), now
            has_waited = self._is_resumed and now - began > min(REJOIN_SECONDS, self._deadline / 2)
            is_complete = expected and expected <= before and len(found) >= least
            if is_complete or has_waited:
                return self._why_too_few(found, why_too_few)
            if len(found) < least:
                return self._who_is_missing(expected - before, len(found))
            is_settled = now - changed > SETTLE_SECONDS
            return self._why_too_few(found, why_too_few) or (None if is_settled else "")

        found = self._wait(why_not_ready)
        self.nodes.on_start()
        self._has_started = True
        self._notices.update(found, self._unavailable, begun=True)
        return self._adopt(found, logs_changes=self._is_resumed)

    def next_round(self, why_too_few: WhyTooFew) -> tier.Topology:
        """Return who is there for the next round. Wait for more if no round could succeed."""
        found = self._wait(lambda found: self._why_too_few(found, why_too_few))
        self._is_under_way = True
        return self._adopt(found)

    def refresh(self) -> tier.Topology:
        """Return who is there now, however few."""
        return self._adopt(self._find_clients())

    def ready(self) -> list[Registration]:
        """Return the clients that are ready now, and leave the round's members as they are."""
        return list(self._find_clients().values())

    def wait_for_return(self) -> None:
        """Give the last round's clients some time to come back to a cloud that was restarted."""
        self._say("Waiting for the clients, which have not had the final model")
        end = time.monotonic() + min(REJOIN_SECONDS, self._deadline / 2)
        while self.present.keys() - self._find_clients().keys() and time.monotonic() < end:
            time.sleep(POLL_SECONDS)

    def _wait(self, why_not_ready: Callable[[Clients], str | None]) -> Clients:
        """Poll until ``why_not_ready`` returns None. An empty string waits without logging."""
        began = reminded = hopeful = time.monotonic()
        state = self._status.state
        while True:
            found = self._find_clients()
            reason, now = why_not_ready(found), time.monotonic()
            if reason is None:
                self._status.state, self._status.detail = state, None
                return found
            if reason:
                reason = ". ".join([reason, *self._min_group_reasons()])
            self._status.state, self._status.detail = "waiting", reason or None
            if not (reason and self._is_stuck(found)):
                hopeful = now
            elif now - hopeful > STUCK_SECONDS:
                raise InputError(f"The run cannot begin: {reason}.")
            if reason and now - began > self._deadline:
                raise RunError(f"After deadline = {self._deadline:g} s, {reason}.")
            if reason and now - reminded > max(REMINDER_SECONDS, (now - began) / 2):
                reminded = now
                self._say(f"Waiting: {reason}")
            time.sleep(POLL_SECONDS)

    def _is_stuck(self, found: Clients) -> bool:
        """Tell whether everybody has come for the first round, and a min-group keeps some out."""
        others = (f"client-{k}" for k in range(self._most or 0) if k not in found)
        return not self._is_under_way and set(map(self._state_of, others)) == {"alone"}

    def _find_clients(self) -> Clients:
        """Return the clients in the order of their ids. One that two edges claim does not move."""
        ready, unavailable = self.nodes.list_clients()
        if self.nodes.real_edges and self._last_seen - {client.id for client in ready}:
            time.sleep(MOVE_SECONDS)  # one that has just gone may be on its way to another edge
            ready, later = self.nodes.list_clients()
            gone = {n: x for n, x in unavailable.items() if x.state in ("unfit", "revoked")}
            unavailable = {**gone, **later}
        self._last_seen = {client.id for client in ready}
        claims: dict[int, list[Registration]] = {}
        for client in sorted(ready, key=lambda each: (each.id, each.edge or 0)):
            if self._most is None or client.id < self._most:
                claims.setdefault(client.id, []).append(client)
        found = {}
        for number, each in claims.items():
            last = self.present.get(number)
            found[number] = next((c for c in each if last and c.edge == last.edge), each[0])
            if len(each) > 1 and number not in self._claimed_twice:
                edges = " and ".join(f"edge-{client.edge}" for client in each)
                self._say(f"client-{number} is at {edges}; it counts at edge-{found[number].edge}")
        self._claimed_twice = {number for number, each in claims.items() if len(each) > 1}
        self._unavailable = unavailable
        self._notices.update(found, unavailable, begun=self._has_started)
        return found

    def _adopt(self, found: Clients, *, logs_changes: bool = True) -> tier.Topology:
        self.changes = {"clients": len(found), "joined": [], "left": [], "moved": []}
        for number in sorted(self.present.keys() | found.keys()):
            old, new, name = self.present.get(number), found.get(number), f"client-{number}"
            if new is None:
                self.changes["left"].append(name)
                event = f"has left the run ({self._state_of(name)})"
            elif old is None:
                self.changes["joined"].append(name)
                event = "is back" if number in self.members else "joins"
                event += f" at edge-{new.edge}" if self.nodes.real_edges else ""
            elif old.edge != new.edge and self.nodes.real_edges:
                self.changes["moved"].append(name)
                event = f"has moved from edge-{old.edge} to edge-{new.edge}"
            elif old.size != new.size:
                event = f"now has {new.size or 0:,} images"
            else:
                continue
            if logs_changes:
                self._say(f"{name} {event}")
        self.present, self.members = found, dict(sorted((self.members | found).items()))
        return self.nodes.topology(list(found.values()))

    def _state_of(self, name: str) -> str:
        node = self._status.nodes.get(name)
        return node.state if node and (name in self._unavailable or node.refused) else AWAY

    def _min_group_reasons(self) -> list[str]:
        if any(each.state == "loading" for each in self._unavailable.values()):
            return []  # the missing clients may be among those
        return sorted({x.reason for x in self._unavailable.values() if x.state == "alone"})

    def _why_too_few(self, found: Clients, why_too_few: WhyTooFew) -> str | None:
        if not found:
            return "no client is ready"
        if why := why_too_few(self.nodes.topology(list(found.values()))):
            return f"the {len(found)} client(s) that are ready are too few for {why.rstrip('.')}"
        return None

    def _who_is_missing(self, ids: set[int], present: int) -> str:
        by_cause: dict[str, list[str]] = {}
        expected = [f"client-{k}" for k in sorted(ids)]
        for name in dict.fromkeys([*expected, *self._unavailable]) or ["others"]:
            cause = CAUSES.get(self._state_of(name), "cannot take part")
            by_cause.setdefault(cause, []).append(name)
        parts = [f"{present} of {self._least} clients are ready"]
        for cause, names in by_cause.items():
            more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
            parts.append(f"{', '.join(names[:NAMES_SHOWN])}{more} {cause}")
        advice = f". Set min-clients = {present} to begin without the others" if present else ""
        return "; ".join(parts) + advice

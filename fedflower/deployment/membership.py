"""Who takes part in each cloud round, as clients join, leave and move between edges."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from fedflower.core.files import Record
from fedflower.deployment.discovery import Sidelined
from fedflower.errors import RunError
from fedflower.runs.deployment import Deployment, Registration
from fedflower.runs.status import AWAY, IDLE, Status
from fedflower.strategies import tier

POLL_SECONDS, REMINDER_SECONDS, NAMES_SHOWN = 0.2, 10.0, 8
SETTLE_SECONDS = 3.0  # longer than a node pauses between two attempts to dial
MOVE_SECONDS = 0.3
REJOIN_SECONDS = 120.0  # after which a resumed run goes on with those who are there
CAUSES = {
    AWAY: "did not join (start them)",
    "loading": "still loading data",
    "busy": "still at earlier work",
}

Shortage = Callable[[tier.Topology], str | None]


class Census(NamedTuple):
    """The clients that are ready, each as often as a parent claims it; and the others by name."""

    ready: list[Registration]
    sidelined: Mapping[str, Sidelined]


class Nodes(Protocol):
    """The cloud's view of its nodes, over gRPC or on a SuperLink."""

    real_edges: bool

    def census(self) -> Census:
        """Return who is there now."""

    def settle(self) -> None:
        """Fix what was left open until the run began."""

    def topology(self, present: list[Registration]) -> tier.Topology:
        """Return these clients as a topology."""


class Membership:
    """Each client is at one edge for a whole cloud round, so it cannot count twice in one."""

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
        self._sidelined: Mapping[str, Sidelined] = {}
        self._doubles, self._seen = set[int](), set[int]()

    def gather(self, shortage: Shortage) -> tier.Topology:
        """Wait until the run can start or resume, and return its first topology."""
        expected = set(self.present if self._is_resumed else range(self._most or 0))
        # Those who had left are not waited for again, but a site that is being added is.
        least = self._least - (len(self.members) - len(self.present))
        began = changed = time.monotonic()
        before: set[int] = set()

        def lacking(found: dict[int, Registration]) -> str | None:
            nonlocal before, changed
            now = time.monotonic()
            before, changed = set(found), changed if before == set(found) else now
            has_waited = self._is_resumed and now - began > min(REJOIN_SECONDS, self._deadline / 2)
            is_complete = expected and expected <= before and len(found) >= least
            if is_complete or has_waited:
                return self._too_few(found, shortage)
            if len(found) < least:
                return self._absent(expected - before, len(found))
            return self._too_few(found, shortage) or (
                None if now - changed > SETTLE_SECONDS else ""
            )

        found = self._wait(lacking)
        self.nodes.settle()
        self._take(found, quietly=not self._is_resumed)
        return self.topology()

    def next_round(self, shortage: Shortage) -> Record:
        """Find out who is there, waiting if no round could succeed. Return what has changed."""
        return self._take(self._wait(lambda found: self._too_few(found, shortage)), quietly=False)

    def look(self) -> None:
        """Find out who is there, however few."""
        self._take(self._found(), quietly=False)

    def topology(self) -> tier.Topology:
        """Return the clients that are present."""
        return self.nodes.topology(list(self.present.values()))

    def _wait(
        self, lacking: Callable[[dict[int, Registration]], str | None]
    ) -> dict[int, Registration]:
        """Return the clients, once nothing is lacking. An empty reason is not worth a word."""
        began = reminded = time.monotonic()
        state = self._status.state
        while (reason := lacking(found := self._found())) is not None:
            now = time.monotonic()
            self._status.state, self._status.detail = "waiting", reason or None
            if reason and now - began > self._deadline:
                raise RunError(f"After deadline = {self._deadline:g} s, {reason}.")
            if reason and now - reminded > max(REMINDER_SECONDS, (now - began) / 2):
                reminded = now
                self._say(f"Waiting: {reason}")
            time.sleep(POLL_SECONDS)
        self._status.state, self._status.detail = state, None
        return found

    def _found(self) -> dict[int, Registration]:
        """Return the clients in the order of their ids. One that two edges claim does not move."""
        ready, sidelined = self.nodes.census()
        if self.nodes.real_edges and self._seen - {client.id for client in ready}:
            time.sleep(MOVE_SECONDS)  # one that has just gone may be on its way to another edge
            ready, later = self.nodes.census()
            sidelined = {**{n: x for n, x in sidelined.items() if x.reason}, **later}
        self._seen = {client.id for client in ready}
        claims: dict[int, list[Registration]] = {}
        for client in sorted(ready, key=lambda each: (each.id, each.edge or 0)):
            if self._most is None or client.id < self._most:
                claims.setdefault(client.id, []).append(client)
        found = {}
        for number, each in claims.items():
            last = self.present.get(number)
            found[number] = next((c for c in each if last and c.edge == last.edge), each[0])
            if each[1:] and number not in self._doubles:
                edges = " and ".join(f"edge-{client.edge}" for client in each)
                self._say(f"client-{number} is at {edges}; it counts at edge-{found[number].edge}")
        self._doubles = {number for number, each in claims.items() if each[1:]}
        self._show(found, sidelined)
        return found

    def _show(self, found: dict[int, Registration], sidelined: Mapping[str, Sidelined]) -> None:
        status, ready = self._status, {f"client-{k}": client for k, client in found.items()}
        for name, node in status.nodes.items():
            if name.startswith("client") and name not in ready and node.state != "revoked":
                node.state = AWAY
        for name, (state, reason) in sidelined.items():
            if name not in ready:
                status.node(name).state = state
                if reason and self._sidelined.get(name) != (state, reason):
                    status.failed(name, status.round, reason)
                    self._say(f"{name} cannot take part: {reason}")
        for name, client in ready.items():
            node = status.node(name)
            node.state, node.edge = IDLE, None if client.edge is None else f"edge-{client.edge}"
        self._sidelined = sidelined

    def _take(self, found: dict[int, Registration], *, quietly: bool) -> Record:
        changes: Record = {"clients": len(found), "joined": [], "left": [], "moved": []}
        for number in sorted(self.present.keys() | found.keys()):
            old, new, name = self.present.get(number), found.get(number), f"client-{number}"
            at = f" at edge-{new.edge}" if new and self.nodes.real_edges else ""
            if new is None:
                state = self._sidelined.get(name, Sidelined(AWAY)).state
                kind, text = "left", f"has left the run ({state})"
            elif old is None:
                kind, text = "joined", f"{'is back' if number in self.members else 'joins'}{at}"
            elif old.edge != new.edge and self.nodes.real_edges:
                kind, text = "moved", f"has moved from edge-{old.edge} to edge-{new.edge}"
            else:
                kind, text = "", f"now has {new.size or 0:,} images" * (old.size != new.size)
            changes.get(kind, []).append(name)
            if text and not quietly:
                self._say(f"{name} {text}")
        self.present, self.members = found, dict(sorted((self.members | found).items()))
        return changes

    def _too_few(self, found: dict[int, Registration], shortage: Shortage) -> str | None:
        if not found:
            return "no client is ready"
        why = shortage(self.nodes.topology(list(found.values())))
        return (
            why and f"the {len(found)} client(s) that are ready are too few for {why.rstrip('.')}"
        )

    def _absent(self, ids: set[int], present: int) -> str:
        """Say who is missing at the start, and why."""
        by_cause: dict[str, list[str]] = {}
        for name in (f"client-{k}" for k in sorted(ids)):
            state = self._sidelined[name].state if name in self._sidelined else AWAY
            by_cause.setdefault(CAUSES.get(state, "cannot take part"), []).append(name)
        parts = [f"{present} of {self._least} clients are ready"]
        for cause, names in by_cause.items():
            more = f" and {len(names) - NAMES_SHOWN:,} more" if names[NAMES_SHOWN:] else ""
            parts.append(f"{', '.join(names[:NAMES_SHOWN])}{more} {cause}")
        advice = f". Set min-clients = {present} to begin without the others" if present else ""
        return "; ".join(parts) + advice

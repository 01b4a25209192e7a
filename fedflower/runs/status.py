"""``status.json``: a run's round and each node's state, rewritten while the run goes on."""

import contextlib
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fedflower.core.files import PARTIAL, Record, open_private
from fedflower.core.periodic import repeated
from fedflower.runs.contents import STATUS

WRITE_SECONDS, SILENT_SECONDS = 1.0, 30.0
IDLE, AWAY = "idle", "away"


@dataclass
class Node:
    """A client or an edge. Times are seconds since 1970. ``refused`` lasts until it takes part."""

    edge: str | None = None
    state: str = IDLE
    last_reply: float | None = None
    last_reply_round: int | None = None
    last_error: str | None = None
    last_error_round: int | None = None
    refused: str | None = None


@dataclass
class Status:
    """``asked`` and ``answered`` count the messages of the round that began at ``round_began``.

    Nodes that nothing has been heard of are left out, since a simulation may have very many.
    """

    state: str = "starting"
    detail: str | None = None
    round: int = 0
    rounds: int | None = None
    round_began: float | None = None
    asked: int = 0
    answered: int = 0
    updated: float = 0.0
    nodes: dict[str, Node] = field(default_factory=dict)

    @classmethod
    def load(cls, folder: Path) -> "Status | None":
        """Return a folder's status, if it has a valid one."""
        try:
            record = json.loads((folder / STATUS).read_bytes())
            return cls(**record | {"nodes": {n: Node(**x) for n, x in record["nodes"].items()}})
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            return None

    def node(self, name: str) -> Node:
        """Return a node's entry, which is made if there is none."""
        return self.nodes.get(name) or self.nodes.setdefault(name, Node())

    def begin_round(self, server_round: int) -> None:
        """Start to count a round's messages."""
        self.state, self.detail, self.round = "running", None, server_round
        self.round_began, self.asked, self.answered = time.time(), 0, 0

    def replied(self, name: str, server_round: int, at: float | None) -> None:
        """Note a reply. A round's first time stands."""
        if (node := self.node(name)).last_reply_round != server_round:
            node.last_reply, node.last_reply_round = at, server_round

    def failed(self, name: str, server_round: int, reason: str) -> None:
        """Note why a node's reply was not used."""
        node = self.node(name)
        node.last_error, node.last_error_round = reason, server_round

    def see(self, line: Record, at: float | None = None) -> None:
        """Take in a round's line of metrics, which also tells of clients behind real edges."""
        for each in line["participants"] + line["abstained"]:
            self.replied(each["party"], line["round"], at)
        for each in line["dropped"]:
            self.failed(each["party"], line["round"], each["reason"])

    @contextlib.contextmanager
    def published(self, folder: Path) -> Iterator[None]:
        """Keep the file up to date from a background thread, so that its age shows a dead run."""

        def write() -> float:
            return min(max(WRITE_SECONDS, 50 * self._write(folder)), SILENT_SECONDS / 3)

        try:
            with repeated(write, "status"):
                yield
        finally:
            self._write(folder)

    def _write(self, folder: Path) -> float:
        """Return the seconds that it took. Nothing depends on this file, so it is not synced."""
        self.updated = began = time.time()
        nodes = {name: vars(node) for name, node in self.nodes.copy().items()}
        with contextlib.suppress(OSError):
            partial = folder / f".{STATUS}{PARTIAL}"
            with open(partial, "w", opener=open_private) as file:
                file.write(json.dumps(vars(self) | {"nodes": nodes}))
            partial.replace(folder / STATUS)
        return time.time() - began

"""The panels about the clients and edges of one run."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedflower.core import files
from fedflower.runs.contents import PARTITION
from fedflower.runs.deployment import Deployment
from fedflower.runs.figures import suspects, trimmed_shares
from fedflower.runs.preview import Preview
from fedflower.runs.report import charts
from fedflower.runs.report.progress import Picture
from fedflower.runs.result import Run

MOST_EDGES, MOST_CLIENTS, MOST_ROWS, MOST_COLUMNS = 12, 20, 25, 500


class Client(NamedTuple):
    """One client in the topology."""

    number: int
    name: str
    size: int
    suspect: bool
    away: bool


class Branch(NamedTuple):
    """An edge, or all the clients where there is none, with the first of its clients."""

    name: str
    size: int
    images: int
    clients: list[Client]
    suspect: bool


class Row(NamedTuple):
    """A client or edge that was dropped or trimmed."""

    name: str
    dropped: int
    reason: str
    trimmed: float | None
    suspect: bool
    attacker: bool


class ClientPanels:
    """A run's topology and partition, and which updates were dropped or trimmed."""

    def __init__(self, run: Run, preview: Preview | None, topology: str) -> None:
        self._run, self._preview, self._has_edges = run, preview, topology == "hierarchical"
        self._edge, self._sizes, self.labels = _partition(run, preview)
        edge_of = dict(enumerate(self._edge.tolist()))
        size_of = dict(enumerate(self._sizes.tolist()))
        self._away: set[int] = set()
        if deployment := Deployment.load(run.path):  # its members count, as they were last seen
            self._away = set(deployment.away)
            size_of = {client.id: client.size or 0 for client in deployment.members}
            edge_of = {
                client.id: edge_of.get(client.id, 0) if client.edge is None else client.edge
                for client in deployment.members
            }
        self._edge_of, self._size_of = edge_of, size_of
        self._shares = trimmed_shares(run.metrics)
        self.suspects = suspects(run.metrics)

    def branches(self) -> tuple[list[Branch], int]:
        """Return the first edges, those with suspects before the others, and how many remain."""
        behind: dict[int, list[int]] = {}
        for number, edge in self._edge_of.items():
            behind.setdefault(edge if self._has_edges else 0, []).append(number)
        branches = []
        for edge, ids in sorted(behind.items()):
            ranked = sorted(ids, key=lambda k: f"client-{k}" not in self.suspects)
            name = f"edge-{edge}" if self._has_edges else "all clients"
            clients = [self._client(k) for k in sorted(ranked[:MOST_CLIENTS])]
            images = sum(self._size_of[k] for k in ids)
            branches.append(Branch(name, len(ids), images, clients, name in self.suspects))
        if len(branches) > MOST_EDGES:
            branches.sort(key=lambda b: not (b.suspect or any(c.suspect for c in b.clients)))
        return branches[:MOST_EDGES], max(0, len(branches) - MOST_EDGES)

    def classes_held(self) -> Picture | None:
        """Return each client's mix of classes. Beyond some hundreds, neighbours share a column."""
        known = "classes" in self._run.summary and len(self._edge)
        if not (known and self._preview and self._preview.class_counts.any()):
            return None
        by_edge = self._has_edges
        order = np.argsort(self._edge, kind="stable") if by_edge else np.arange(len(self._edge))
        pooled = -(-len(order) // MOST_COLUMNS)
        counts = np.add.reduceat(self._preview.class_counts[order], range(0, len(order), pooled))
        shares = (counts / counts.sum(axis=1, keepdims=True).clip(min=1)).T
        columns: dict[float, str] = {k: str(order[k * pooled]) for k in range(len(counts))}
        ends = np.cumsum(np.bincount(self._edge)) / pooled - 0.5
        if by_edge:
            middles = (ends + np.append(-0.5, ends[:-1])) / 2
            columns = {middle: f"edge-{edge}" for edge, middle in enumerate(middles.tolist())}
        rows: dict[float, str] = dict(enumerate(self._run.summary["classes"]))
        across = f"clients, {pooled} to a column" if pooled > 1 else "clients"
        titles = "class", across, "share of the client's images"
        figure = charts.heatmap(
            shares, rows, columns, titles, borders=ends[:-1].tolist() if by_edge else ()
        )
        return Picture(charts.address_of(figure), "Classes held by each client")

    def named_suspects(self) -> tuple[list[tuple[str, str, bool]], int]:
        """Return the first suspects, why, and whether each is an attacker; and how many remain."""
        attackers = self._run.summary.get("attackers", ())
        first = list(self.suspects.items())[:MOST_ROWS]
        rows = [(self._named(name), why, name in attackers) for name, why in first]
        return rows, len(self.suspects) - len(rows)

    def rows(self) -> tuple[list[Row], int]:
        """Return the clients and edges most often trimmed or dropped, and how many remain."""
        reasons: dict[str, Counter[str]] = {}
        for drop in (drop for line in self._run.metrics for drop in line["dropped"]):
            reasons.setdefault(drop["party"], Counter())[drop["reason"]] += 1
        attackers = set(self._run.summary.get("attackers", ()))
        rows = [
            Row(
                self._named(name),
                reasons[name].total() if name in reasons else 0,
                reasons[name].most_common(1)[0][0] if name in reasons else "",
                self._shares.get(name),
                name in self.suspects,
                name in attackers,
            )
            for name in reasons.keys() | {p for p, share in self._shares.items() if share}
        ]
        rows.sort(key=lambda row: (not row.suspect, -row.dropped, -(row.trimmed or 0), row.name))
        return rows[:MOST_ROWS], max(0, len(rows) - MOST_ROWS)

    def _client(self, number: int) -> Client:
        name = f"client-{number}"
        return Client(
            number,
            self._named(name),
            self._size_of[number],
            name in self.suspects,
            number in self._away,
        )

    def _named(self, name: str) -> str:
        folders = self._run.summary.get("client_folders") or ()
        number = name.removeprefix("client-")
        known = number.isdigit() and int(number) < len(folders)
        return f"{name} ({folders[int(number)]})" if known else name


def confusion(run: Run) -> Picture | None:
    """Return the confusion matrix, once the run is complete, unless it has too many classes."""
    if not run.summary.get("confusion"):
        return None
    counts = np.array(run.summary["confusion"])
    names: dict[float, str] = dict(enumerate(run.summary["classes"]))
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    titles = "true class", "predicted class", "share of the true class"
    figure = charts.heatmap(shares, names, names, titles, numbers=counts)
    return Picture(charts.address_of(figure), "Confusion matrix")


def _partition(run: Run, preview: Preview | None) -> tuple[NDArray[Any], NDArray[Any], int]:
    """Return each client's edge and size, and the server's labels."""
    try:
        with np.load(run.path / PARTITION) as saved:
            edge = saved["edge"]
            sizes = (len(saved[f"client-{k}"]) for k in range(len(edge)))
            return edge, preview.sizes if preview else np.fromiter(sizes, int), len(saved["server"])
    except files.UNREADABLE_NPZ:
        return np.empty(0, int), np.empty(0, int), 0

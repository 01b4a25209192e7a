"""What ``fedflower status`` shows: the live status, completed from the rest of the run folder."""

import contextlib
import dataclasses
import time
from pathlib import Path

import numpy as np

from fedflower.config.resolution import read_file
from fedflower.core.files import UNREADABLE_NPZ, Record
from fedflower.data.files.names import natural
from fedflower.runs.contents import CONFIG, PARTITION, require_run
from fedflower.runs.deployment import Deployment
from fedflower.runs.figures import suspects
from fedflower.runs.result import Run
from fedflower.runs.site_table import SiteTable
from fedflower.runs.status import AWAY, SILENT_SECONDS, Status

LIVE = ("starting", "waiting", "running")


def overview(folder: Path) -> Record:
    """Return the run's state, its round, its nodes, suspects and sites. It only reads."""
    status, accuracy, examples = Status.load(folder), None, None
    found: Record = {"suspects": {}, "sites": None}
    if status is None or (folder / CONFIG).exists():
        require_run(folder)
        run = Run.load(folder)
        status, accuracy = status or _from_the_records(run), run.accuracy
        is_running = run.summary.get("status", "running") == "running" and run.metrics
        examples = (run.metrics[-1] if is_running else run.summary).get("examples")
        _add_planned_nodes(status, run)
        found = {"suspects": suspects(run.metrics), "sites": SiteTable.of(run)}
    if status.state in LIVE and time.time() - status.updated > SILENT_SECONDS:
        status.state = "silent"
        status.detail = "it has stopped writing its status: it was killed, or it is frozen"
    if status.state not in LIVE:
        for node in status.nodes.values():
            node.state = node.state if node.state in (AWAY, "revoked") else "stopped"
    names = sorted(status.nodes, key=lambda name: (not name.startswith("edge"), natural(name)))
    nodes = {name: dataclasses.asdict(status.nodes[name]) for name in names}
    return vars(status) | {"accuracy": accuracy, "examples": examples, "nodes": nodes} | found


def _from_the_records(run: Run) -> Status:
    status = Status(run.summary.get("status", "running"), run.summary.get("error"))
    status.rounds = int(str(read_file(run.path / CONFIG).get("rounds", 0))) or None
    for line in run.metrics:
        status.round = line["round"]
        status.see(line)
    return status


def _add_planned_nodes(status: Status, run: Run) -> None:
    edges: dict[int, int | None] = {}
    if deployment := Deployment.load(run.path):
        edges = {client.id: client.edge for client in deployment.members}
    else:
        with contextlib.suppress(*UNREADABLE_NPZ), np.load(run.path / PARTITION) as saved:
            edges = dict(enumerate(saved["edge"].tolist()))
    has_edges = run.summary.get("topology", "hierarchical") == "hierarchical"
    for number, edge in edges.items():
        is_unheard = deployment and status.state in LIVE and f"client-{number}" not in status.nodes
        node = status.node(f"client-{number}")
        node.state = AWAY if is_unheard else node.state
        node.edge = node.edge or (f"edge-{edge}" if has_edges and edge is not None else None)

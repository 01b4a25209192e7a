"""The callback that keeps ``status.json`` up to date."""

import contextlib
import time

from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from fedflower.core.files import Record
from fedflower.engines.watched import WatchedGrid
from fedflower.runs.result import Run
from fedflower.runs.status import AWAY, IDLE, Status
from fedflower.server.callback import Callback
from fedflower.server.setup import Server
from fedflower.strategies import tier


class StatusFile(Callback):
    """A deployment also writes who is present into ``status``."""

    def __init__(self, server: Server) -> None:
        self._server, self._writing = server, contextlib.ExitStack()
        self.status = Status(rounds=server.settings.rounds)

    def on_run_start(self, run: Run) -> None:
        self.status.round = run.summary["round"]
        if run.metrics and (earlier := Status.load(run.path)):  # a resume
            for name, node in earlier.nodes.items():
                node.state = node.state if node.state in (AWAY, "revoked") else IDLE
                self.status.nodes[name] = node
        self._writing.enter_context(self.status.published(run.path))

    def watching(self, grid: Grid) -> Grid:
        return WatchedGrid(grid, self.status, self._name_of)

    def on_round_start(self, state: tier.RoundState, config: ConfigRecord) -> None:
        self.status.begin_round(state.round + 1)

    def on_round_end(self, run: Run, metrics: Record) -> None:
        self.status.see(metrics, time.time())

    def on_run_end(self, run: Run) -> None:
        self.status.state, self.status.detail = run.summary["status"], run.summary["error"]
        self._writing.close()

    def _name_of(self, node_id: int) -> str:
        topology = self._server.state.topology or tier.Topology(())
        client = topology.by_node.get(node_id)
        edges = (edge for edge, node in topology.edge_nodes.items() if node == node_id)
        return client.name if client else next(edges, f"node {node_id}")

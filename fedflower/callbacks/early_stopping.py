"""The callback that ends a run once its validation accuracy has stopped rising."""

from dataclasses import dataclass

from fedflower.core.files import Record
from fedflower.runs.result import Run
from fedflower.server.callback import Callback
from fedflower.server.setup import Server


@dataclass
class EarlyStopping(Callback):
    """Shows each round to the server's ``early_stop``, before any file is written."""

    server: Server

    def on_round_end(self, run: Run, metrics: Record) -> None:
        if early_stop := self.server.early_stop:
            early_stop.observe(run.metrics, self.server.state.arrays)

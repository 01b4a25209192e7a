"""The callback that writes each round's metrics for TensorBoard."""

import importlib.util
from collections.abc import Iterator
from typing import Any

from fedflower.core.files import Record, make_folder
from fedflower.errors import plain
from fedflower.runs.figures import client_mean
from fedflower.runs.result import Run
from fedflower.server.callback import Callback


class TensorBoard(Callback):
    """Writes scalars to ``tensorboard/`` in the run folder, with the cloud round as the step."""

    def __init__(self) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise ValueError("TensorBoard is not installed. Run: pip install tensorboard")
        self._writer: Any = None

    def on_run_start(self, run: Run) -> None:
        from torch.utils.tensorboard import SummaryWriter

        make_folder(folder := run.path / "tensorboard")
        # The curves follow metrics.jsonl, whatever a resume has dropped from it or finds in it.
        for events in folder.glob("events.out.tfevents.*"):
            events.unlink()
        self._writer = SummaryWriter(str(folder), purge_step=1)
        for metrics in run.metrics:
            self.on_round_end(run, metrics)

    def on_round_end(self, run: Run, metrics: Record) -> None:
        for tag, value in _scalars(metrics, run.summary["classes"]):
            if isinstance(value, int | float):
                self._writer.add_scalar(tag, float(value), metrics["round"])
        self._writer.flush()

    def on_run_end(self, run: Run) -> None:
        if self._writer:
            self._writer.close()


def _scalars(metrics: Record, classes: list[str]) -> Iterator[tuple[str, object]]:
    yield from ((key, metrics[key]) for key in ("accuracy", "loss", "seconds", "simulated_time"))
    for name, accuracy in zip(classes, metrics["per_class_accuracy"] or (), strict=False):
        yield f"per_class_accuracy/{plain(name)}", accuracy
    yield from ((f"bytes/{link}", size) for link, size in metrics["bytes"].items())
    yield "pseudo_label_accuracy", metrics.get("pseudo_label_accuracy")
    yield "server/loss", (metrics["server"] or {}).get("loss")
    yield from ((f"clients/{key}", client_mean(metrics, key)) for key in ("loss", "accepted"))
    yield from ((f"clients/{key}", len(metrics[key])) for key in ("abstained", "dropped"))

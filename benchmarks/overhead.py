"""What fedflower itself costs: the in-process engine, a client of flat FedAvg, and the command.

    python benchmarks/overhead.py [--pfl-python PATH]

PATH is the Python of an environment with pfl and the same torch, to time the same FedAvg in it.
The model has 0.4 MB, and everything runs on one thread. Each figure is the best of its repeats.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any

import click
import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

import fedflower
from fedflower.config.resolution import resolve
from fedflower.engines.in_process import InProcessGrid
from fedflower.experiment.components import Experiment
from fedflower.learning.devices import weights_of
from fedflower.strategies import messaging

CLIENTS, BATCH, ROUNDS, HIDDEN = 100, 13, 12, (256, 128)  # 13 images are a client's whole share
FEDAVG: dict[str, Any] = {
    **{"method": "supervised", "partition": "iid", "augment": "none", "device": "cpu"},
    **{"clients": CLIENTS, "edges": 1, "edge_rounds": 1, "rounds": ROUNDS, "batch_size": BATCH},
    **{"lr_schedule": "constant", "momentum": 0, "weight_decay": 0, "clip_norm": 0},
    "model": f"mlp,hidden={HIDDEN[0]}/{HIDDEN[1]}",
}


def engine_alone(experiment: Experiment) -> float:
    """Return the seconds of a round trip to a client that only unpacks and packs the model."""
    app, model = ClientApp(), messaging.to_record(weights_of(experiment.new_model()))

    @app.train()
    def echo(message: Message, _context: Context) -> Message:
        arrays = messaging.to_record(messaging.from_record(message.content.array_records["arrays"]))
        return Message(RecordDict({"arrays": arrays}), reply_to=message)

    grid = InProcessGrid(app, 1)
    [node] = grid.get_node_ids()

    def exchange() -> None:
        content = RecordDict({"arrays": model, "config": ConfigRecord({"server-round": 1})})
        [reply] = grid.send_and_receive([Message(content, node, "train")])
        messaging.from_record(reply.content.array_records["arrays"])

    return min(timeit.repeat(exchange, number=CLIENTS, repeat=ROUNDS)) / CLIENTS


def in_fedflower(steps: int, folder: Path) -> float:
    """Return the seconds of a round for each client, with the server's checks and evaluation."""
    out = folder / f"steps-{steps}"
    run = fedflower.run(**FEDAVG, local_steps=steps, engine="in-process", out=out, quiet=True)
    return float(min(line["seconds"] for line in run.metrics[1:]) / CLIENTS)


def in_pfl(python: str, experiment: Experiment, steps: int, folder: Path) -> float:
    """Return pfl's seconds for each client, with images normalised first and no evaluation."""
    train = experiment.dataset.train
    held = np.stack([each[:BATCH] for each in experiment.partition.clients])
    images = train.images[held].astype(np.float32) / 255
    images = (images - images.mean()) / images.std()
    np.savez(folder / "data.npz", images=images, labels=train.labels[held])
    widths = [train.images[0].size, *HIDDEN, len(experiment.dataset.classes)]
    arguments = {"data": str(folder / "data.npz"), "widths": widths, "rounds": ROUNDS}
    arguments |= {"batch_size": BATCH, "steps": steps, "lr": experiment.settings.lr}
    output = subprocess.check_output(
        [python, Path(__file__).with_name("pfl_fedavg.py"), json.dumps(arguments)],
        env={**os.environ, "PFL_PYTORCH_DEVICE": "cpu"},
    )
    return float(min(json.loads(output.splitlines()[-1])) / CLIENTS)


def command(arguments: str, expected: int) -> float:
    """Return the seconds that the command takes to exit with this code."""
    times = []
    for _ in range(7):
        began = time.perf_counter()
        words = [sys.executable, "-m", "fedflower", *arguments.split()]
        done = subprocess.run(words, capture_output=True, text=True)
        times.append(time.perf_counter() - began)
        if done.returncode != expected:
            raise SystemExit(f"fedflower {arguments} exited with {done.returncode}: {done.stderr}")
    return min(times)


def against(value: float, target: float, unit: str) -> str:
    """Return a figure beside its target."""
    return f"{value:.2f} {unit} (target under {target:g}: {'met' if value < target else 'MISSED'})"


@click.command(help=__doc__)
@click.option("--pfl-python", type=click.Path(exists=True, dir_okay=False))
def main(pfl_python: str | None) -> None:
    """Print each figure."""
    experiment = Experiment(resolve(FEDAVG))
    click.echo(f"in-process engine, a message: {against(1e3 * engine_alone(experiment), 2, 'ms')}")
    for steps in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            ours = in_fedflower(steps, Path(folder))
            text = f"FedAvg, a client with local-steps = {steps}: fedflower {1e3 * ours:.2f} ms"
            if pfl_python:
                theirs = in_pfl(pfl_python, experiment, steps, Path(folder))
                winner = "fedflower" if ours < theirs else "pfl"
                ratio = max(ours, theirs) / min(ours, theirs)
                text += f", pfl {1e3 * theirs:.2f} ms; {winner} is {ratio:.2f} times as fast"
        click.echo(text)
    for arguments, code in (("--help", 0), ("run --no-such-key 1", 2)):
        click.echo(f"fedflower {arguments}: {against(command(arguments, code), 0.5, 's')}")


if __name__ == "__main__":
    main()

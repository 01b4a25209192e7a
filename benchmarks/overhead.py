"""What fedflower itself costs: a message on the in-process engine, and the command's start.

    python benchmarks/overhead.py

The model has 0.4 MB. Each figure is the best of its repeats.
"""

import subprocess
import sys
import time
import timeit

import click
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from workloads import mlp

from fedflower.engines.in_process import InProcessGrid
from fedflower.learning.devices import weights_of
from fedflower.strategies import messaging

MESSAGES, REPEATS = 100, 12


def engine_alone() -> float:
    """Return the seconds of a round trip to a client that only unpacks and packs the model."""
    app, model = ClientApp(), messaging.to_record(weights_of(mlp()))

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

    return min(timeit.repeat(exchange, number=MESSAGES, repeat=REPEATS)) / MESSAGES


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
def main() -> None:
    """Print each figure."""
    click.echo(f"in-process engine, a message: {against(1e3 * engine_alone(), 2, 'ms')}")
    for arguments, code in (("--help", 0), ("run --no-such-key 1", 2)):
        click.echo(f"fedflower {arguments}: {against(command(arguments, code), 0.5, 's')}")


if __name__ == "__main__":
    main()

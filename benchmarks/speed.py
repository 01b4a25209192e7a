"""Whole runs of fedflower beside those of a plain Flower app, on MNIST and Flower's engine.

    python benchmarks/speed.py --data-dir DIR [--rounds N] [alternate] [supervised]

Both have the model, partition, steps and workers of the mnist preset, with one edge round so
that the algorithm is FedAvg. Each is timed from its start to its exit, and tests its model
after every round. The Flower app is handed its data decoded and partitioned, outside the timing.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
from timing import Timing, fedflower_run, timed

from fedflower.config.resolution import resolve
from fedflower.config.settings import Settings
from fedflower.engines.internals import telemetry
from fedflower.experiment.allocation import allocate

TARGETS = {"alternate": 2.5, "supervised": 1.5}
SHARED = (
    *("method", "clients", "fraction_train", "rounds"),
    *("local_steps", "pretrain_steps", "server_steps", "workers"),
)


def export(settings: Settings, path: Path) -> None:
    """Write the server's, the clients' and the test data, as these settings partition it."""
    _, dataset, partition = allocate(settings)
    splits = {f"client-{k}": dataset.train.take(held) for k, held in enumerate(partition.clients)}
    splits |= {"server": dataset.train.take(partition.server), "test": dataset.test}
    arrays: dict[str, object] = {}
    arrays |= {f"{name}-images": split.images[:, 0] for name, split in splits.items()}
    arrays |= {f"{name}-labels": split.labels for name, split in splits.items()}
    np.savez(path, **arrays)  # type: ignore[arg-type]


def run_stock(settings: Settings, folder: Path) -> Timing:
    """Time the Flower app, which like fedflower reports nothing and has normal priority."""
    export(settings, folder / "data.npz")
    config = {name: getattr(settings, name) for name in SHARED} | {"data": f"{folder}/data.npz"}
    path = [str(Path(__file__).resolve().parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"PYTHONPATH": os.pathsep.join(path), "RAY_worker_niceness": "0"}
    environment |= telemetry.SWITCHES | telemetry.ray_environment() | {"RAY_TMPDIR": str(folder)}
    return timed([sys.executable, "-m", "stock_app", json.dumps(config)], environment)


@click.command(help=__doc__)
@click.argument("methods", nargs=-1, type=click.Choice(list(TARGETS)))
@click.option("--data-dir", default="", help="Where MNIST lies.")
@click.option("--rounds", default=10, type=click.IntRange(2), show_default=True)
@click.option("--workers", default=2, type=click.IntRange(1), show_default=True)
def main(methods: tuple[str, ...], data_dir: str, rounds: int, workers: int) -> None:
    """Time a pair of runs for each method."""
    for method in methods or TARGETS:
        given = {"preset": "mnist", "data_dir": data_dir, "method": method, "device": "cpu"}
        given |= {"rounds": str(rounds), "edge_rounds": "1", "workers": str(workers)}
        given |= {"num_labels": "0"} if method == "supervised" else {}
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short, for Ray's sockets
            stock = run_stock(resolve(given), Path(folder))
            ours = timed(fedflower_run(**given, out=f"{folder}/run"))
        for name, timing in (("Flower app", stock), ("fedflower", ours)):
            click.echo(
                f"{method}, {name}: {timing.total:.1f} s in all, start-up {timing.start_up:.1f} s, "
                f"{timing.round:.2f} s a round, accuracy {timing.accuracy:.1%}"
            )
        ratio, target = stock.total / ours.total, TARGETS[method]
        verdict = "met" if ratio >= target else "MISSED"
        click.echo(
            f"  {ratio:.2f} times as fast over {rounds} rounds (target {target}: {verdict}); "
            f"a round is {stock.round / ours.round:.2f} times as fast"
        )


if __name__ == "__main__":
    main()

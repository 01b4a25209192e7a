"""Large models, many clients and a Ray cluster, each with the real command on Flower's engine.

    python benchmarks/scale.py [memory] [clients] [cluster]

Memory is the peak resident size of the server's process, with torch's libraries and the pages
that it shares with Ray. Clients take one step, so that the times are the engine's.
"""

import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np
from timing import Timing, fedflower_run, timed

from fedflower import Run
from fedflower.engines.internals import telemetry

GB = 1e9
LIGHT = {"method": "supervised", "partition": "iid", "augment": "none", "device": "cpu"}
LIGHT |= {"edge_rounds": "1", "local_steps": "1", "batch_size": "4", "workers": "2"}
LARGE_MODEL = "mlp,hidden=3224/3224"  # 45 MB on the digits


def run(out: Path, **settings: object) -> Timing:
    """Run the command, and refuse a result in which any client was dropped."""
    timing = timed(fedflower_run(**{**LIGHT, **settings, "out": out}))
    if dropped := [line["dropped"] for line in Run.load(out).metrics if line["dropped"]]:
        raise SystemExit(f"{out.name} dropped clients: {dropped[0]}")
    return timing


def memory(folder: Path) -> None:
    """Send a 45 MB model to 100 clients on 10 edges."""
    peaks = {}
    for rule in ("weighted-mean", "trimmed-mean,count=1"):
        out = folder / rule.partition(",")[0]
        timing = run(out, model=LARGE_MODEL, clients=100, edges=10, rounds=1, edge_rule=rule)
        size, peaks[rule] = (out / "model.safetensors").stat().st_size, timing.peak
        click.echo(
            f"100 clients, {size / 1e6:.0f} MB, {rule}: server peak {timing.peak / GB:.2f} GB, "
            f"whole run {timing.total:.0f} s"
        )
    mean, robust = peaks.values()
    click.echo(f"  target: under 1.5 GB with a mean: {'met' if mean < 1.5 * GB else 'MISSED'}")
    click.echo(f"  the robust rule adds {(robust - mean) / size:.1f} updates; an edge has 10")


def clients(folder: Path) -> None:
    """Sample 100 of 10,000 and of 100,000 clients on 100 edges. Each has 4 random images."""
    rng, rounds = np.random.default_rng(0), {}
    for count in (10_000, 100_000):
        x = rng.integers(256, size=(4 * count + 100, 16, 16), dtype=np.uint8)
        y, data = np.arange(len(x)) % 10, folder / f"{count}.npz"
        np.savez(data, x_train=x[100:], y_train=y[100:], x_test=x[:100], y_test=y[:100])
        many = {"dataset": data, "clients": count, "edges": 100, "clients_per_round": 100}
        timing = run(folder / f"clients-{count}", **many, model="logistic", rounds=16)
        rounds[count] = timing.round
        click.echo(
            f"100 of {count:,} clients: start-up {timing.start_up:.0f} s, {timing.round:.2f} s a "
            f"round, whole run {timing.total:.0f} s, server peak {timing.peak / GB:.2f} GB"
        )
    click.echo(f"  10 times the clients: {rounds[100_000] / rounds[10_000]:.2f} times the round")


def cluster(folder: Path) -> None:
    """Run on two Ray nodes of one CPU each, and compare the model with that of a local run."""
    settings = {"rounds": 4, "local_steps": 20}
    run(folder / "local", **settings)
    with two_nodes() as address, ThreadPoolExecutor(1) as pool:
        nodes = {pid for pid, parent in processes("raylet/raylet").items() if parent == os.getpid()}
        attached = pool.submit(run, folder / "cluster", **settings, ray_address=address)
        busy: set[int] = set()
        while not attached.done():
            busy.update(processes("ray::ClientAppActor.run").values())
            time.sleep(0.1)
        attached.result()
        time.sleep(2)
        left = nodes.intersection(processes("ray::ClientAppActor").values())
        alive = nodes.intersection(processes("raylet/raylet"))
    local, remote = ((folder / name / "model.safetensors") for name in ("local", "cluster"))
    same = local.read_bytes() == remote.read_bytes()
    click.echo(
        f"two Ray nodes: clients trained on {len(busy & nodes)}; the model is "
        f"{'the same as' if same else 'DIFFERENT FROM'} the local run's; afterwards {len(alive)} "
        f"nodes are up, and {len(left)} hold a worker of ours"
    )


@contextlib.contextmanager
def two_nodes() -> Iterator[str]:
    """Start a cluster on loopback, where ``ray start`` allows only one node; yield its address."""
    telemetry.switch_off_reporting()
    from ray.cluster_utils import Cluster

    with contextlib.ExitStack() as stack:
        logs = tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
        with telemetry.environment(
            **telemetry.ray_environment(), RAY_TMPDIR=stack.enter_context(logs)
        ):
            nodes: Any = Cluster()
            stack.callback(nodes.shutdown)
            for _ in range(2):
                nodes.add_node(num_cpus=1, include_dashboard=False)
        yield nodes.address


def processes(title: str) -> dict[int, int]:
    """Return the parent of each process that has this in the first word of its command."""
    listing = subprocess.check_output(["ps", "-eww", "-o", "pid=,ppid=,args="], text=True)
    rows = (line.split() for line in listing.splitlines())
    return {int(pid): int(parent) for pid, parent, *words in rows if words and title in words[0]}


PARTS = {"memory": memory, "clients": clients, "cluster": cluster}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(parts: tuple[str, ...]) -> None:
    """Run the benchmarks that are named, or all."""
    with tempfile.TemporaryDirectory() as folder:
        for name in parts or PARTS:
            PARTS[name](Path(folder))


if __name__ == "__main__":
    main()

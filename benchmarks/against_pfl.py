"""Time rounds of FedAvg beside Apple's pfl, and beside the bare training steps.

    python benchmarks/against_pfl.py --pfl-python PATH [cifar] [one-step] [ten-steps]

PATH is the Python of an environment with pfl and the same torch. The images are random, and the
model is a plug-in. Each figure is the median round after the first, and the sides take turns.
pfl runs on each number of threads up to the cores. fedflower has its default workers and threads,
and also checks each reply, evaluates 10 images and writes a checkpoint.
"""

import json
import os
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import click
import numpy as np
import torch
import workloads
from timing import fedflower_run, timed
from workloads import LR, WORKLOADS, Workload

from fedflower import Run

PLAIN = {"method": "supervised", "partition": "iid", "augment": "none", "device": "cpu"}
PLAIN |= {"edges": "1", "edge_rounds": "1", "lr_schedule": "constant", "report": "no"}
PLAIN |= {"momentum": "0", "weight_decay": "0", "clip_norm": "0"}


def write_data(work: Workload, file: Path) -> None:
    """Write random images for all the clients."""
    rng, count = np.random.default_rng(0), work.clients * work.batches * work.batch_size
    x, y = rng.integers(256, size=(count, *work.shape), dtype=np.uint8), np.arange(count) % 10
    np.savez(file, x_train=x, y_train=y, x_test=255 - x[:10], y_test=y[:10])


def in_fedflower(work: Workload, data: Path) -> list[float]:
    """Return the seconds from each round's end to the next."""
    settings = {"clients": work.clients, "clients_per_round": work.sampled, "rounds": work.rounds}
    settings |= {"batch_size": work.batch_size, "local_steps": work.steps}
    model = f"{workloads.__file__}:{work.network.__name__}"
    with tempfile.TemporaryDirectory() as out:
        given = {"dataset": data, "model": model, "engine": work.engine, "lr": LR, "out": out}
        timing = timed(fedflower_run(**PLAIN, **settings, **given))
        if any(line["dropped"] for line in Run.load(out).metrics):
            raise SystemExit("fedflower dropped a client, so its time does not count.")
    return [float(each) for each in np.diff(timing.round_ends)]


def in_pfl(python: str, name: str, data: Path, threads: int) -> list[float]:
    """Return the same for pfl."""
    words = [python, str(Path(__file__).with_name("pfl_fedavg.py")), name, str(data), str(threads)]
    output = subprocess.check_output(words, env={**os.environ, "PFL_PYTORCH_DEVICE": "cpu"})
    return list(json.loads(output.splitlines()[-1]))


def bare(work: Workload) -> list[float]:
    """Return the seconds of a round's steps in a plain loop, on one thread and channels-last."""
    torch.set_num_threads(1)
    model, images = work.network(), torch.randn(work.batch_size, *work.shape)
    images = images.contiguous(memory_format=torch.channels_last)
    optimizer, labels = torch.optim.SGD(model.parameters(), 1e-3), torch.arange(len(images)) % 10
    began = time.perf_counter()
    for _ in range(work.sampled * work.steps):
        optimizer.zero_grad()
        torch.autograd.backward(torch.nn.functional.cross_entropy(model(images), labels))
        optimizer.step()
    return [time.perf_counter() - began]


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--pfl-python", required=True, type=click.Path(exists=True, dir_okay=False))
@click.option("--turns", default=2, type=click.IntRange(1))
def main(names: tuple[str, ...], pfl_python: str, turns: int) -> None:
    """Print the seconds of a round for each workload."""
    for name in names or WORKLOADS:
        work, rounds = WORKLOADS[name], defaultdict[str, list[float]](list)
        with tempfile.TemporaryDirectory() as folder:
            write_data(work, data := Path(folder, "data.npz"))
            for _ in range(turns):
                rounds["fedflower"] += in_fedflower(work, data)
                for threads in range(1, (os.cpu_count() or 1) + 1):
                    rounds[f"pfl, threads = {threads}"] += in_pfl(pfl_python, name, data, threads)
                rounds["bare steps, one thread"] += bare(work)
        seconds = {side: median(each) for side, each in rounds.items()}
        lead = min(s for side, s in seconds.items() if "pfl" in side) / seconds["fedflower"]
        click.echo(f"{name}, {work.engine}: {lead:.2f} times the speed of pfl at its best")
        for side, each in seconds.items():
            click.echo(f"  {side}: {each:.3f} s")


if __name__ == "__main__":
    main()

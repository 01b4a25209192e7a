"""Compare the schedules when clients differ in speed.

    python benchmarks/schedules.py simulated [--validation]
    python benchmarks/schedules.py deployed

``simulated`` gives the simulated time in which each schedule first reaches the synchronous run's
final accuracy, as a share of the time in which that run first did. Accuracies are means over three
rounds. The slowest tenth's accuracy weighs each class as those clients' own images do.
``deployed`` times real processes, of which one client takes 20 times as long as the others.
"""

import json
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import fedflower
from fedflower.config.resolution import resolve
from fedflower.experiment.allocation import allocate
from fedflower.faults.speeds import lognormal

ROUNDS, WINDOW = 10, 3
COMMON: dict[str, Any] = {
    "method": "supervised",
    "model": "logistic",
    "augment": "none",
    "lr_schedule": "constant",
    "report": "no",
}
SIMULATED: dict[str, Any] = COMMON | {
    "partition": "dirichlet,alpha=0.3",
    "client_speeds": "lognormal,sigma=1",
    "engine": "in-process",
}
Cases = list[tuple[str, int]]  # schedules, each with its edge rounds
BASELINE = "synchronous", 2
WORKLOADS: dict[str, tuple[dict[str, Any], Cases]] = {
    "60 clients": (
        {"clients": 60, "clients_per_round": 20},
        [("synchronous", 4), ("over-select", 2), ("over-select", 6), ("buffered,size=5", 8)],
    ),
    "60 clients, cloud-delay 33": (
        {"clients": 60, "clients_per_round": 20, "cloud_delay": 33},
        [("over-select", 2), ("buffered,size=5", 8)],
    ),
    "6 clients": ({"clients": 6}, [("over-select", 2), ("buffered,size=2", 2)]),
}
SLEEPER = """
import os, time
from fedflower.methods.supervised import Supervised

class Sleeper(Supervised):
    def on_train_start(self, model, broadcast):
        time.sleep(float(os.environ.get("SECONDS_OF_WORK", 0)))
"""


class Curve(NamedTuple):
    """A run's simulated time and its accuracies, from round ``WINDOW`` on."""

    time: Any
    accuracy: Any
    slowest_tenth: Any


def curve_of(settings: dict[str, Any]) -> Curve:
    """Run a simulation."""
    _, data, partition = allocate(resolve(settings))
    clients = settings["clients"]
    slowest = lognormal(clients, settings["seed"]).argsort()[-max(1, clients // 10) :]
    counts = partition.class_counts(data)[slowest]
    mix = (counts / counts.sum(axis=1, keepdims=True)).mean(axis=0)
    with tempfile.TemporaryDirectory() as scratch:
        lines = fedflower.run(**settings, out=Path(scratch, "run"), quiet=True).metrics

    def smoothed(values: list[float]) -> Any:
        return 100 * np.convolve(values, np.ones(WINDOW) / WINDOW, "valid")

    return Curve(
        np.cumsum([line["simulated_time"] for line in lines])[WINDOW - 1 :],
        smoothed([line["accuracy"] for line in lines]),
        smoothed([mix @ line["per_class_accuracy"] for line in lines]),
    )


def reaching(curve: Curve, target: float) -> list[float]:
    """Return the time and both accuracies when a run first reaches ``target``."""
    if not len(reached := np.flatnonzero(curve.accuracy >= target - 1e-9)):
        return [np.inf, curve.accuracy[-1], curve.slowest_tenth[-1]]
    first = reached[0]
    return [curve.time[first], curve.accuracy[first], curve.slowest_tenth[first]]


def simulated(name: str, workload: dict[str, Any], cases: Cases, seeds: range) -> None:
    """Print a row for each case."""
    found: dict[tuple[str, int], list[list[float]]] = {each: [] for each in (BASELINE, *cases)}
    for seed in seeds:
        settings = SIMULATED | workload | {"seed": seed}
        curve = curve_of(settings | {"rounds": ROUNDS})
        found[BASELINE].append(reaching(curve, target := curve.accuracy[-1]))
        for schedule, edge_rounds in cases:
            rounds = max(ROUNDS, 4 * ROUNDS // edge_rounds)
            changes = {"rounds": rounds, "schedule": schedule, "edge_rounds": edge_rounds}
            found[schedule, edge_rounds].append(reaching(curve_of(settings | changes), target))
    for (schedule, edge_rounds), rows in found.items():
        time, accuracy, slowest = np.transpose(rows)
        shares = 100 * time / np.array(found[BASELINE])[:, 0]
        print(
            f"{name}, {schedule}, {edge_rounds} edge rounds: time {np.median(shares):.0f}% "
            f"{shares.round()}, accuracy {accuracy.mean():.1f}, slowest tenth {slowest.mean():.1f}",
            flush=True,
        )


def deployed(schedule: str, slower: int) -> None:
    """Print the time of a round with a real edge and four clients, whose work is a sleep."""
    with socket.socket() as one, socket.socket() as other:
        one.bind(("127.0.0.1", 0))
        other.bind(("127.0.0.1", 0))
        cloud, edge = (str(each.getsockname()[1]) for each in (one, other))
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "sleeper.py").write_text(SLEEPER)
        method = {"method": "sleeper.py:Sleeper"}

        def start(command: str, seconds: float, /, **options: Any) -> subprocess.Popen[bytes]:
            flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
            program = ["env", f"SECONDS_OF_WORK={seconds}", sys.executable, "-m", "fedflower"]
            return subprocess.Popen(
                [*program, command, "--insecure", *flags], cwd=scratch, stdout=subprocess.DEVNULL
            )

        settings = COMMON | method | {"clients": 4, "edges": 1, "rounds": 5 if slower > 1 else 10}
        settings |= {} if schedule == "synchronous" else {"schedule": schedule, "rounds": 30}
        nodes = [start("cloud", 0, listen=cloud, out="run", **settings)]
        nodes += [start("edge", 0, edge_id=0, parent=cloud, listen=edge)]
        for k, seconds in enumerate([0.2, 0.2, 0.2, 0.2 * slower]):
            nodes += [start("client", seconds, client_id=k, parent=edge, **method)]
        if any([node.wait() for node in nodes]):  # noqa: C419  # wait for each
            raise SystemExit("a node has failed")
        lines = Path(scratch, "run/metrics.jsonl").read_text().splitlines()
    seconds = np.mean([json.loads(line)["seconds"] for line in lines[1:]])
    print(f"{schedule:18} one client {slower} times slower: {seconds:.2f} s a round", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["deployed"]:
        deployed("synchronous", 1)
        for each in ("synchronous", "over-select", "buffered,size=3"):
            deployed(each, 20)
    elif sys.argv[1:2] == ["simulated"]:
        is_tuning = "--validation" in sys.argv
        for name, (workload, cases) in WORKLOADS.items():
            split = {"fraction_validation": 0.2} if is_tuning else {}
            simulated(name, workload | split, cases, range(10, 17) if is_tuning else range(7))
    else:
        raise SystemExit(__doc__)

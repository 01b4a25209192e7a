"""A deployment under seeded kills, freezes, joins and leaves, as real processes with TLS.

python benchmarks/soak.py [--rounds 300] [--faults 100] [--seed 0] [--out DIR]

3 edges and 12 clients, each of which lists all edges as parents. At two thirds of the rounds, one
edge is lost for good. The cloud is killed only in the first third. Clients host a NumPy app, so
that 16 processes fit on a small machine. Each node's log, and faults.log, stay in the folder that
it prints.
"""

import argparse
import json
import math
import random
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

EDGES, CLIENTS, CALM_ROUNDS, STUCK_SECONDS = 3, 12, 15, 180
SETTINGS = "--model logistic --method supervised --edge-rounds 2 --edge-rule median --deadline 20"
# How often each fault comes, relative to the others.
FAULTS = {"kill client": 5.0, "freeze client": 4, "leave": 3, "join": 3, "kill edge": 2}
FAULTS |= {"freeze edge": 1.4, "kill cloud": 0.8, "freeze cloud": 0.8}

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    """Add a little noise to the model, and note the time and the round."""
    config = message.content.config_records["config"]
    with Path(f"trained-{context.node_config['partition-id']}").open("a") as file:
        print(time.time(), config["server-round"], file=file)
    time.sleep(0.15)
    rng, model = np.random.default_rng(), message.content.array_records["arrays"]
    arrays = {n: Array(a.numpy() + rng.normal(0, 1e-3, a.shape)) for n, a in model.items()}
    content = {"arrays": ArrayRecord(arrays), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)  # type: ignore[arg-type]


class Fleet:
    """The processes, in ``folder``. A fault is undone by an entry in ``due``."""

    def __init__(self, folder: Path, rounds: int) -> None:
        self.folder, self.running = folder, dict[str, psutil.Popen]()
        self.due: dict[str, tuple[float, Callable[[str], None]]] = {}
        self.disturbed: list[tuple[float, str]] = []  # when a node was stopped or frozen
        top, *ports = _free_ports(1 + EDGES)
        limits = f"--edges {EDGES} --min-clients 6 --max-clients {CLIENTS} --rounds {rounds}"
        self._commands = {"cloud": f"cloud --listen {top} --out run {limits} {SETTINGS}"}
        for k in range(EDGES):
            self._commands[f"edge-{k}"] = f"edge --parent {top} --listen {ports[k]}"
        for k in range(CLIENTS):
            parents = " ".join(f"--parent {ports[(k + n) % EDGES]}" for n in range(EDGES))
            self._commands[f"client-{k}"] = (
                f"client {parents} --app {Path(__file__).absolute()}:app"
            )
        self._run("certs", f"certs certs --edges {EDGES} --clients {CLIENTS}").wait()

    def start(self, name: str) -> None:
        """Start a node."""
        self._log(f"start {name}")
        self.running[name] = self._run(name, f"{self._commands[name]} --certs certs/{name}")

    def stop(self, name: str, how: signal.Signals = signal.SIGKILL) -> None:
        """End a node."""
        self.disturbed.append((self._log(f"{how.name} {name}"), name))
        self.running[name].send_signal(how)
        self.running.pop(name).wait()

    def freeze(self, name: str) -> None:
        """Suspend a node."""
        self.disturbed.append((self._log(f"freeze {name}"), name))
        self.running[name].suspend()

    def thaw(self, name: str) -> None:
        """Let a frozen node go on."""
        self._log(f"thaw {name}")
        self.running[name].resume()

    def lines(self) -> list[dict]:  # type: ignore[type-arg]
        """Return the rounds so far."""
        path = self.folder / "run/metrics.jsonl"
        return [*map(json.loads, path.read_text().split("\n")[:-1])] if path.exists() else []

    def behind(self, edge: str) -> list[str]:
        """Return an edge's clients in the last round that are not themselves in trouble."""
        names = {each["party"] for each in self.lines()[-1]["participants"] if each["tier"] == edge}
        return [name for name in names if name in self.running and name not in self.due]

    def _log(self, event: str) -> float:
        with (self.folder / "faults.log").open("a") as log:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), event, file=log)
        return time.time()

    def _run(self, name: str, command: str) -> psutil.Popen:
        with (self.folder / f"{name}.log").open("a") as log:
            words = [sys.executable, "-m", "fedflower", *command.split()]
            return psutil.Popen(words, cwd=self.folder, stdout=log, stderr=subprocess.STDOUT)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:  # all are open at once, so that they differ
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def inject(fleet: Fleet, kind: str, rng: random.Random, lost: set[str]) -> str | None:
    """Cause one fault, and return its victim; or ``None`` if there is nobody for it just now."""
    action, _, role = kind.partition(" ")
    well = [
        n for n in sorted(fleet.running) if n.startswith(role or "client") and n not in fleet.due
    ]
    if action == "join":
        gone = {f"client-{k}" for k in range(CLIENTS)} - {*fleet.running, *fleet.due}
        well = sorted(gone - lost)
    if len(well) < {"client": 7, "": 1 if action == "join" else 9, "edge": 2, "cloud": 1}[role]:
        return None
    name = rng.choice(well)
    if action == "join":
        fleet.start(name)
    elif action == "leave":
        fleet.stop(name, signal.SIGTERM)
    elif action == "kill":
        fleet.stop(name)
        fleet.due[name] = time.time() + rng.uniform(1, 8), fleet.start
    else:
        fleet.freeze(name)
        fleet.due[name] = (
            time.time() + rng.uniform(*(10, 14) if role == "edge" else (1, 10)),
            fleet.thaw,
        )
    return name


def soak(fleet: Fleet, rounds: int, faults: int, seed: int) -> None:
    """Run it, print what was measured, and exit with 1 if a promise was broken."""
    rng, done, lost = random.Random(seed), Counter[str](), set[str]()
    deaths: list[tuple[str, float, int, list[str]]] = []
    memory: dict[tuple[str, int], list[tuple[int, float]]] = {}
    for name in ("cloud", *(f"edge-{k}" for k in range(EDGES)), *(f"client-{k}" for k in range(9))):
        fleet.start(name)
    last, moved, began = 0, time.time(), time.time()
    while "cloud" not in fleet.running or fleet.running["cloud"].poll() is None:
        time.sleep(0.05)
        for name, (when, undo) in list(fleet.due.items()):
            if when < time.time():
                undo(name)
                del fleet.due[name]
        if (now := len(fleet.lines())) <= last:
            if time.time() - moved > STUCK_SECONDS:
                sys.exit(f"stuck after round {last}; see {fleet.folder}")
            continue
        last, moved = now, time.time()
        for name, process in fleet.running.items() if now < rounds else ():
            memory.setdefault((name, process.pid), []).append(
                (now, process.memory_info().rss / 1e6)
            )
        if not lost and now >= 2 * rounds // 3 and not any(n[0] == "e" for n in fleet.due):
            lost.add(name := f"edge-{EDGES - 1}")
            deaths.append(("kill edge", time.time(), now, fleet.behind(name)))
            fleet.stop(name)
        elif done.total() < min(faults, faults * now / (rounds - CALM_ROUNDS)):
            time.sleep(rng.uniform(0, 0.3))  # into the round
            victim = None
            while victim is None:
                [kind] = rng.choices(list(FAULTS), list(FAULTS.values()))
                is_spared = kind == "kill cloud" and now > rounds // 3  # to show its memory
                victim = None if is_spared else inject(fleet, kind, rng, lost)
            done[kind] += 1
            if kind.endswith("edge"):
                deaths.append((kind, time.time(), now, fleet.behind(victim)))
    codes = {name: process.wait(60) for name, process in fleet.running.items()}
    print(f"{done.total()} faults in {time.time() - began:.0f} s: {dict(done)}; lost: {lost}")
    report(fleet, rounds, codes, deaths, memory)


def report(
    fleet: Fleet,
    rounds: int,
    codes: dict[str, int],
    deaths: list[tuple[str, float, int, list[str]]],
    memory: dict[tuple[str, int], list[tuple[int, float]]],
) -> None:
    """Print the checks and the figures."""
    lines, twice = fleet.lines(), 0
    for line in lines:
        replies = [(x["party"], x["edge_round"], x["tier"]) for x in line["participants"]]
        twice += len(replies) - len({each[:2] for each in replies})
        twice += len({each[::2] for each in replies}) - len({each[0] for each in replies})
    is_whole = [line["round"] for line in lines] == [*range(1, rounds + 1)]
    print(f"every round once: {is_whole}; lost rounds: {sum(x['lost'] for x in lines)}")
    print(f"clients that counted twice: {twice}; exit codes: {dict(Counter(codes.values()))}")
    stranded = sum(_report_failover(fleet, kind, deaths) for kind in ("kill edge", "freeze edge"))
    for role in ("cloud", "edge", "client"):
        own = max((each for (name, _), each in memory.items() if name.startswith(role)), key=len)
        (first, before), (last, after) = own[min(10, len(own) // 2)], own[-1]
        print(f"longest-lived {role}: {before:.0f} MB in round {first}, {after:.0f} in {last}")
    if not is_whole or twice or stranded or any(codes.values()):
        sys.exit(1)


def _report_failover(
    fleet: Fleet, kind: str, deaths: list[tuple[str, float, int, list[str]]]
) -> int:
    """Print how soon the clients of lost edges trained again, and return how many never did.

    A client that the soak itself stopped or froze before that says nothing about failover.
    """
    waits, interrupted, stranded = [], 0, 0
    for each, death, server_round, names in deaths:
        for name in names if each == kind else ():
            back = _back_at_work(fleet, name, death)
            if any(who == name and death <= when < back for when, who in fleet.disturbed):
                interrupted += 1
            elif math.isinf(back):
                stranded += 1
                print(f"{name} never trained again after round {server_round}; see {name}.log")
            else:
                waits.append(back - death)
    if waits:
        print(
            f"{kind}: its clients train again after median {statistics.median(waits):.1f} s, "
            f"longest {max(waits):.1f} s; {sum(wait >= 10 for wait in waits)} of {len(waits)} "
            "took 10 s or more"
        )
    print(f"{kind}: {stranded} never trained again; the soak stopped {interrupted} more first")
    return stranded


def _back_at_work(fleet: Fleet, name: str, death: float) -> float:
    """Return when a client first trained after its edge's death, beyond a message on its way."""
    rows = (fleet.folder / f"trained-{name.partition('-')[2]}").read_text().splitlines()
    times = (float(row.split()[0]) for row in rows)
    return next((each for each in times if each > death + 0.05), math.inf)


def main() -> None:
    """Run the soak in a new folder."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a new folder for the logs; unset: under runs/")
    arguments = parser.parse_args()
    folder = (arguments.out or Path("runs", time.strftime("soak-%Y%m%d-%H%M%S"))).absolute()
    folder.mkdir(parents=True)
    print(f"Logs: {folder}", flush=True)
    fleet = Fleet(folder, arguments.rounds)
    try:
        soak(fleet, arguments.rounds, arguments.faults, arguments.seed)
    finally:
        for process in fleet.running.values():
            if process.poll() is None:
                process.kill()


if __name__ == "__main__":
    main()

"""Time the gRPC transport, with real processes on loopback and mutual TLS.

\b
    python benchmarks/wire.py no-op       1 cloud, 2 edges, 4 clients; 0.4 MB in 10 arrays
    python benchmarks/wire.py superlink   the same round on Flower's SuperLink, which has no edges
    python benchmarks/wire.py large       the same processes with a 200 MB model
    python benchmarks/wire.py wide        1 edge and 12 clients, with a 100 MB model
    python benchmarks/wire.py many        200 clients on 4 edges, 50 to a process

The cloud and the edges run the real commands' strategies, with no run folder and no evaluation.

A client sends back the model that it got, so a round is transport and averaging alone. Every
round must count every client and leave the model as it was, and every process must exit with 0.
"""  # noqa: D301

import logging
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import tomli_w
from flwr.app import Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedflower.engines.grpc.authority import Authority
from fedflower.engines.grpc.certificates import load_credentials
from fedflower.engines.grpc.grid import listen
from fedflower.engines.grpc.identity import Identity, Role
from fedflower.engines.grpc.node import serve
from fedflower.strategies import HierarchicalStrategy, tier


class Case(NamedTuple):
    """A federation and its work."""

    edges: int
    clients: int
    clients_per_process: int
    megabytes: float
    rounds: int


CASES = {
    "no-op": Case(2, 4, 1, 0.4, 100),
    "superlink": Case(2, 4, 1, 0.4, 5),
    "large": Case(2, 4, 1, 200, 3),
    "wide": Case(1, 12, 4, 100, 3),
    "many": Case(4, 200, 50, 0.4, 10),
}
ARRAYS, PATIENCE = 10, 300
EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "superlink" / "run.py"

# A SuperNode imports its app anew for each message, so that module imports only Flower.
CLIENT_APP = """
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()

@app.train()
def train(message, context):
    content = {"arrays": message.content["arrays"], "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)
"""
SERVER_APP = """
from pathlib import Path
from flwr.serverapp import ServerApp
from wire import CASES, time_rounds

app = ServerApp()

@app.main()
def main(grid, context):
    case = CASES["superlink"]._replace(rounds=context.run_config["rounds"])
    seconds = time_rounds(grid, case)
    Path(context.run_config["out"]).write_text(" ".join(map(str, seconds)))
"""


def no_op(message: Message) -> Message:
    """Send the model back, with a weight of one example."""
    content = {"arrays": message.content["arrays"], "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)


def clients_of(edge: int, count: int) -> list[tier.Client]:
    """Return an edge's clients, where each edge has ``count``."""
    clients = (Identity("client", k) for k in range(edge * count, (edge + 1) * count))
    return [tier.Client(c.number, c.node_id, str(c), f"edge-{edge}") for c in clients]


def topology_of(case: Case) -> tier.Topology:
    """Return the topology of ``fedflower cloud``, whose nodes are the edges."""
    edges, each = range(case.edges), case.clients // case.edges
    nodes = {f"edge-{k}": Identity("edge", k).node_id for k in edges}
    return tier.Topology((client for k in edges for client in clients_of(k, each)), nodes)


def time_rounds(grid: Grid, case: Case, topology: tier.Topology | None = None) -> list[float]:
    """Wait for the nodes, and return the seconds of each cloud round."""
    values = round(case.megabytes * 1e6 / 4 / ARRAYS)

    def array(seed: int) -> NDArray[np.float32]:
        return np.random.default_rng(seed).random(values, np.float32)

    nodes = case.edges if topology else case.clients
    strategy = HierarchicalStrategy(case.edges, min_available_nodes=nodes, window=case.clients)
    state = tier.RoundState(0, {str(k): array(k) for k in range(ARRAYS)}, topology=topology)
    tier.wait_for_nodes(grid, lambda present: len(present) >= nodes, PATIENCE)
    seconds = []
    for _ in range(case.rounds):
        began = time.perf_counter()
        state, report = strategy.train_round(grid, state, None, PATIENCE)
        seconds.append(time.perf_counter() - began)
        if report.metrics is None or report.metrics["num-examples"] != case.clients:
            raise click.ClickException(f"A round missed clients: {list(report.warnings())}")
    if not all(np.array_equal(state.arrays[str(k)], array(k)) for k in range(ARRAYS)):
        raise click.ClickException("The model has changed.")
    return seconds


def certify(case: Case, folder: Path) -> None:
    """Make the certificates of all nodes."""
    authority = Authority(folder)
    counts: dict[Role, int] = {"cloud": 1, "edge": case.edges, "client": case.clients}
    for role, count in counts.items():
        for number in range(count):
            authority.add(Identity(role, number), [], days=1)


def on_our_wire(case: Case, folder: Path) -> list[float]:
    """Run a case with this process as the cloud, and print each kind's peak memory."""
    certify(case, folder)
    with ExitStack() as stack:
        processes: dict[str, list[subprocess.Popen[str]]] = {"edge": [], "clients": []}

        def start(kind: str, *arguments: object) -> subprocess.Popen[str]:
            command = [sys.executable, __file__, kind, str(folder), *map(str, arguments)]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            processes[kind].append(stack.enter_context(process))
            stack.callback(process.kill)
            return process

        each = case.clients // case.edges
        with listen(0, Identity("cloud"), load_credentials(folder, "cloud")) as grid:
            edges = [start("edge", grid.port, number, each) for number in range(case.edges)]
            for number, edge in enumerate(edges):
                port = int(edge.stdout.readline() if edge.stdout else "")
                for first in range(number * each, (number + 1) * each, case.clients_per_process):
                    start("clients", port, first, case.clients_per_process)
            seconds = time_rounds(grid, case, topology_of(case))
        peaks = {"cloud": megabytes(resource.getrusage(resource.RUSAGE_SELF))}
        peaks |= {kind: max(map(peak_at_exit, group)) for kind, group in processes.items()}
    click.echo(f"Peak MB of a process: {', '.join(f'{k} {v:,.0f}' for k, v in peaks.items())}")
    traffic = (grid.bytes_sent + grid.bytes_received) / case.rounds / 1e6
    click.echo(f"MB through the cloud in a round: {traffic:,.2f}")
    return seconds


def on_a_superlink(case: Case, folder: Path) -> list[float]:
    """Run a case through ``flwr run``, with the edges as groups inside the ServerApp."""
    (app := folder / "no-op").mkdir()
    components = {"serverapp": "no_op_server:app", "clientapp": "no_op_client:app"}
    config = {"rounds": case.rounds, "out": str(folder / "seconds.txt")}
    flower = {"publisher": "fedflower", "components": components, "config": config}
    project = {"project": {"name": "no-op", "version": "1.0.0"}, "tool": {"flwr": {"app": flower}}}
    (app / "pyproject.toml").write_text(tomli_w.dumps(project))
    (app / "no_op_client.py").write_text(CLIENT_APP)
    (app / "no_op_server.py").write_text(SERVER_APP)
    (app / "wire.py").write_text(Path(__file__).read_text())
    command = [sys.executable, str(EXAMPLE), "--app", str(app), "--nodes", str(case.clients)]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise click.ClickException(done.stdout)
    click.echo(done.stdout.splitlines()[-1])
    return [float(each) for each in (folder / "seconds.txt").read_text().split()]


def peak_at_exit(process: subprocess.Popen[str]) -> float:
    """Wait for a process to end well, and return its peak memory in MB."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise click.ClickException(f"{process.args!r} exited with {process.returncode}.")
    return megabytes(usage)


def megabytes(usage: resource.struct_rusage) -> float:
    """Return the peak of resident memory, which macOS counts in bytes and Linux in KiB."""
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


@click.group(help=__doc__)
def main() -> None:
    """Run one case, or one of its processes."""
    logging.getLogger("flwr").setLevel(logging.WARNING)


@click.command()
@click.option(
    "--rounds", "count", type=click.IntRange(1), help="In place of the case's own number."
)
@click.pass_context
def measure(context: click.Context, /, count: int | None) -> None:
    """Run this case."""
    name = str(context.info_name)
    case = CASES[name]._replace(rounds=count or CASES[name].rounds)
    with tempfile.TemporaryDirectory() as folder:
        seconds = (on_a_superlink if name == "superlink" else on_our_wire)(case, Path(folder))
    click.echo(
        f"{name}: {len(seconds)} rounds of {case.clients} clients with {case.megabytes:g} MB: "
        f"median {statistics.median(seconds):.3f} s, from {min(seconds):.3f} to {max(seconds):.3f}"
    )


@main.command("edge", hidden=True)
@click.argument("folder")
@click.argument("parent")
@click.argument("number", type=int)
@click.argument("clients", type=int)
def be_an_edge(folder: str, parent: str, number: int, clients: int) -> None:
    """Print a port, and join the cloud once the clients have joined there."""
    own = load_credentials(folder, "edge", number)
    with listen(0, own.identity, own) as grid:
        click.echo(grid.port)
        tier.wait_for_nodes(grid, lambda present: len(present) >= clients, PATIENCE)
        edge = tier.EdgeServer(tier.EdgeOptions())

        def answer(message: Message) -> Message:
            return edge.answer(grid, message)[0]

        serve(parent, own.identity, own, answer, patience=PATIENCE)


@main.command("clients", hidden=True)
@click.argument("folder")
@click.argument("parent")
@click.argument("first", type=int)
@click.argument("count", type=int)
def be_clients(folder: str, parent: str, first: int, count: int) -> None:
    """Run some clients, each with its own certificate and connection."""

    def be_a_client(number: int) -> None:
        own = load_credentials(folder, "client", number)
        serve(parent, own.identity, own, no_op, patience=PATIENCE)

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(be_a_client, range(first, first + count)))


if __name__ == "__main__":
    for case_name in CASES:
        main.add_command(measure, case_name)
    main()

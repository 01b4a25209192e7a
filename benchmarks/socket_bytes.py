"""Count the bytes at the cloud's socket, while the real commands train on the digits with TLS.

\b
    python benchmarks/socket_bytes.py traffic    with and without edges
    python benchmarks/socket_bytes.py frozen     for a ResNet-18, whole and with only its head
"""  # noqa: D301

import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import click
from wire import CASES, Case, certify


class Meter:
    """A TCP relay to a port on loopback. It counts both directions, with TLS and all."""

    def __init__(self, target: int) -> None:
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        self.reads: list[int] = []
        threading.Thread(target=self._accept, args=[target], daemon=True).start()

    def _accept(self, target: int) -> None:
        while True:
            pair = self._server.accept()[0], socket.create_connection(("127.0.0.1", target))
            for ends in (pair, pair[::-1]):
                threading.Thread(target=self._pass, args=ends, daemon=True).start()

    def _pass(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(2**16):
                self.reads.append(len(data))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


def cloud_bytes(
    case: Case, edge_rounds: int, certs: Path, out: Path, *more: str, real_edges: bool
) -> int:
    """Train with the real commands, and return all bytes that passed the cloud's port."""
    with ExitStack() as stack:
        logs: dict[subprocess.Popen[bytes], Path] = {}

        def start(name: str, flags: str, *more: str) -> subprocess.Popen[bytes]:
            command = [sys.executable, "-um", "fedflower", name.partition("-")[0], *flags.split()]
            command += [*more, "--certs", str(certs / name)]
            with (path := out.with_name(f"{out.name}-{name}.log")).open("wb") as log:
                process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.kill)
            logs[process] = path
            return process

        def pause() -> None:
            for process, log in logs.items():
                if process.poll():
                    raise click.ClickException(f"{log.stem} failed: {log.read_text()}")
            time.sleep(0.1)

        def port_of(process: subprocess.Popen[bytes]) -> int:
            while not (found := re.search(r"istening on port (\d+)", logs[process].read_text())):
                pause()
            return int(found[1])

        settings = f"--clients {case.clients} --edges {case.edges} --rounds {case.rounds}"
        flags = f"--listen 0 {settings} --edge-rounds {edge_rounds} --device cpu --threads 1"
        meter = Meter(port_of(start("cloud", flags, "--out", str(out), *more)))
        parents = [meter.port] * case.edges
        if real_edges:
            flags = f"--parent {meter.port} --listen 0"
            parents = list(map(port_of, [start(f"edge-{k}", flags) for k in range(case.edges)]))
        for k in range(case.clients):
            parent = parents[k * case.edges // case.clients]
            start(f"client-{k}", f"--parent {parent} --device cpu --threads 1")
        while any(process.poll() != 0 for process in logs):
            pause()
    return sum(meter.reads)


@click.group(help=__doc__)
def main() -> None:
    """Run one case."""


@main.command()
def traffic() -> None:
    """Count the bytes of whole runs at the cloud's socket."""
    case, edge_rounds = CASES["no-op"]._replace(rounds=3), 3
    with tempfile.TemporaryDirectory() as name:
        certify(case, certs := Path(name, "certs"))
        tiers, flat = Path(name, "tiers"), Path(name, "flat")
        few = cloud_bytes(case, edge_rounds, certs, tiers, real_edges=True)
        many = cloud_bytes(case, edge_rounds, certs, flat, real_edges=False)
        same = len({(run / "model.safetensors").read_bytes() for run in (tiers, flat)}) == 1
    click.echo(
        f"traffic: {case.rounds} rounds of {edge_rounds} edge rounds, {case.clients} clients: "
        f"{few:,} bytes through {case.edges} edges and {many:,} without, a ratio of "
        f"{many / few:.2f}, where clients x edge rounds / edges is "
        f"{case.clients * edge_rounds / case.edges:g}. The models {'agree' if same else 'DIFFER'}."
    )


@main.command()
def frozen() -> None:
    """Count the bytes at the cloud's socket for a ResNet-18, all of it trained or only its head."""
    case, sent = CASES["no-op"]._replace(rounds=2, clients=2, edges=1), {}
    flags = "--model timm,name=resnet18,weights=none --image-size 32 --method supervised"
    flags += " --local-steps 1 --report no --trainable"
    with tempfile.TemporaryDirectory() as name:
        certify(case, certs := Path(name, "certs"))
        for part in ("all", "head"):
            out = Path(name, part)
            sent[part] = cloud_bytes(case, 1, certs, out, *flags.split(), part, real_edges=True)
    click.echo(
        f"frozen: {case.rounds} rounds through one edge: {sent['all']:,} bytes for the whole model "
        f"and {sent['head']:,} for its head, which is {sent['head'] / sent['all']:.2%}"
    )


if __name__ == "__main__":
    main()

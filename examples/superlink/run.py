"""Run a Flower app on Flower's SuperLink and SuperNodes, with TLS and node authentication.

\b
    python examples/superlink/run.py
    python examples/superlink/run.py --nodes 4 --config run.toml
    python examples/superlink/run.py --app DIR --config run.toml

Everything runs on loopback, with new keys and its own FLWR_HOME, and is stopped at the end.
Each command is printed as it starts, to copy for a real deployment. The app is this checkout
unless --app names another. The exit code is 1 if the run failed.
"""  # noqa: D301

import json
import os
import shlex
import signal
import socket
import subprocess
import sysconfig
import tempfile
import time
import tomllib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click
import tomli_w
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import ec

from fedflower.engines.grpc.authority import Authority
from fedflower.engines.grpc.identity import Identity

CHECKOUT = Path(__file__).resolve().parents[2]
TINY = {"dataset": "digits", "rounds": 1, "edge-rounds": 1, "local-steps": 2, "device": "cpu"}
HOST, CONNECTION = "127.0.0.1", "example"
NODES_SPEAK_GRPC = version("flwr").startswith("1.39.")  # later ones speak HTTPS
START_SECONDS, STOP_SECONDS, LOG_LINES = 300, 10, 20

Word = str | int | Path


class Machine:
    """Starts Flower's programs with a home of their own, and ends all that they start."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self._daemons: dict[Path, subprocess.Popen[bytes]] = {}
        self._environment = os.environ | {
            "FLWR_HOME": str(home),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            # Or the SuperLink would install torch afresh for each run.
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
            "PYTHONUNBUFFERED": "1",
            **dict.fromkeys(["no_proxy", "NO_PROXY", "no_grpc_proxy"], f"{HOST},localhost"),
        }

    def start(self, name: str, *command: Word) -> None:
        """Start a program that keeps running, and log its output under ``name``."""
        path = self.home / f"{name}.log"
        with path.open("wb") as log:
            self._daemons[path] = self._open(
                command, stdout=log, stderr=log, start_new_session=True
            )

    def call(self, *command: Word) -> None:
        """Run a program that should succeed, and show its output."""
        if self._wait(self._open(command)):
            raise click.ClickException(f"{command[0]} {command[1]} failed.")

    def flwr(self, *arguments: Word, show: bool = True) -> Any:
        """Return the answer of a ``flwr`` command. Its exit code does not tell a failure."""
        with tempfile.TemporaryFile("w+") as output:
            command = ("flwr", *arguments, CONNECTION, "--format", "json")
            self._wait(self._open(command, show, stdout=output))
            output.seek(0)
            text = output.read()
        with suppress(ValueError):
            if (answer := json.loads(text)).get("success"):
                return answer
        raise click.ClickException(f"flwr {arguments[0]} failed: {text}")

    def wait_until(self, what: str, condition: Callable[[], object]) -> None:
        """Wait for a step of the start."""
        end = time.monotonic() + START_SECONDS
        while not condition():
            self._require_daemons()
            if time.monotonic() > end:
                raise click.ClickException(f"Waited {START_SECONDS} s in vain for {what}.")
            time.sleep(0.2)

    def close(self) -> None:
        """Stop the daemons, nodes first, and then any helper that they have detached."""
        groups = process_groups({daemon.pid for daemon in self._daemons.values()})
        daemons = list(self._daemons.values())
        try:
            for together in (daemons[1:], daemons[:1]):
                for daemon in together:
                    daemon.terminate()
                end = time.monotonic() + STOP_SECONDS
                while any(each.poll() is None for each in together) and time.monotonic() < end:
                    time.sleep(0.05)
        finally:
            for group in groups:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(group, signal.SIGKILL)
            for daemon in daemons:
                daemon.wait()

    def _open(
        self, command: Sequence[Word], show: bool = True, **options: Any
    ) -> subprocess.Popen[bytes]:
        words = [str(word) for word in command]
        if show:
            click.echo(f"$ {shlex.join(words)}")
        return subprocess.Popen(words, env=self._environment, stdin=subprocess.DEVNULL, **options)

    def _wait(self, process: subprocess.Popen[bytes]) -> int:
        try:
            while process.poll() is None:
                self._require_daemons()
                time.sleep(0.05)
        finally:
            process.kill()
        return process.wait()

    def _require_daemons(self) -> None:
        for log, daemon in self._daemons.items():
            if daemon.poll() is not None:
                last = "\n".join(log.read_text(errors="replace").splitlines()[-LOG_LINES:])
                raise click.ClickException(f"{log.stem} exited with {daemon.returncode}:\n{last}")


def process_groups(leaders: set[int]) -> set[int]:
    """Return the groups of these leaders and of all their descendants."""
    table = subprocess.check_output(["ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "pgid="])
    rows = [[int(field) for field in line.split()] for line in table.splitlines()]
    family = set(leaders)
    while children := {pid for pid, parent, _ in rows if parent in family} - family:
        family |= children
    return leaders | {group for pid, _, group in rows if pid in family}


def free_ports(count: int) -> list[int]:
    """Return different ports that are free now."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def is_listening(port: int) -> bool:
    """Return whether a port on loopback accepts connections."""
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def make_node_key(path: Path) -> None:
    """Write a key and its ``.pub``, as ``ssh-keygen -t ecdsa -b 384`` would."""
    key = ec.generate_private_key(ec.SECP384R1())
    path.touch(0o600, exist_ok=False)
    path.write_bytes(
        key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.OpenSSH, forms.NoEncryption())
    )
    public = key.public_key().public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH)
    path.with_suffix(".pub").write_bytes(public)


def start_federation(machine: Machine, node_configs: Sequence[str]) -> None:
    """Start the SuperLink, register and start each SuperNode, and wait until all are online."""
    # What `fedflower certs` does. Any CA, and a certificate for the SuperLink's host, would do.
    Authority(machine.home / "certs").add(Identity("cloud"), [HOST], days=30)
    tls = machine.home / "certs" / "cloud"
    port, grpc_port, *node_ports = free_ports(2 + len(node_configs))
    fleet = f"{HOST}:{grpc_port if NODES_SPEAK_GRPC else port}"
    connection = {"address": f"{HOST}:{port}", "root-certificates": str(tls / "ca.crt")}
    (machine.home / "config.toml").write_text(
        tomli_w.dumps({"superlink": {"default": CONNECTION, CONNECTION: connection}})
    )
    machine.start(
        "superlink",
        *("flower-superlink", "--host", HOST, "--port", port, "--enable-supernode-auth"),
        *("--ssl-ca-certfile", tls / "ca.crt", "--ssl-certfile", tls / "node.crt"),
        *("--ssl-keyfile", tls / "node.key"),
        *(("--fleet-api-address", fleet) if NODES_SPEAK_GRPC else ()),
    )
    machine.wait_until("the SuperLink", lambda: is_listening(port))
    for number, (config, node_port) in enumerate(zip(node_configs, node_ports, strict=True)):
        make_node_key(key := machine.home / f"node-{number}")
        machine.flwr("supernode", "register", key.with_suffix(".pub"))
        machine.start(
            f"supernode-{number}",
            *("flower-supernode", "--superlink", fleet, "--root-certificates", tls / "ca.crt"),
            *("--auth-supernode-private-key", key, "--host", HOST, "--port", node_port),
            *("--node-config", config),
        )

    def all_online() -> bool:
        nodes = machine.flwr("supernode", "list", show=False)["nodes"]
        return all(node["status"] == "online" for node in nodes)

    machine.wait_until("the SuperNodes", all_online)


def run_app(machine: Machine, app: Path, run_config: dict[str, Any]) -> None:
    """Run the app, show its log, and raise unless it completes."""
    # From a file, since flwr's own parser of KEY=VALUE loses some keys and values.
    (path := machine.home / "run.toml").write_text(tomli_w.dumps(run_config))
    run_id = machine.flwr("run", *(("--run-config", path) if run_config else ()), app)["run-id"]
    machine.call("flwr", "log", run_id, CONNECTION, "--stream")
    (run,) = machine.flwr("ls", "--run-id", run_id)["runs"]
    if run["status"] != "finished:completed":
        raise click.ClickException(f"The run is {run['status']}. {run['status-details']}")


def node_config(number: int, edge: int, paths: dict[str, Path | None]) -> str:
    """Return a SuperNode's ``--node-config``."""
    entries = [f"partition-id={number}", f"edge={edge}"]
    for key, path in paths.items():
        if path is not None and "'" in str(path):
            raise click.UsageError(f"Flower cannot pass on a path with an apostrophe: {path}")
        entries += [] if path is None else [f"{key}='{path}'"]
    return " ".join(entries)


PLACE = click.Path(exists=True, resolve_path=True, path_type=Path)


@click.command(help=__doc__)
@click.option("--nodes", type=click.IntRange(1), help="SuperNodes: 2, or one for each --data.")
@click.option("--edges", type=click.IntRange(1), help="Edges, which share the nodes in blocks: 2.")
@click.option("--app", type=PLACE, default=CHECKOUT, help="The folder of a Flower app.")
@click.option("--config", type=click.File("rb"), help="The run-config, as a TOML file.")
@click.option("--data", type=PLACE, multiple=True, help="Own files of the next node; repeat it.")
@click.option("--data-dir", type=PLACE, help="Where the nodes find a named data set.")
def main(
    nodes: int | None,
    edges: int | None,
    app: Path,
    config: Any,
    data: Sequence[Path],
    data_dir: Path | None,
) -> None:
    """Start a federation, run the app on it, and stop it."""
    try:
        given = tomllib.load(config) if config else None
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--config") from None
    nodes = nodes or max(len(data), 2)
    edges = edges or min(nodes, 2)
    if edges > nodes or len(data) > nodes:
        raise click.UsageError("Each edge needs a node, and so does each --data.")
    run_config: dict[str, Any] = given or {}
    if app == CHECKOUT:
        run_config = {"clients": nodes, "edges": edges} | (TINY if given is None else given)
    own = [*data, *[None] * (nodes - len(data))]
    node_configs = [
        node_config(k, k * edges // nodes, {"data": own[k], "data-dir": data_dir})
        for k in range(nodes)
    ]
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as home, closing(Machine(Path(home))) as machine:
        start_federation(machine, node_configs)
        run_app(machine, app, run_config)
    click.echo(f"The run completed on Flower {version('flwr')}.")


if __name__ == "__main__":
    main()

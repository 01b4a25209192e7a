"""A deployment of real processes with TLS, which a test can stop and start."""

import json
import shlex
import subprocess
from pathlib import Path

from fedflower.cli.main import main
from tests.helpers import BIN, wait_for
from tests.ports import free_port


class Fleet:
    """Each node's output goes to NAME.log."""

    def __init__(self, edges, clients):
        main(["certs", "certs", f"--edges={edges}", f"--clients={clients}"])
        self.port, self.ports = free_port(), [free_port() for _ in range(edges)]
        self.running, self._commands = {}, {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.running.values():
            process.kill()
            process.wait()

    def cloud(self, flags):
        self.start("cloud", f"cloud --listen {self.port} --out a {flags}")

    def edge(self, k, flags="--min-group 1"):
        self.start(f"edge-{k}", f"edge --parent {self.port} --listen {self.ports[k]} {flags}")

    def client(self, k, edges, flags=""):
        parents = " ".join(f"--parent {self.ports[edge]}" for edge in edges)
        self.start(f"client-{k}", f"client {parents} {flags}")

    def start(self, name, command=None):
        command = self._commands[name] = command or self._commands[name]
        with Path(f"{name}.log").open("w") as log:
            words = [BIN / "fedflower", *shlex.split(command), f"--certs=certs/{name}"]
            self.running[name] = subprocess.Popen(words, stdout=log, stderr=log)

    def kill(self, name):
        self.running[name].kill()
        self.running.pop(name).wait()

    def log(self, name="cloud"):
        return Path(f"{name}.log").read_text()

    def until(self, condition):
        try:
            wait_for(condition, self.running["cloud"], 90)
        except (AssertionError, OSError):
            raise AssertionError({name: self.log(name)[-1500:] for name in self.running}) from None

    def hears(self, words, name="cloud"):
        self.until(lambda: words in self.log(name))

    def shows(self, node, **fields):
        """Wait for a node's entry in the status, which is written only once a second."""
        self.until(lambda: fields.items() <= self.status().get("nodes", {}).get(node, {}).items())

    def exit_code(self, name):
        return self.running.pop(name).wait(90)

    def require_a_good_end(self):
        codes = {name: process.wait(180) for name, process in self.running.items()}
        assert set(codes.values()) == {0}, {name: self.log(name)[-1500:] for name in codes}

    def status(self):
        done = subprocess.run([BIN / "fedflower", "status", "a", "--json"], capture_output=True)
        return json.loads(done.stdout or "{}")

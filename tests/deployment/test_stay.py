"""Nodes that take part in one run after another."""

import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from fedflower import InputError, RunError, api
from fedflower.cli.client import client
from fedflower.cli.edge import edge
from fedflower.client import deployed
from fedflower.deployment import staying
from fedflower.engines.grpc import dialler
from fedflower.engines.grpc.certificates import load_credentials
from fedflower.engines.grpc.node import Refusal
from fedflower.runs.deployment import Deployment
from tests.cli.test_certs import run as certs
from tests.deployment.test_site_classes import GIVEN, files
from tests.deployment.threads import LIGHT
from tests.engines.grpc.peers import in_thread, until
from tests.helpers import model_bytes
from tests.ports import free_port

FAIL = """
class Fail:
    def on_round_end(self, run, metrics):
        raise OSError("the disk is on fire")
"""


@pytest.fixture
def enough(monkeypatch):
    """Shorten the pauses. Once this is set, a node ends at its next one."""

    def sleep(_):
        if is_enough.wait(0.2):
            raise TimeoutError

    is_enough = threading.Event()
    monkeypatch.setattr(staying, "time", SimpleNamespace(sleep=sleep))
    yield is_enough
    is_enough.set()


def start(command, line):
    return in_thread(command, line.split(), standalone_mode=False)


def test_nodes_outlast_a_failed_run_a_week_without_a_cloud_and_a_refusal(
    enough, monkeypatch, capsys
):
    def cloud(**more):
        given = LIGHT | GIVEN | {"clients": 1, "dataset": office} | more
        return in_thread(api.deploy, given, None, str(port), "c/cloud", quiet=True)

    certs("c --edges 1 --clients 1")
    port, below, office = free_port(), free_port(), files("office", "apple", "pear")
    site = files("a", "apple", "unlabeled")
    nodes = [
        start(edge, f"--parent {port} --listen {below} --certs c/edge-0 --min-group 1 --stay"),
        start(client, f"--parent {below} --data {site} --certs c/client-0 --stay"),
    ]
    Path("fail.py").write_text(FAIL)
    with pytest.raises(RunError, match="on fire"):
        cloud(callbacks="fail.py:Fail").result(60)
    clock = Mock(side_effect=lambda: time.monotonic() + clock.call_count * 7 * 86400)
    monkeypatch.setattr(dialler, "time", SimpleNamespace(monotonic=clock))
    until(lambda: clock.call_count > 3)
    monkeypatch.setattr(dialler, "time", time)
    assert not any(node.done() for node in nodes)
    first = cloud().result(60)
    until(lambda: not deployed._loaders)
    assert capsys.readouterr().out.count("Read 10 images") == 2

    Path(site, "apple/new.png").write_text("half copied")
    waiting = cloud(out="second")
    until(lambda: "sitting out" in capsys.readouterr().out)
    Path(site, "apple/new.png").unlink()
    assert model_bytes(waiting.result(60).path) == model_bytes(first.path)

    files("a", "apple", "unlabeled", "pear")
    until(lambda: not deployed._loaders)
    last = cloud()
    until(lambda: deployed._loaders)
    enough.set()
    assert Deployment.load(last.result(60).path).members[0].size == 15
    assert all(isinstance(node.exception(30), TimeoutError) for node in nodes)


def test_a_renewed_certificate_is_taken_up_and_a_revoked_one_ends_the_node(enough):
    certs("c --clients 1")
    seen, said = [], []

    def take_part(credentials):
        seen.append(credentials.certificate)
        if len(seen) == 1:
            certs("c --renew client-0")
        elif len(seen) < 4:
            raise Refusal("no")
        else:
            raise dialler.RefusedError(f"refused: {staying.REVOKED}")

    with pytest.raises(InputError, match="revoked"):
        staying.stay(take_part, load_credentials("c", "client", 0), said.append)
    assert seen[0] != seen[1] == Path("c/client-0/node.crt").read_bytes()
    assert [line.split()[0] for line in said] == ["The", "Warning:"]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [("--parent 1 --patience 5", "leave out --patience"), ("--parent a:b", "not an address")],
)
def test_wrong_flags_end_a_staying_node_at_once(flags, reason):
    with pytest.raises(InputError, match=reason):
        start(client, f"{flags} --insecure --client-id 0 --stay").result(30)

import errno
import itertools
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import pytest
from click.testing import CliRunner
from cryptography import x509

from fedflower import InputError
from fedflower.cli.certs import certs
from fedflower.core import files
from fedflower.engines.grpc.authority import Authority
from fedflower.engines.grpc.certificates import load_credentials
from fedflower.engines.grpc.grid import listen
from fedflower.engines.grpc.identity import Identity
from tests.engines.grpc.peers import start_node, until
from tests.helpers import python


def run(line):
    result = CliRunner().invoke(certs, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def contents():
    found = (path for path in Path("c").rglob("*") if path.is_file() and path.name != files.LOCK)
    return {str(path): path.read_bytes() for path in found}


def certificate(node):
    return x509.load_pem_x509_certificate(Path("c", node, "node.crt").read_bytes())


def days_left(node):
    return round(
        (certificate(node).not_valid_after_utc - datetime.now(UTC)).total_seconds() / 86400
    )


def hosts(node):
    names = certificate(node).extensions.get_extension_for_class(x509.SubjectAlternativeName)
    return {str(name.value) for name in names.value}


def test_each_node_gets_a_folder_and_keys_are_private_whatever_the_umask():
    previous = os.umask(0)
    try:
        assert "Added cloud, edge-0, client-0, client-1" in run("c --edges 1 --clients 2 --days 7")
    finally:
        os.umask(previous)
    nodes = ("cloud", "edge-0", "client-0", "client-1")
    own = {f"c/{node}/{name}" for node in nodes for name in ("ca.crt", "node.crt", "node.key")}
    assert set(contents()) == {"c/ca.crt", "c/ca.key", *own}
    assert {stat.S_IMODE(key.stat().st_mode) for key in Path("c").rglob("*.key")} == {0o600}
    assert str(load_credentials("c/client-1", "client", None).identity) == "client-1"
    assert days_left("edge-0") == 7


def test_a_second_run_only_adds():
    run("c --clients 1")
    before = contents()
    shown = run("c --clients 2 --host a.example")
    assert "Added client-1 " in shown
    assert "Kept cloud, client-0. --host applies to them only with --renew." in shown
    assert before.items() < contents().items()
    assert load_credentials("c", "client", 1).authority == before["c/ca.crt"]


def test_renewal_replaces_only_the_certificate_and_keeps_the_hosts():
    run("c --edges 1 --clients 1 --days 1 --host A.example --host 192.0.2.1")
    before, names = contents(), hosts("edge-0")
    run("c --renew edge-0")
    assert [path for path, now in contents().items() if now != before[path]] == [
        "c/edge-0/node.crt"
    ]
    assert (days_left("edge-0"), hosts("edge-0")) == (365, names)
    assert {"a.example", "192.0.2.1", "localhost"} < names
    assert str(load_credentials("c", "edge", 0).identity) == "edge-0"
    Path("c/client-0/node.key").unlink()  # it has gone to its machine
    run("c --renew all --host b.example --days 2")
    assert hosts("cloud") & {"a.example", "b.example"} == {"b.example"}
    assert days_left("client-0") == 2


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("c --host a.example:80", "without a port"),
        ("c --host x.parent-of-edge.fedflower.invalid", "give a host name"),
        ("c --host *.example", "give a host name"),
        ("c --renew client-5", "give 'all' or one of cloud, client-0"),
        ("c/new --renew all", "has no ca.key"),
        ("c/cloud --clients 2", "no ca.key to sign more"),
        ("c/ca.crt", "Cannot write certificates"),
    ],
)
def test_bad_input_changes_nothing(line, reason):
    run("c --clients 1")
    before = contents()
    with pytest.raises(InputError, match=reason):
        run(line)
    assert contents() == before


def test_a_certificate_from_another_ca_is_not_renewed():
    run("c")
    run("other")
    Path("other/cloud/node.crt").replace("c/cloud/node.crt")
    with pytest.raises(InputError, match="not a certificate that this CA gave to cloud"):
        run("c --renew cloud")


@pytest.mark.parametrize("line", ["--clients 1", "--revoke client-0", "--renew client-1"])
def test_a_command_can_be_repeated_whichever_write_met_a_full_disk(line, monkeypatch):
    for failing in itertools.count():
        folder, writes = f"c{failing}", itertools.count()
        if "--clients" not in line:
            run(f"{folder} --clients 2"), run(f"{folder} --revoke client-1")

        def fsync(_, failing=failing, writes=writes):
            if next(writes) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", fsync)
        result = CliRunner().invoke(certs, [folder, *line.split()])
        monkeypatch.setattr(os, "fsync", lambda _: None)
        if result.exit_code == 0:
            break
        assert "No space left" in str(result.exception)
        run(f"{folder} {line}")
        authority = Authority(Path(folder))
        for node in authority.nodes():
            assert load_credentials(folder, node.role, node.number).identity == node
        revoked = [node.number for node in authority.nodes() if authority.is_revoked(node)]
        assert revoked == {"--clients": [], "--revoke": [0, 1], "--renew": []}[line.split()[0]]
    assert failing >= 2


def test_commands_at_the_same_time_make_one_ca_and_lose_no_revocation():
    def at_once(lines):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda line: certs(line.split(), standalone_mode=False), lines))

    at_once(["c --clients 8"] * 8)
    assert len({load_credentials("c", "client", k).authority for k in range(8)}) == 1
    at_once(f"c --revoke client-{k}" for k in range(8))
    assert len(x509.load_pem_x509_crl(Path("c/cloud/revoked.crl").read_bytes())) == 8


def test_a_node_its_parent_and_the_command_warn_before_a_certificate_expires():
    assert "Warning" not in run("c --days 2")
    client, cloud, at_client, at_cloud = Identity("client", 0), Identity("cloud"), [], []
    Authority(Path("c")).add(client, [], days=0.005)
    assert "Warning: expired or expiring soon: client-0." in run("c")
    with listen(0, cloud, load_credentials("c", "cloud"), say=at_cloud.append) as grid:
        own = load_credentials("c", "client", 0)
        start_node(grid.port, credentials=own, say=at_client.append)
        until(lambda: len(at_client) == len(at_cloud) == 2)
    for said in (at_client, at_cloud):
        assert any(line.endswith("fedflower certs DIR --renew client-0") for line in said)
    assert "Warning" not in run("c --renew client-0")


def test_the_command_loads_without_cryptography_or_grpc():
    code = "import sys, fedflower.cli.certs; print({'cryptography', 'grpc'} & set(sys.modules))"
    assert python(code) == "set()\n"

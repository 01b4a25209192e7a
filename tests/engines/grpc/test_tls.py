"""Certificates: the check before dialling, and what each side of the handshake refuses."""

import shutil
from contextlib import contextmanager, suppress
from datetime import timedelta

import grpc
import pytest

from fedflower import InputError
from fedflower.engines.grpc import authority
from fedflower.engines.grpc.addresses import Address
from fedflower.engines.grpc.certificates import Credentials, load_credentials
from fedflower.engines.grpc.grid import listen
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.grpc.listener import Listener
from fedflower.engines.grpc.loop import submit
from fedflower.engines.grpc.protocol import WELCOME
from tests.engines.grpc.peers import (
    CLIENT,
    CLOUD,
    EDGE,
    OTHER,
    SECONDS,
    Relay,
    ask,
    joined,
    raw_node,
    start_node,
    until,
)
from tests.ports import reserved_port

A_MINUTE_AGO = -1 / 1440


def shown(trusted, issuer, node):
    return trusted.pem(node, "ca.crt"), issuer.pem(node, "node.key"), issuer.pem(node, "node.crt")


@contextmanager
def posing_as_cloud(issuer, node):
    """Yield the port of a parent that skips the check of its own certificate."""
    pems = (issuer.pem(node, name) for name in ("ca.crt", "node.crt", "node.key"))
    events = []
    listener = Listener(CLOUD, Credentials(CLOUD, *pems), lambda node: None, events.append)
    try:
        yield submit(listener.start(Address.parse(0))).result()
    finally:
        submit(listener.stop()).result()
    assert events == []


def test_a_nodes_own_folder_fixes_its_id(ours):
    own = load_credentials(ours.folder / "client-1", "client", None)
    assert own == ours[OTHER]
    assert own.identity == OTHER
    assert load_credentials(ours.folder, "cloud", None).identity == CLOUD
    assert "PRIVATE" not in repr(own)


@pytest.mark.parametrize(
    ("folder", "role", "number", "reason"),
    [
        ("ours/client-0", "edge", None, "is for client-0, not for the role edge"),
        ("ours/edge-0", "cloud", None, "is for edge-0, not for the role cloud"),
        ("ours/client-0", "client", 1, "is for client-0, not for client-1"),
        ("ours", "client", None, "Give the client's id"),
        ("ours", "client", 9, "has nothing for client-9"),
        (".", "client", 0, "has no node.crt"),
        ("nowhere", "client", 0, "No such file"),
    ],
)
def test_the_wrong_folder_is_refused(ours, folder, role, number, reason):
    with pytest.raises(InputError, match=reason):
        load_credentials(folder, role, number)


@pytest.mark.parametrize(
    ("source", "target", "reason"),
    [
        ("theirs/client-0/node.crt", "node.crt", "was not issued by the CA"),
        ("theirs/ca.crt", "ca.crt", "was not issued by the CA"),
        ("ours/client-1/node.key", "node.key", "is not the key of"),
        ("ours/ca.crt", "node.key", "is not an unencrypted key"),
        ("ours/ca.key", "node.crt", "is not a certificate"),
    ],
)
def test_the_wrong_file_is_refused(ours, theirs, source, target, reason):
    shutil.copy(source, f"ours/client-0/{target}")
    with pytest.raises(InputError, match=reason):
        ours[CLIENT]


def test_a_certificate_out_of_date_is_refused(ours, monkeypatch):
    ours.renew(CLIENT, [], A_MINUTE_AGO)
    with pytest.raises(InputError, match=r"expired on .* --renew client-0"):
        ours[CLIENT]
    monkeypatch.setattr(authority, "CLOCK_SLACK", timedelta(hours=-1))
    ours.renew(CLIENT, [], 1)
    with pytest.raises(InputError, match="is not valid until"):
        ours[CLIENT]


def test_credentials_serve_only_their_holder(ours):
    with pytest.raises(InputError, match="that of edge-0, not of cloud"):
        listen(0, CLOUD, ours[EDGE]).__enter__()
    with reserved_port() as port, pytest.raises(InputError, match="of client-1, not of client-0"):
        start_node(port, CLIENT, credentials=ours[OTHER]).result(SECONDS)


def test_the_server_refuses_untrusted_expired_and_missing_certificates(ours, theirs):
    ours.renew(OTHER, [], A_MINUTE_AGO)
    refused = {
        "client-0": shown(ours, theirs, CLIENT),
        "client-1": shown(ours, ours, OTHER),
        "client-2": (ours.pem(CLIENT, "ca.crt"),),
        "cloud": shown(ours, ours, CLOUD),
    }
    events = []
    with listen(0, CLOUD, ours[CLOUD], say=events.append) as grid:
        for name, tls in refused.items():
            with raw_node(grid.port, name, tls=tls) as (_, frames), pytest.raises(grpc.RpcError):
                next(frames)
        assert events == []
        with raw_node(grid.port, tls=shown(ours, ours, CLIENT)) as (_, frames):
            assert next(frames) == WELCOME


@pytest.mark.parametrize(
    ("parent", "holder", "claim", "reason"),
    [
        (CLOUD, CLIENT, OTHER, "calls itself client-1, but its certificate is that of client-0"),
        (CLOUD, CLIENT, EDGE, "calls itself edge-0, but its certificate is that of client-0"),
        (EDGE, Identity("edge", 1), CLIENT, "its certificate is that of edge-1"),
        (EDGE, Identity("edge", 1), Identity("edge", 1), "edge-0 cannot be the parent of edge-1"),
    ],
)
def test_the_server_takes_name_and_role_from_the_certificate(ours, parent, holder, claim, reason):
    with (
        listen(0, parent, ours[parent]) as grid,
        raw_node(grid.port, str(claim), tls=shown(ours, ours, holder)) as (_, frames),
        pytest.raises(grpc.RpcError, match=reason),
    ):
        next(frames)


@pytest.mark.parametrize(
    ("holder", "node", "reason"),
    [
        (Identity("edge", 1), EDGE, "that of edge-1, which cannot be edge-0's parent"),
        (OTHER, CLIENT, "not a parent's"),
        (OTHER, EDGE, "not a parent's"),
    ],
)
def test_a_node_refuses_a_parent_of_the_wrong_role(ours, holder, node, reason, capfd):
    with posing_as_cloud(ours, holder) as port, pytest.raises(InputError, match=reason):
        start_node(port, node, credentials=ours[node]).result(SECONDS)
    assert "ssl_transport_security" not in capfd.readouterr().err  # gRPC's own log is off


def test_a_node_refuses_an_untrusted_or_expired_parent(ours, theirs):
    ours.renew(CLOUD, [], A_MINUTE_AGO)
    for issuer, reason in ((theirs, "unable to get local issuer"), (ours, "has expired")):
        with posing_as_cloud(issuer, CLOUD) as port, pytest.raises(InputError, match=reason):
            start_node(port, credentials=ours[CLIENT]).result(SECONDS)


def test_a_stranger_at_a_known_address_does_not_end_the_node(ours, theirs):
    events = []
    with reserved_port() as port:
        node = start_node(port, credentials=ours[CLIENT], say=events.append)
        with suppress(KeyboardInterrupt), listen(port, CLOUD, ours[CLOUD]):
            until(lambda: any("Joined" in event for event in events))
            raise KeyboardInterrupt
        with listen(port, CLOUD, theirs[CLOUD]):
            until(lambda: "another CA" in events[-1])
        with listen(port, CLOUD, ours[CLOUD]) as grid:
            joined(grid, CLIENT)
    assert node.result(SECONDS) is None


def test_hosts_limit_where_a_parent_may_be_dialled(ours, monkeypatch):
    monkeypatch.setattr(authority, "LOCAL_HOSTS", ())
    ours.renew(CLOUD, ["localhost"], 1)
    with listen(0, CLOUD, ours[CLOUD]) as grid:
        with pytest.raises(InputError, match=r"not for the host 127\.0\.0\.1"):
            start_node(grid.port, credentials=ours[CLIENT]).result(SECONDS)
        start_node(f"localhost:{grid.port}", credentials=ours[CLIENT])
        joined(grid, CLIENT)


def test_tls_on_one_side_only_is_explained(ours):
    with listen(0, CLOUD, ours[CLOUD]) as grid, pytest.raises(InputError, match="it uses TLS"):
        start_node(grid.port).result(SECONDS)
    with listen(0, CLOUD, None) as grid, pytest.raises(InputError, match="does not use TLS"):
        start_node(grid.port, credentials=ours[CLIENT]).result(SECONDS)


@pytest.mark.parametrize("tls", [True, False])
def test_only_plain_text_can_be_read_on_the_wire(ours, tls):
    with listen(0, CLOUD, ours[CLOUD] if tls else None) as grid, Relay(grid.port) as relay:
        node = start_node(relay.port, credentials=ours[CLIENT] if tls else None)
        joined(grid, CLIENT)
        assert ask(grid, CLIENT, text="a secret").content["config"]["text"] == "a secret"
        assert (b"a secret" in relay.seen) != tls
        grid.dismiss(CLIENT.node_id, "done")
        assert node.exception(SECONDS)

"""Peers that are lost, frozen or break the protocol."""

import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import grpc
import pytest

from fedflower import RunError
from fedflower.engines.grpc import codec, protocol
from fedflower.engines.grpc.codec import HEAD, Packet
from fedflower.engines.grpc.grid import listen
from fedflower.engines.grpc.protocol import BEGIN, MORE, READY, WELCOME
from tests.engines.grpc.peers import (
    CLIENT,
    CLOUD,
    EDGE,
    OTHER,
    SECONDS,
    Relay,
    ask,
    echo,
    frames_of,
    joined,
    message_to,
    raw_node,
    reply_to,
    start_node,
    until,
)
from tests.ports import reserved_port


def first_request(grid, send, frames, values=4):
    """Take a raw node up to its first request, and return the id and the first frame."""
    assert next(frames) == WELCOME
    send(READY)
    (message_id,) = grid.push_messages([message_to(CLIENT, values)])
    return message_id, next(frames)


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (lambda good: [b""], "malformed frame"),
        (lambda good: [MORE + good], "malformed frame"),
        (lambda good: [good[:-1], good], "malformed frame"),
        (lambda good: [READY], "malformed frame"),
        (lambda good: [protocol.PAUSE], "malformed frame"),
        (lambda good: [good + b"!"], "longer than it had declared"),
        (lambda good: [BEGIN + HEAD.pack(1, 3, 0) + b"\xff" * 3], "malformed message"),
        (lambda good: [BEGIN + HEAD.pack(1, 0, 0)], "malformed message"),
        (lambda good: [BEGIN + HEAD.pack(1, 10, 2**60)], "bytes of arrays"),
        (lambda good: [BEGIN + HEAD.pack(1, 2**60, 0)], "bytes of other records"),
        (lambda good: [BEGIN + HEAD.pack(2, 0, 0)], "nobody had asked for"),
        (lambda good: [good + bytes(protocol.FRAME_BYTES)], "connection was lost"),
    ],
)
def test_a_bad_reply_costs_only_its_sender(bad, reason):
    with listen(0, CLOUD, None) as grid, raw_node(grid.port) as (send, frames):
        start_node(grid.port, OTHER)
        joined(grid, OTHER)
        message_id, good = first_request(grid, send, frames)
        (others,) = grid.push_messages([message_to(OTHER)])
        for frame in bad(good):
            send(frame)
        assert reason in reply_to(grid, message_id).error.reason
        assert reply_to(grid, others).has_content()
        assert grid.get_node_ids() == [OTHER.node_id]


def test_a_second_reply_is_refused_and_a_spoofed_sender_ignored():
    events = []
    with listen(0, CLOUD, None, say=events.append) as grid, raw_node(grid.port) as (send, frames):
        message_id, _ = first_request(grid, send, frames)
        (forged,) = frames_of(echo(message_to(OTHER)))
        send(forged)
        send(forged)
        assert reply_to(grid, message_id).metadata.src_node_id == CLIENT.node_id
        with pytest.raises(grpc.RpcError, match="nobody had asked for"):
            next(frames)
    assert events[-1] == "Cut off client-0: it sent a reply that nobody had asked for"


def test_another_protocol_version_is_refused_in_words():
    with (
        listen(0, CLOUD, None) as grid,
        raw_node(grid.port, version="0") as (_, frames),
        pytest.raises(grpc.RpcError, match="speaks protocol version 0 and cloud speaks 2"),
    ):
        next(frames)


def test_a_node_lost_in_mid_reply_fails_all_its_messages():
    events = []
    with listen(0, CLOUD, None, say=events.append) as grid:
        with raw_node(grid.port) as (send, frames):
            first, good = first_request(grid, send, frames)
            (second,) = grid.push_messages([message_to(CLIENT)])
            send(good[:-1])
            until(lambda: grid.bytes_received >= len(good))
        for message_id in (first, second):
            assert reply_to(grid, message_id).error.reason == "the connection was lost"
    assert events == ["client-0 joined", "client-0 left"]


def test_a_message_abandoned_on_its_way_is_withdrawn(monkeypatch):
    seen, sent, frames = [], [], Packet.frames

    def abandoning(packet, number, size):
        for frame in frames(packet, number, size):
            yield frame
            sent.append(number)
            grid.abandon("1")

    def handle(message):
        seen.append(message.metadata.message_id)
        return echo(message)

    monkeypatch.setattr(codec.Packet, "frames", abandoning)
    with listen(0, CLOUD, None) as grid:
        start_node(grid.port, handle=handle)
        joined(grid, CLIENT)
        grid.push_messages([message_to(CLIENT, 10**6)])
        assert ask(grid, CLIENT).has_content()
    assert (seen, sent.count(1)) == (["2"], 1)


def test_a_node_outlives_its_parent_and_takes_no_work_until_it_is_free():
    seen, release, events = [], threading.Event(), []

    def handle(message):
        seen.append(message.content["config"]["n"])
        release.wait(SECONDS)
        return echo(message)

    with reserved_port() as port:
        node = start_node(port, handle=handle, say=events.append)
        until(lambda: events)
        with suppress(KeyboardInterrupt), listen(port, CLOUD, None) as grid:
            joined(grid, CLIENT)
            grid.push_messages([message_to(CLIENT, n=1)])
            until(lambda: seen)
            raise KeyboardInterrupt
        with listen(port, CLOUD, None) as grid:
            joined(grid, CLIENT)
            assert grid.send_and_receive([message_to(CLIENT, n=2)], timeout=0.05) == []
            release.set()
            assert ask(grid, CLIENT, n=3).content["config"]["n"] == 3
    assert node.result(SECONDS) is None
    assert seen == [1, 3]
    assert events[0].startswith(f"Waiting for the parent at 127.0.0.1:{port}: it cannot be reached")


def test_patience_runs_out():
    with reserved_port() as port, pytest.raises(RunError, match=r"No parent at .* for 0\.1 s"):
        start_node(port, patience=0.1).result(SECONDS)


def test_a_second_process_under_one_name_waits_for_the_first_to_go():
    events = []
    with listen(0, CLOUD, None) as grid:
        with raw_node(grid.port) as (_, frames):
            assert next(frames) == WELCOME
            start_node(grid.port, say=events.append)
            until(lambda: events)
        until(lambda: len(events) == 2)
        assert ask(grid, CLIENT).has_content()
    assert events[0].endswith("another client-0 is still connected")


def test_pings_outlast_long_work_and_notice_a_frozen_peer(monkeypatch):
    monkeypatch.setattr(protocol, "PING_SECONDS", 0.1)
    monkeypatch.setattr(protocol, "PING_TIMEOUT_SECONDS", 1)

    def handle(message):
        time.sleep(message.content["config"]["seconds"])
        return echo(message)

    events = []
    with listen(0, CLOUD, None, say=events.append) as grid, Relay(grid.port) as relay:
        start_node(relay.port, handle=handle)
        joined(grid, CLIENT)
        assert ask(grid, CLIENT, seconds=1.3).has_content()
        relay.freeze()
        assert ask(grid, CLIENT, seconds=0).error.reason == "the connection was lost"
        joined(grid, CLIENT)  # so the node has noticed too
        assert ask(grid, CLIENT, seconds=0).has_content()
    assert events.count("client-0 joined") == 2


def test_a_silent_edge_is_given_up_and_a_silent_parent_left_long_before_the_pings_would(
    monkeypatch,
):
    monkeypatch.setattr(protocol, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(protocol, "SILENCE_SECONDS", 1)
    with (
        listen(0, CLOUD, None) as first,
        listen(0, CLOUD, None) as fallback,
        Relay(first.port) as relay,
    ):
        start_node([relay.port, fallback.port], EDGE)
        joined(first, EDGE)
        time.sleep(1.5)
        assert ask(first, EDGE).has_content()
        relay.freeze()
        began = time.monotonic()
        assert ask(first, EDGE).error.reason == "it fell silent"
        joined(fallback, EDGE)
        assert time.monotonic() - began < 8


def test_a_connected_process_can_fork():
    with listen(0, CLOUD, None) as grid:
        start_node(grid.port)
        joined(grid, CLIENT)
        for _ in range(20):
            # Without preexec_fn there would be a vfork, which runs no fork handlers.
            assert subprocess.run(["true"], preexec_fn=lambda: None).returncode == 0
            assert ask(grid, CLIENT).has_content()


NODE = """
import sys, time
sys.modules["torch"] = None
from fedflower.engines.grpc import grid, identity, node

def handle(message):
    print("working", flush=True)
    time.sleep(100)

try:
    node.serve(sys.argv[1], identity.Identity("client"), None, handle)
except KeyboardInterrupt:
    sys.exit(130)
"""


def test_ctrl_c_stops_a_working_node_quietly():
    with (
        listen(0, CLOUD, None) as grid,
        subprocess.Popen(
            [sys.executable, "-c", NODE, str(grid.port)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
    ):
        try:
            joined(grid, CLIENT)
            (message_id,) = grid.push_messages([message_to(CLIENT)])
            assert process.stdout.readline() == b"working\n"
            process.send_signal(signal.SIGINT)
            assert (process.wait(SECONDS), process.stdout.read()) == (130, b"")
            assert reply_to(grid, message_id).has_error()
        finally:
            process.kill()

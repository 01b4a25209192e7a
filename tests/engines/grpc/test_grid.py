"""Well-behaved parents and nodes."""

import socket
import threading

import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg

from fedflower import InputError
from fedflower.engines.grpc.grid import listen
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.grpc.node import Refusal, serve
from tests.engines.grpc.peers import (
    CLIENT,
    CLOUD,
    EDGE,
    OTHER,
    SECONDS,
    ask,
    echo,
    in_thread,
    joined,
    message_to,
    reply_to,
    start_node,
    until,
)
from tests.ports import reserved_port


def answer(message, arrays, count):
    content = {"arrays": arrays, "metrics": MetricRecord({"num-examples": count})}
    return Message(RecordDict(content), reply_to=message)


def adding(step, count):
    def handle(message):
        (values,) = message.content["arrays"].to_numpy_ndarrays()
        return answer(message, ArrayRecord([values + step]), count)

    return handle


def test_flowers_fedavg_runs_through_two_tiers_with_tls(ours):
    def edge(port):
        with listen(port, EDGE, ours[EDGE]) as own:

            def handle(message):
                joined(own, CLIENT, OTHER)
                result = FedAvg(fraction_evaluate=0).start(own, message.content["arrays"], 2)
                return answer(message, result.arrays, 4)

            serve(grid.port, EDGE, ours[EDGE], handle, patience=SECONDS)

    with reserved_port() as port, listen(0, CLOUD, ours[CLOUD]) as grid:
        nodes = [
            start_node(port, CLIENT, adding(1, count=3), ours[CLIENT]),
            start_node(port, OTHER, adding(5, count=1), ours[OTHER]),
            in_thread(edge, port),
        ]
        joined(grid, EDGE)
        strategy = FedAvg(fraction_evaluate=0, min_train_nodes=1, min_available_nodes=1)
        result = strategy.start(grid, ArrayRecord([np.zeros(2)]), 3)
        assert grid.get_node_ids() == [EDGE.node_id]
    # Each of 3 x 2 edge rounds adds (3 * 1 + 1 * 5) / 4.
    assert result.arrays.to_numpy_ndarrays()[0].tolist() == [12, 12]
    assert [node.result(SECONDS) for node in nodes] == [None] * 3


def test_a_model_beyond_grpcs_message_limit_travels_and_is_counted():
    events = []
    with listen(":0", CLOUD, None, say=events.append) as grid:
        start_node(grid.port)
        joined(grid, CLIENT)
        request = message_to(CLIENT, 1_500_000)
        (message_id,) = grid.push_messages([message_to(OTHER), request])
        reply = reply_to(grid, message_id)
        assert grid.pull_messages([message_id]) == []
    assert reply.content["arrays"]["w"].data == request.content["arrays"]["w"].data
    assert reply.metadata.src_node_id == CLIENT.node_id
    assert reply.metadata.reply_to_message_id == message_id
    assert 6_000_000 < grid.bytes_sent < 6_001_000
    assert 6_000_000 < grid.bytes_received < 6_001_000
    assert events == ["client-0 joined"]
    assert grid.get_node_ids() == []


def test_ipv6_loopback(ours):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    with listen("[::1]:0", CLOUD, ours[CLOUD]) as grid:
        start_node(f"[::1]:{grid.port}", credentials=ours[CLIENT])
        joined(grid, CLIENT)
        assert ask(grid, CLIENT).has_content()


def test_loopback_is_dialled_without_the_environments_proxy(monkeypatch):
    with reserved_port() as dead, listen(0, CLOUD, None) as grid:
        for name in ("grpc_proxy", "https_proxy", "http_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{dead}")
        for name in ("no_grpc_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        start_node(grid.port)
        joined(grid, CLIENT)
        assert ask(grid, CLIENT).has_content()


def test_a_port_in_use_is_refused():
    with listen(0, CLOUD, None) as grid, pytest.raises(InputError, match="already in use"):
        listen(grid.port, CLOUD, None).__enter__()


def test_a_client_cannot_listen_nor_the_cloud_dial():
    with pytest.raises(InputError, match="cannot be a parent"):
        listen(0, CLIENT, None).__enter__()
    with reserved_port() as port, pytest.raises(InputError, match="has no parent"):
        serve(port, CLOUD, None, echo)


@pytest.mark.parametrize(
    ("handle", "reason"),
    [
        (lambda message: 1 / 0, "ZeroDivisionError: division by zero"),
        (lambda message: None, "the reply is a NoneType, not a Message"),
        (lambda message: answer(message, ArrayRecord([np.zeros(2**18)]), 1), "are allowed"),
    ],
)
def test_a_failing_handler_gives_an_error_reply_and_the_node_stays(handle, reason):
    events = []
    with listen(0, CLOUD, None, say=events.append) as grid:
        start_node(grid.port, handle=handle)
        joined(grid, CLIENT)
        for _ in range(2):
            assert reason in ask(grid, CLIENT).error.reason
    assert events == ["client-0 joined"]


def test_a_refusal_reaches_both_sides():
    def handle(message):
        raise Refusal("the classes differ")

    with listen(0, CLOUD, None) as grid:
        node = start_node(grid.port, handle=handle)
        joined(grid, CLIENT)
        assert ask(grid, CLIENT).error.reason == "the classes differ"
        with pytest.raises(InputError, match="the classes differ"):
            node.result(SECONDS)
        until(lambda: not grid.get_node_ids())


def test_admit_and_dismiss_turn_nodes_away_in_words():
    events = []
    admit = {OTHER: "it belongs to edge-1"}.get
    with listen(0, EDGE, None, admit=admit, say=events.append) as grid:
        with pytest.raises(InputError, match="refused client-1: it belongs to edge-1"):
            start_node(grid.port, OTHER).result(SECONDS)
        with pytest.raises(InputError, match="edge-0 cannot be the parent of edge-1"):
            start_node(grid.port, Identity("edge", 1)).result(SECONDS)
        node = start_node(grid.port)
        joined(grid, CLIENT)
        assert ask(grid, CLIENT).has_content()
        grid.dismiss(CLIENT.node_id, "wrong\nclasses\x1b")
        assert grid.get_node_ids() == []
        with pytest.raises(InputError, match=r"refused client-0: wrong classes\\x1b"):
            node.result(SECONDS)
    assert events[0] == "Refused client-1: it belongs to edge-1"
    assert events[2:] == ["client-0 joined", r"Refused client-0: wrong classes\x1b"]


def test_an_abandoned_message_is_skipped_and_a_late_reply_dropped():
    seen, release = [], threading.Event()

    def handle(message):
        seen.append(message.content["config"]["n"])
        release.wait(SECONDS)
        return echo(message)

    with listen(0, CLOUD, None) as grid:
        start_node(grid.port, handle=handle)
        joined(grid, CLIENT)
        (late,) = grid.push_messages([message_to(CLIENT, 10**6, n=1)])
        until(lambda: seen)
        assert grid.send_and_receive([message_to(CLIENT, n=2)], timeout=0.01) == []
        grid.abandon(late)
        release.set()
        assert ask(grid, CLIENT, n=3).content["config"]["n"] == 3
        assert grid.pull_messages([late]) == []
    assert seen == [1, 3]

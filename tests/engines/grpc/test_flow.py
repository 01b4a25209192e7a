"""Slow links, large replies that wait at their senders, and the choice between parents."""

import contextlib
import threading
import time

import pytest

from fedflower.engines.grpc import dialler, flow, protocol
from fedflower.engines.grpc.grid import listen
from fedflower.engines.grpc.identity import Identity
from fedflower.strategies import messaging
from tests.engines.grpc.peers import (
    CLIENT,
    CLOUD,
    EDGE,
    SECONDS,
    Relay,
    ask,
    echo,
    joined,
    message_to,
    reply_to,
    start_node,
    until,
)

CLIENTS = [Identity("client", k) for k in range(4)]
VALUES, BYTES = 2_000_000, 8_000_000


def test_a_message_may_take_far_longer_than_a_ping_is_waited_for(monkeypatch):
    monkeypatch.setattr(protocol, "PING_SECONDS", 0.1)
    monkeypatch.setattr(protocol, "PING_TIMEOUT_SECONDS", 1.5)
    monkeypatch.setattr(flow, "BURST_SECONDS", 0.15)
    events = []
    with listen(0, CLOUD, None, say=events.append) as grid, Relay(grid.port, 400_000) as relay:
        start_node(relay.port)
        joined(grid, CLIENT)
        assert ask(grid, CLIENT, 300_000).content["arrays"]["w"].numpy()[-1] == 299_999
        assert events == ["client-0 joined"]  # before the relay closes, which ends the link


@pytest.fixture
def offered(monkeypatch):
    """A Grid and four messages to it, whose clients trained side by side and now wait to reply."""
    monkeypatch.setattr(messaging, "PREFETCH_BYTES", BYTES // 2)
    all_at_work = threading.Barrier(len(CLIENTS))

    def handle(message):
        if "together" in message.content["config"]:
            all_at_work.wait(SECONDS)
        return echo(message)

    with listen(0, CLOUD, None) as grid:
        for client in CLIENTS:
            start_node(grid.port, client, handle)
        joined(grid, *CLIENTS)
        ids = grid.push_messages(message_to(each, VALUES, together=1) for each in CLIENTS)
        until(lambda: len(grid._listener.intake._held_back) == len(CLIENTS))
        yield grid, ids


def test_large_replies_come_one_at_a_time_in_any_order_and_are_not_late_for_it(offered):
    grid, ids = offered
    spent = time.monotonic() - grid.started_at(ids[0])
    time.sleep(0.5)
    assert time.monotonic() - grid.started_at(ids[0]) == pytest.approx(spent, abs=0.2)
    for pulled, message_id in enumerate(reversed(ids), 1):
        assert reply_to(grid, message_id).content["arrays"]["w"].shape == (VALUES,)
        assert grid.bytes_received // BYTES == pulled


def test_polling_alone_brings_every_reply(offered):
    (grid, ids), replies = offered, []
    until(lambda: replies.extend(grid.pull_messages(ids)) or len(replies) == len(ids))
    assert {reply.metadata.reply_to_message_id for reply in replies} == set(ids)


def test_a_reply_that_is_held_back_blocks_no_later_message(offered):
    grid, ids = offered
    grid.abandon(ids[0])
    assert all(ask(grid, client).has_content() for client in CLIENTS[:2])
    assert len(grid.pull_messages(ids)) == 1


def test_replies_come_unasked_while_there_is_room(offered, monkeypatch):
    grid, ids = offered
    monkeypatch.setattr(messaging, "PREFETCH_BYTES", 2.5 * BYTES)
    reply_to(grid, ids[0])
    until(lambda: grid.bytes_received > 3 * BYTES)
    assert len(grid._listener.intake._held_back) == 1


def test_a_client_keeps_to_the_first_parent_that_is_at_work(monkeypatch):
    monkeypatch.setattr(dialler, "PROBE_SECONDS", 0.2)
    with listen(0, EDGE, None) as first, listen(0, Identity("edge", 1), None) as second:
        start_node([first.port, second.port])
        joined(first, CLIENT)
        time.sleep(0.7)  # neither is at work, as when the cloud is down
        assert ask(first, CLIENT).has_content()
        second.announce_work()
        joined(second, CLIENT)
        first.announce_work(until=time.monotonic())  # it has lost the cloud since
        time.sleep(0.7)
        assert ask(second, CLIENT).has_content()
        first.announce_work()
        until(lambda: ask(second, CLIENT).has_error())
        joined(first, CLIENT)


def test_an_edge_hears_heartbeats_only_while_it_is_joined(monkeypatch):
    monkeypatch.setattr(protocol, "HEARTBEAT_SECONDS", 0.05)
    heard = []
    with contextlib.suppress(KeyboardInterrupt), listen(0, CLOUD, None) as grid:
        start_node(grid.port, EDGE, on_heartbeat=heard.append, patience=0.1)
        until(lambda: heard)
        grid._listener.links.clear()  # the cloud has given it up, and its stream does not say so
        given_up = time.monotonic()
        time.sleep(0.4)
        raise KeyboardInterrupt
    assert max(heard) < given_up

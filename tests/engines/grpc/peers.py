"""Nodes, hand-made peers and a relay, all in threads of the test's process."""

import math
import queue
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager, suppress

import grpc
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict

from fedflower.engines.grpc import protocol
from fedflower.engines.grpc.certificates import server_name
from fedflower.engines.grpc.codec import Packet
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.grpc.node import serve

CLOUD, EDGE = Identity("cloud"), Identity("edge", 0)
CLIENT, OTHER = Identity("client", 0), Identity("client", 1)
SECONDS = 30  # for what should take milliseconds


def until(condition):
    end = time.monotonic() + SECONDS
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.002)


def joined(grid, *nodes):
    until(lambda: {node.node_id for node in nodes} <= set(grid.get_node_ids()))


def in_thread(function, *arguments, **options):
    outcome = Future()

    def run():
        try:
            outcome.set_result(function(*arguments, **options))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def echo(message):
    return Message(message.content, reply_to=message)


def start_node(parent, identity=CLIENT, handle=echo, credentials=None, **options):
    options = {"patience": SECONDS} | options
    return in_thread(serve, parent, identity, credentials, handle, **options)


def message_to(node, values=4, **config):
    arrays = ArrayRecord({"w": Array(np.arange(values, dtype=np.float32))})
    content = RecordDict({"arrays": arrays, "config": ConfigRecord(config)})
    return Message(content, node.node_id, "train")


def frames_of(message, number=1, frame_bytes=protocol.FRAME_BYTES):
    return list(Packet.of(message).frames(number, lambda: frame_bytes))


def reply_to(grid, message_id):
    grid.wait_for_reply(message_id, SECONDS)
    (reply,) = grid.pull_messages([message_id])
    return reply


def ask(grid, node, values=4, **config):
    return reply_to(grid, *grid.push_messages([message_to(node, values, **config)]))


@contextmanager
def raw_node(port, name="client-0", version=protocol.VERSION, tls=None):
    """Yield ``send`` and the incoming frames of a stream that makes none of a node's checks."""
    target, options = f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]
    if tls is None:
        channel = grpc.insecure_channel(target, options)
    else:
        options.append(("grpc.ssl_target_name_override", server_name("client", "127.0.0.1")))
        channel = grpc.secure_channel(target, grpc.ssl_channel_credentials(*tls), options)
    outgoing = queue.SimpleQueue()
    stated = [(protocol.VERSION_KEY, version), (protocol.NAME_KEY, name)]
    with channel:
        join = channel.stream_stream(f"/{protocol.SERVICE}/{protocol.METHOD}")
        try:
            yield outgoing.put, join(iter(outgoing.get, None), metadata=stated, timeout=SECONDS)
        finally:
            outgoing.put(None)


class Relay:
    """Passes TCP on to a port. ``freeze`` silences the open connections without closing them."""

    def __init__(self, port, bytes_a_second=math.inf):
        self._rate = bytes_a_second
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        self._sockets, self._frozen = [], set()
        self.seen = bytearray()
        in_thread(self._accept, port)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in (self._server, *self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def freeze(self):
        self._frozen.update(self._sockets)

    def _accept(self, port):
        while True:
            pair = self._server.accept()[0], socket.create_connection(("127.0.0.1", port))
            self._sockets += pair
            in_thread(self._pass, *pair)
            in_thread(self._pass, *reversed(pair))

    def _pass(self, source, sink):
        while (data := source.recv(2**13)) and source not in self._frozen:
            self.seen += data
            sink.sendall(data)
            time.sleep(len(data) / self._rate)
        if source not in self._frozen:
            sink.shutdown(socket.SHUT_WR)

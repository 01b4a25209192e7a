"""A whole deployment in one process: real gRPC on loopback, with a thread for each node."""

import threading

from flwr.clientapp import ClientApp

from fedflower import api, client_app
from fedflower.deployment.client_host import ClientHost
from fedflower.deployment.discovery import is_query, registration_reply
from fedflower.deployment.edge import serve_edge
from fedflower.deployment.flower_app import FlowerApp
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.grpc.node import serve
from fedflower.runs.deployment import Registration
from tests.engines.grpc.peers import in_thread
from tests.helpers import TINY
from tests.ports import free_port

LIGHT = TINY | {"model": "logistic", "clients": 4, "rounds": 2, "deadline": 60}
PATIENCE = 30
_one_at_a_time = threading.Lock()  # torch's generator is global


def cloud(port, **settings):
    return in_thread(api.deploy, LIGHT | settings, None, str(port), None, quiet=True)


def edge(number, parent, port, rule=None, min_group=1):
    options = {"rule": rule, "min_group": min_group, "say": print, "patience": PATIENCE}
    return in_thread(serve_edge, [parent], port, Identity("edge", number), None, **options)


def client(number, parent, app=None, **config):
    who, found = Identity("client", number), app and FlowerApp.find(app)
    host = ClientHost(who, found.load(ClientApp) if app else client_app.app, config, found)

    def answer(message):
        with _one_at_a_time:
            return host.answer(message)

    return in_thread(
        serve, parent, who, None, answer, patience=PATIENCE, is_between_rounds=is_query
    )


def deployed(behind, configs=None, rule=None, min_group=1, **settings):
    """Run with client k behind the edge ``behind[k]``, or at the cloud for ``None``."""
    port = free_port()
    ports = {number: free_port() for number in set(behind) - {None}}
    nodes = [edge(number, port, ports[number], rule, min_group) for number in ports]
    configs = configs or [{}] * len(behind)
    nodes += [client(k, ports.get(e, port), **configs[k]) for k, e in enumerate(behind)]
    run = cloud(port, clients=len(behind), **settings).result(120)
    assert [node.result(30) for node in nodes] == [None] * len(nodes)
    return run


def hanging_client(number, parent):
    """Return a client that registers and then hangs in its training, and what releases it."""
    release = threading.Event()

    def answer(message):
        if not is_query(message):
            release.wait(60)
        return registration_reply([Registration(number, None, 1)], message)

    return in_thread(
        serve, parent, Identity("client", number), None, answer, patience=PATIENCE
    ), release

"""Ordinary Flower clients for the strategy tests. Client k is node k + 2."""

import random

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedflower.engines.in_process import InProcessGrid
from strategies.tier import Client, EdgeServer, Topology


def record(**arrays):
    return ArrayRecord({name: Array(np.asarray(value)) for name, value in arrays.items()})


def f32(*values):
    return np.array(values, np.float32)


def edges_of(**members):
    return {edge: [k + 2 for k in clients] for edge, clients in members.items()}


def grid_of(clients, train, grid=InProcessGrid):
    """``train(k, arrays, config)`` returns (arrays, count), or a reply's whole content."""
    app = ClientApp()

    @app.train()
    def _train(message, context):
        arrays = {name: array.numpy() for name, array in message.content["arrays"].items()}
        content = train(context.node_config["partition-id"], arrays, message.content["config"])
        if not isinstance(content, RecordDict):
            metrics = MetricRecord({"num-examples": content[1]})
            content = RecordDict({"arrays": record(**content[0]), "metrics": metrics})
        return Message(content, reply_to=message)

    @app.evaluate()
    def _evaluate(message, context):
        k = context.node_config["partition-id"]
        metrics = MetricRecord({"num-examples": k + 1, "score": float(k)})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return grid(app, clients)


def fixed(*replies, grid=InProcessGrid):
    """Clients that always reply with the same (values of ``w``, count)."""
    return grid_of(len(replies), lambda k, *_: ({"w": f32(*replies[k][0])}, replies[k][1]), grid)


def final(strategy, grid, start, rounds=1, **options):
    return strategy.start(grid, record(w=start), rounds, **options).arrays["w"].numpy()


class Disorderly(InProcessGrid):
    """Has a reply ready only now and then, and notes how many were ever outstanding."""

    order = random.Random(0)
    peak = 0

    def pull_messages(self, message_ids):
        return super().pull_messages([each for each in message_ids if self.order.random() < 0.7])

    def push_messages(self, messages):
        ids = super().push_messages(messages)
        self.peak = max(self.peak, len(self._replies))
        return ids


class RealEdges(InProcessGrid):
    """A cloud's Grid whose nodes are ``EdgeServer``s, each with a Grid of clients."""

    def __init__(self, options, grids, sizes=None, min_group=1):
        servers, app, self.answers = (
            [EdgeServer(options, min_group) for _ in grids],
            ClientApp(),
            [],
        )

        @app.train()
        @app.evaluate()
        def _answer(message, context):
            k = context.node_config["partition-id"]
            self.answers.append(servers[k].answer(grids[k], message))
            return self.answers[-1][0]

        super().__init__(app, len(grids))
        # Each edge's Grid numbers its nodes from 2, and the cloud knows each client by one id.
        clients = []
        for edge, grid in enumerate(grids):
            first = len(clients)
            grid._contexts = {first + node: each for node, each in grid._contexts.items()}
            for k, node in enumerate(grid.get_node_ids(), first):
                clients.append(Client(k, node, f"client-{k}", f"edge-{edge}", sizes and sizes[k]))
        nodes = {f"edge-{k}": node for k, node in enumerate(self.get_node_ids())}
        self.topology = Topology(clients, nodes)

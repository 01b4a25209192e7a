"""Flower's entry point for a client."""

import functools

from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedflower import privacy
from fedflower.client import Clients
from fedflower.experiment import Experiment
from fedflower.learning.devices import Weights
from fedflower.settings import Value
from fedflower.sources import resolve
from fedflower.strategies import compression_mod, layout

privacy.prepare_app_process()

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    """Train the received model on this client's partition, and compress it if asked to."""
    # Not in the app's mods: Ray would pickle it as strategies.compression, which a user's own
    # strategies.py can shadow in a worker.
    return compression_mod(message, context, _train)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    """Score the received model on this client's share of the test split."""
    clients, weights, party = _unpack(message, context)
    metrics = MetricRecord({**clients.evaluate(weights, party)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def prepare(context: Context) -> Clients:
    """Load what the run's first message would otherwise wait for."""
    return _clients(context.run_id, tuple(context.run_config.items()))


def _train(message: Message, context: Context) -> Message:
    clients, weights, party = _unpack(message, context)
    config = message.content.config_records["config"]
    number, edge_round = (int(str(config.get(key, 1))) for key in ("server-round", "edge-round"))
    proximal_mu = float(str(config.get("proximal-mu", 0)))  # as Flower's FedProx sends it
    trained, metrics = clients.train(weights, party, number, edge_round, proximal_mu)
    content = RecordDict({"metrics": MetricRecord({**metrics})})
    if metrics["num-examples"]:
        content["arrays"] = layout.to_record(trained)
        if config.get("gradient-in-edge-round") == edge_round:
            content["gradient"] = layout.to_record(clients.gradient(weights, party, number))
    return Message(content, reply_to=message)


def _unpack(message: Message, context: Context) -> tuple[Clients, Weights, int]:
    clients = prepare(context)
    arrays = message.content.array_records["arrays"]
    # Our strategies say which party a simulated node plays; Flower's own leave it to the node.
    config = message.content.config_records["config"]
    party = config["party-id"] if "party-id" in config else context.node_config["partition-id"]
    return clients, layout.from_record(arrays), int(str(party))


@functools.lru_cache(maxsize=1)
def _clients(_run_id: int, run_config: tuple[tuple[str, Value], ...]) -> Clients:
    """Load the data once for each run in a worker, which serves many clients."""
    return Clients(Experiment(resolve(dict(run_config))))

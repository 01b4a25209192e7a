"""Flower's entry point for a client."""

import functools
import re

from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedflower.client import run_spec
from fedflower.client.deployed import device_for
from fedflower.client.trainer import Clients
from fedflower.config.resolution import resolve
from fedflower.config.settings import Value
from fedflower.deployment import discovery
from fedflower.engines import telemetry
from fedflower.errors import InputError, wrong
from fedflower.experiment.components import Experiment
from fedflower.learning.devices import Weights
from fedflower.runs.deployment import Member
from fedflower.strategies import compression_mod, layout

telemetry.prepare_app_process()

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


@app.query()
def query(message: Message, context: Context) -> Message:
    """Check that this deployed client fits the run, and say who it is and how much it holds."""
    party = _party(message, context)
    device = device_for(run_spec.text_of(message) or "", party or 0, context.node_config)
    known = party is not None or "data" in context.node_config
    member = Member(party, _stated("edge", context), device.size if known else None)
    return discovery.introduction([member], message)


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
    party = _party(message, context)
    if party is None:
        raise InputError("this node's config has no partition-id.")
    text = run_spec.text_of(message)  # a simulation has none, and shares the run-config instead
    clients = device_for(text, party, context.node_config).clients if text else prepare(context)
    return clients, layout.from_record(message.content.array_records["arrays"]), party


def _party(message: Message, context: Context) -> int | None:
    """Our strategies say which party a node plays; Flower's own leave it to the node."""
    config = message.content.config_records["config"]
    return (
        int(str(config["party-id"])) if "party-id" in config else _stated("partition-id", context)
    )


def _stated(key: str, context: Context) -> int | None:
    """Return a number from the node's config, where an edge may be 1, 'e1' or 'edge-1'."""
    if (value := context.node_config.get(key)) is None:
        return None
    if not (number := re.fullmatch(r"(?:[a-z]+-?)?([0-9]{1,6})", str(value))):
        raise wrong(key, value, "in a node's config, this must be a whole number from 0.")
    return int(number[1])


@functools.lru_cache(maxsize=1)
def _clients(_run_id: int, run_config: tuple[tuple[str, Value], ...]) -> Clients:
    """Load the data once for each run in a worker, which serves many clients."""
    return Clients(Experiment(resolve(dict(run_config))))

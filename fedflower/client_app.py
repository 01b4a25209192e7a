"""Flower's entry point for a client."""

import functools
import re
import time
from collections.abc import Callable
from pathlib import Path

from flwr.app import (
    ArrayRecord,
    ConfigRecord,
    Context,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from flwr.clientapp import ClientApp

from fedflower.client import closing, image_privacy, run_spec, site_log, state, suggestions
from fedflower.client.deployed import deployed_client
from fedflower.client.site import Site
from fedflower.client.trainer import ClientTrainer, Task
from fedflower.config.resolution import resolve
from fedflower.config.settings import Value
from fedflower.core.files import absolute
from fedflower.core.stages import Stages, completed
from fedflower.deployment import discovery
from fedflower.engines.internals import telemetry
from fedflower.engines.internals.flower_messages import copy_of
from fedflower.errors import InputError, RunError, setting_error
from fedflower.experiment.components import Experiment
from fedflower.learning.devices import Weights
from fedflower.runs.deployment import Registration
from fedflower.runs.site_folder import SiteFolder
from fedflower.runs.sites import why_withheld
from fedflower.strategies import compression_mod, messaging, secure, secure_aggregation_mod, tier

telemetry.prepare_app_process()

app = ClientApp()
SAVED_MODEL = "saved-model"  # in a resumed simulation's run-config, beside the settings


@app.train()
def train(message: Message, context: Context) -> Message:
    """Train the received model on this client's partition, and compress or mask it if asked to."""
    # Not in the app's mods: Ray would pickle it as strategies.compression, which a user's own
    # strategies.py can shadow in a worker.
    if secure.RECORD in message.content:  # on a SuperNode; fedflower client has its own mod
        return secure_aggregation_mod(message, context, _train)
    return compression_mod(message, context, _train)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    """Evaluate the received model on this client's share of the test split."""
    trainer, weights, client_id = _unpack(message, context)
    if trainer.experiment.settings.has_image_privacy:
        raise RunError("with image privacy, a client evaluates no model for others")
    metrics = trainer.evaluate(weights, client_id)
    if run_spec.RECORD in message.content:
        site_log.evaluated(metrics)
    return Message(RecordDict({"metrics": MetricRecord({**metrics})}), reply_to=message)


@app.query()
def query(message: Message, context: Context) -> Message:
    """Check that this deployed client fits the run, and say who it is and how much it holds."""
    client_id = _client_id(message, context)
    if (spec := run_spec.training_spec_of(message)) is None:
        raise InputError("only the cloud of a fedflower deployment can query this ClientApp.")
    deployed = deployed_client(spec, client_id or 0, context.node_config, takes_new_files=True)
    known = client_id is not None or "data" in context.node_config
    registration = Registration(
        client_id,
        _stated("edge", context),
        deployed.size if known else None,
        deployed.other_classes,
    )
    return discovery.registration_reply([registration], message)


@app.query(closing.ACTION)
def close(message: Message, context: Context) -> Message:
    """Take the run's final model. A deployed client keeps it, and says how it does there."""
    spec, content = run_spec.training_spec_of(message), RecordDict()
    withheld = why_withheld(spec.settings) if spec else None
    try:
        trainer, weights, client_id = _unpack(message, context)
        server_round = int(str(message.content["config"]["server-round"]))
        arrays = messaging.records_of(message.content, ArrayRecord)
        novelty = messaging.from_record(arrays[closing.NOVELTY])
        site = Site(trainer, client_id, server_round, weights, novelty)
        tables: dict[str, bytes] = {}
        if suggestions.ORDERS in message.content:
            node_config = context.node_config if spec else None
            chooser = suggestions.Chooser(trainer, client_id, weights, node_config)
            if not spec:
                content[suggestions.CHOSEN] = messaging.to_record(chooser.chosen(message.content))
            else:
                tables = chooser.tables(message.content)
        if spec and suggestions.has_no_model(message.content):
            if tables:
                SiteFolder(absolute(str(context.node_config["out"]))).replace({}, tables)
        elif spec:
            site_log.judged(figures := site.figures(), spec.classes, withheld)
            site_log.disagreed(site.disagreements())
            if out := context.node_config.get("out"):
                site.keep(SiteFolder(absolute(str(out))), tables)
            else:
                site_log.log.info("The model is not kept here. To keep it, give the client --out")
            if not withheld:
                content = closing.with_figures(figures.model_dump_json())
    except Exception as error:
        if not spec:
            raise
        site_log.log.warning(f"the final model is not kept: {error}")
        if not withheld:  # the error may name its files. It is no refusal, so the client stays
            raise RunError(str(error)) from error
    return Message(content, reply_to=message)


def prepare(context: Context) -> ClientTrainer:
    """Load what the run's first message would otherwise wait for."""
    return _trainer(context.run_id, tuple(context.run_config.items()))


def answer_in_stages(message: Message, context: Context) -> Stages[Message]:
    """Answer as ``app`` does, for an engine that takes many clients through each stage together."""
    if message.metadata.message_type != MessageType.TRAIN or secure.RECORD in message.content:
        return app(copy_of(message), context)  # its records are shared, and a mod may change them
    reply = yield from _train_in_stages(message, context, messaging.to_local_record)
    return compression_mod(message, context, lambda *_: reply)


def _train(message: Message, context: Context) -> Message:
    return completed(_train_in_stages(message, context, messaging.to_record))


def _train_in_stages(
    message: Message, context: Context, pack: Callable[[Weights], ArrayRecord]
) -> Stages[Message]:
    """Other clients use the same model at each ``yield``. All may be prepared before any trains."""
    trainer, weights, client_id = _unpack(message, context)
    configs = messaging.records_of(message.content, ConfigRecord)
    config = configs["config"]
    if suggestions.QUESTION in config:
        node_config = context.node_config if run_spec.RECORD in message.content else None
        chooser = suggestions.Chooser(trainer, client_id, weights, node_config)
        return Message(chooser.answer(message.content), reply_to=message)
    server_round, edge_round = (
        int(str(config.get(key, 1))) for key in ("server-round", "edge-round")
    )
    proximal_mu = float(str(config.get("proximal-mu", 0)))  # as Flower's FedProx sends it
    kept: state.ClientState
    if simulation := configs.get(state.SIMULATION):
        trainer.learner.require_digest(str(simulation["frozen"]))
        kept = state.SimulatedClientState(message)
    else:
        kept = state.DeployedClientState(context, server_round, edge_round)
    broadcast = messaging.from_record(tier.MethodRequest.read(message.content).broadcast)
    task = Task(client_id, server_round, weights, broadcast, kept.arrays)
    if trainer.experiment.settings.has_image_privacy:
        deployed = context if run_spec.RECORD in message.content else None
        return Message(image_privacy.reply(trainer, task, kept, deployed), reply_to=message)
    yield
    began, training = time.monotonic(), trainer.prepare(task, edge_round, proximal_mu)
    yield
    trained_weights, trained = training()
    arrays = pack(trained_weights if trained.metrics["num-examples"] else {})
    yield
    metrics = trained.metrics
    if run_spec.RECORD in message.content:
        site_log.trained(trainer.experiment, server_round, edge_round, metrics, began)
    if "loss" in metrics:  # under the name that Flower's apps use, and its QFedAvg reads
        metrics["train_loss"] = metrics["loss"]
    content = RecordDict({"metrics": MetricRecord({**metrics})})
    kept.keep(trained, content)
    if metrics["num-examples"]:
        content["arrays"] = arrays
        if trained.statistics:
            content[tier.STATISTICS] = messaging.to_record(trained.statistics)
        if config.get("gradient-in-edge-round") == edge_round:
            content["gradient"] = messaging.to_record(trainer.gradient(task))
    return Message(content, reply_to=message)


def _unpack(message: Message, context: Context) -> tuple[ClientTrainer, Weights, int]:
    client_id = _client_id(message, context)
    if client_id is None:
        raise InputError("this node's config has no partition-id.")
    spec = run_spec.training_spec_of(message)  # a simulation shares the run-config instead
    trainer = (
        deployed_client(spec, client_id, context.node_config).trainer if spec else prepare(context)
    )
    arrays = messaging.records_of(message.content, ArrayRecord)["arrays"]
    return trainer, messaging.from_record(arrays), client_id


def _client_id(message: Message, context: Context) -> int | None:
    """Our strategies say which client a node is; Flower's own leave it to the node."""
    config = messaging.records_of(message.content, ConfigRecord)["config"]
    return (
        int(str(config["party-id"])) if "party-id" in config else _stated("partition-id", context)
    )


def _stated(key: str, context: Context) -> int | None:
    """Return a number from the node's config, where an edge may be 1, 'e1' or 'edge-1'."""
    if (value := context.node_config.get(key)) is None:
        return None
    if not (number := re.fullmatch(r"(?:[a-z]+-?)?([0-9]{1,6})", str(value))):
        raise setting_error(key, value, "in a node's config, this must be a whole number from 0.")
    return int(number[1])


@functools.lru_cache(maxsize=1)
def _trainer(_run_id: int, run_config: tuple[tuple[str, Value], ...]) -> ClientTrainer:
    """Load the data once for each run in a worker, which serves many clients."""
    saved = (given := dict(run_config)).pop(SAVED_MODEL, None)
    experiment = Experiment(resolve(given), saved_model=Path(str(saved)) if saved else None)
    settings = experiment.settings
    return ClientTrainer(experiment, settings.num_workers if settings.engine == "simulation" else 1)

"""What the terminal says of a run before its first round: its model, data and topology."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from rich.text import Text
from rich.tree import Tree

from fedflower.callbacks import guarantees
from fedflower.config.paths import NO_DATA
from fedflower.data.dataset import UNLABELLED
from fedflower.errors import first_few, plain
from fedflower.experiment.components import Experiment
from fedflower.runs.deployment import ACCOMPLICES
from fedflower.server.setup import Server

EDGES_SHOWN, NAMES_SHOWN = 8, 10


def headline(server: Server, engine: str) -> str:
    """Return what is trained, on which data and where."""
    experiment, settings, trainer = server.experiment, server.settings, server.trainer
    size = f"{trainer.parameters:,} parameters"
    if trainer.sent < trainer.parameters:
        size += f", of which {trainer.sent:,} travel"
    where = f"{experiment.device.type}, {engine if experiment.clients_train else 'no clients'}"
    data = "The clients' images" if settings.dataset == NO_DATA else settings.dataset
    return f"{data}: {settings.method} with {settings.model} ({size}) on {where}"


def inputs(server: Server) -> Iterator[str]:
    """Yield what was found in the user's model and data, so that a misreading shows at once."""
    experiment, trainer, data = server.experiment, server.trainer, server.experiment.dataset
    if trainer.sent < trainer.parameters:
        yield f"Trained: {names(trainer.trained_layers)}"
    if server.settings.has_user_data:
        held_out = len(experiment.partition.validation)
        validation = f", {held_out:,} validation" if held_out else ""
        counts = f"{len(data.train) - held_out:,} training{validation} and {len(data.test):,} test"
        images = "Images" if server.settings.dataset == NO_DATA else f"{counts} images"
        shape = "x".join(map(str, data.shape))
        yield f"{images} of {shape} in {len(data.classes)} classes: {names(data.classes)}"
        if unused := _unused_labels(experiment):
            yield f"An experiment: num-labels and labels-at leave {counted(unused, 'label')} unused"
        if data.pixel_range:
            yield "Pixels from {:g} to {:g} are black to white".format(*data.pixel_range)
        if data.client_names:
            kind = "Clients" if server.settings.labels else "Client folders"
            yield f"{kind}: {names(data.client_names)}"
    if experiment.start:
        yield from experiment.start.statement()


CHECKED_SUMS = (
    "Each tier checks its children's sums against the model, and with 3 or more against each other."
)


def defences(server: Server) -> Iterator[str]:
    """Yield what the rules and the privacy mechanism guarantee, and any simulated attackers."""
    experiment, settings, driver = server.experiment, server.settings, server.driver
    if experiment.clients_train and experiment.method.statistics_reducer == "checked":
        yield CHECKED_SUMS
    elif experiment.clients_train and driver.bound.statement and not settings.is_private:
        yield driver.bound.statement
        if experiment.deployment and experiment.deployment.real_edges:
            yield ACCOMPLICES
    yield from guarantees.opening_lines(server)
    if attackers := driver.faults.attackers:
        yield f"{counted(len(attackers), 'attacker')} ({settings.attack}): {names(attackers)}"


def topology(experiment: Experiment, kind: str) -> Tree:
    """Return the cloud and what lies below it as a tree."""
    settings, partition = experiment.settings, experiment.partition
    cloud = f"cloud: {len(partition.server):,} labelled images, {counted(settings.rounds, 'round')}"
    if not experiment.clients_train:
        return Tree(Text(cloud))
    edge_of: dict[int, int | None] = dict(enumerate(partition.edge.tolist()))
    if experiment.deployment:
        edge_of = {client.id: client.edge for client in experiment.deployment.present}
    adds_noise = settings.is_private and not settings.has_image_privacy
    rule = "clipped mean with noise" if adds_noise else settings.edge_rule
    tree = Tree(Text(f"{cloud}, {settings.strategy if kind == 'flat' else settings.cloud_rule}"))
    if kind == "flat":
        tree.add(Text(_clients(experiment, list(edge_of))))
    elif kind == "grouped":
        groups, periods = counted(settings.edges, "group"), counted(settings.edge_rounds, "period")
        tree.add(Text(f"{groups}: {_clients(experiment, list(edge_of))}, {rule}, {periods}"))
    else:
        rounds = counted(settings.edge_rounds, "edge round")
        for edge in range(min(settings.edges, EDGES_SHOWN)):
            clients = _clients(experiment, [k for k in edge_of if edge_of[k] == edge])
            tree.add(Text(f"edge-{edge}: {clients}, {rule}, {rounds}"))
        if settings.edges > EDGES_SHOWN:
            tree.add(Text(f"and {settings.edges - EDGES_SHOWN:,} more edges"))
    return tree


def _clients(experiment: Experiment, ids: list[int]) -> str:
    """Return how many clients these are, and what they hold."""
    clients = counted(len(ids), "client")
    if experiment.deployment:  # only the clients know which of their images have labels
        stated = {client.id: client.size or 0 for client in experiment.deployment.present}
        sizes = [stated[k] for k in ids]
        return f"{clients}, {sum(sizes):,} images" if all(sizes) else clients
    held = np.concatenate([experiment.partition.clients[k] for k in ids])
    labelled = int(_used_labels(experiment)[held].sum())
    kinds = {"labelled": labelled, "unlabelled": len(held) - labelled}
    images = " and ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
    return f"{clients}, {images} images"


def _used_labels(experiment: Experiment) -> NDArray[np.bool_]:
    """Tell for each training image whether the run learns from or validates on its label."""
    partition, labels = experiment.partition, experiment.dataset.train.labels
    at_clients = partition.clients if experiment.method.supervised else [partition.labelled]
    is_used = np.zeros(len(labels), bool)
    is_used[np.concatenate([partition.server, partition.validation, *at_clients])] = True
    is_used[labels == UNLABELLED] = False
    return is_used


def _unused_labels(experiment: Experiment) -> int:
    if experiment.deployment:  # the cloud's folder may hold copies of the clients' images
        return 0
    labels = experiment.dataset.train.labels
    return int(np.sum(labels != UNLABELLED) - _used_labels(experiment).sum())


def counted(count: int, noun: str) -> str:
    """Return a number with its noun, in the singular or the plural."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def names(every: Sequence[str]) -> str:
    """Return the first few names as one text."""
    return plain(first_few([f'"{name}"' if "," in name else name for name in every], NAMES_SHOWN))

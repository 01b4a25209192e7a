"""Partitioning a data set: validation data, then the labels, then the clients and their edges."""

from dataclasses import dataclass

import numpy as np

from fedflower.core import registry
from fedflower.core.import_paths import is_plugin
from fedflower.core.seeds import stream
from fedflower.data.dataset import (
    NOBODY,
    SERVER,
    UNLABELLED,
    Dataset,
    Indices,
    Labels,
    class_rank,
)
from fedflower.data.files.released import READERS
from fedflower.data.partition.edges import ASSIGNMENTS
from fedflower.data.partition.indices import Partition, class_counts
from fedflower.data.partition.plugins import partition_plugin
from fedflower.data.partition.schemes import LABEL_PARTITIONS, PARTITIONS, iid
from fedflower.errors import setting_error


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The settings that determine the partition."""

    clients: int
    edges: int
    num_labels: int
    partition: str
    seed: int
    labels_at: str = "server"
    label_partition: str = "iid"
    edge_assignment: str = "blocks"
    fraction_validation: float = 0.0


def set_aside(dataset: Dataset, fraction: float, seed: int) -> tuple[Indices, Indices]:
    """Return the samples to partition, and the validation split."""
    train = dataset.train
    if len(dataset.validation):
        return np.setdiff1d(np.arange(len(train)), dataset.validation), dataset.validation
    pool, validation = READERS[dataset.reader].validation(dataset, fraction, seed)
    if fraction and not len(validation):
        raise setting_error("fraction-validation", fraction, "that is no sample; raise it.")
    return pool, validation


def label_candidates(dataset: Dataset, pool: Indices, labels_at: str) -> Indices:
    """Return the samples that may keep their label. A server folder's are the server's alone."""
    may, owners = dataset.train.labels != UNLABELLED, dataset.train.owners
    if owners is not None and SERVER in owners and labels_at != "both":
        may &= (owners == SERVER) == (labels_at == "server")
    return pool[np.flatnonzero(may[pool])]


def choose_labels(dataset: Dataset, candidates: Indices, count: int, seed: int) -> Indices:
    """Return the samples that keep their label, taken from each class in turn."""
    labels, rng = dataset.train.labels[candidates], stream(seed, "labels")
    in_turn = np.lexsort((rng.random(len(candidates)), class_rank(labels, rng)))
    return np.sort(candidates[in_turn[:count]])


def make_partition(dataset: Dataset, plan: Plan) -> Partition:
    """Return the partition. Images in a client's own folder stay with that client."""
    pool, validation = set_aside(dataset, plan.fraction_validation, plan.seed)
    candidates = label_candidates(dataset, pool, plan.labels_at)
    if len(validation) and len(pool) < len(dataset.classes) + plan.clients:
        advice = f"it leaves {len(pool)} samples for labels and {plan.clients} clients; lower it."
        raise setting_error("fraction-validation", plan.fraction_validation, advice)
    _check_labels(plan, len(pool), len(candidates), len(dataset.classes))
    chosen = choose_labels(dataset, candidates, plan.num_labels, plan.seed)
    server = labels_at_server(dataset, chosen, plan)
    labelled, at_clients = np.setdiff1d(chosen, server), np.setdiff1d(pool, server)
    _check_clients(plan, len(pool), len(at_clients))
    unlabelled = np.setdiff1d(at_clients, labelled)

    if dataset.train.owners is not None:
        held = _by_owner(dataset, dataset.train.owners, at_clients, plan)
    elif len(labelled) and len(unlabelled) >= plan.clients:
        held = _partition_pool(dataset, unlabelled, plan)
        rng = stream(plan.seed, "label partition")
        labels = dataset.train.labels[labelled]
        assigned = _partition("label-partition", plan.label_partition, labels, plan.clients, rng)
        held = [np.append(rest, labelled[more]) for rest, more in zip(held, assigned, strict=True)]
    else:  # the clients' images are all of one kind, or nearly
        held = _partition_pool(dataset, at_clients, plan)
    clients = tuple(np.sort(each) for each in held)
    counts, rng = class_counts(clients, dataset), stream(plan.seed, "edges")
    edge = registry.build(
        "edge-assignment", plan.edge_assignment, ASSIGNMENTS, counts, plan.edges, rng
    )
    return Partition(server, clients, edge, labelled, validation)


def labels_at_server(dataset: Dataset, chosen: Indices, plan: Plan) -> Indices:
    """Return the server's share of the labels. Under ``both``, that is its folder's, or half."""
    owners = dataset.train.owners
    if plan.labels_at != "both":
        return chosen if plan.labels_at == "server" else chosen[:0]
    if owners is not None and SERVER in owners:
        return chosen[np.flatnonzero(owners[chosen] == SERVER)]
    return choose_labels(dataset, chosen, max(len(chosen) // 2, len(dataset.classes)), plan.seed)


def _partition_pool(dataset: Dataset, pool: Indices, plan: Plan) -> list[Indices]:
    """Split samples by the ``partition`` setting. Those of no known class are split IID."""
    labels, rng = dataset.train.labels, stream(plan.seed, "partition")
    known = pool[labels[pool] != UNLABELLED]
    if len(known) < plan.clients:
        return [pool[each] for each in iid(pool, plan.clients, rng)]
    assigned = _partition("partition", plan.partition, labels[known], plan.clients, rng)
    rest = np.setdiff1d(pool, known)
    evenly = iid(rest, plan.clients, rng)
    return [np.append(known[part], rest[more]) for part, more in zip(assigned, evenly, strict=True)]


def _partition(
    key: str, spec: str, labels: Labels, clients: int, rng: np.random.Generator
) -> list[Indices]:
    if is_plugin(spec):
        return partition_plugin(key, spec, labels, clients, rng)
    schemes = PARTITIONS if key == "partition" else LABEL_PARTITIONS
    return registry.build(key, spec, schemes, labels, clients, rng)


def _by_owner(dataset: Dataset, owners: Indices, pool: Indices, plan: Plan) -> list[Indices]:
    loose = pool[owners[pool] == NOBODY]
    evenly = iid(loose, plan.clients, stream(plan.seed, "partition"))
    held = [np.append(pool[owners[pool] == k], loose[more]) for k, more in enumerate(evenly)]
    for name, each in zip(dataset.client_names, held, strict=True):
        if not len(each):
            advice = f"{name!r} has no image left; lower it, or use labels-at clients."
            raise setting_error("num-labels", plan.num_labels, advice)
    return held


def _check_labels(plan: Plan, samples: int, candidates: int, classes: int) -> None:
    wanted, least = plan.num_labels, min(classes, candidates)
    if 0 < wanted < least:
        raise setting_error("num-labels", wanted, f"use at least {least}, one for each class.")
    advice = f"{candidates} of the {samples} training samples can keep a label"
    if plan.labels_at == "server" and (wanted > candidates or wanted >= samples):
        most = max(min(candidates, samples - plan.clients), 0)
        advice += f", and each of the {plan.clients} clients needs a sample; use at most {most}"
        raise setting_error("num-labels", wanted, f"{advice}, or labels-at = 'clients'.")
    if wanted > candidates:
        raise setting_error("num-labels", wanted, f"{advice}; use no more.")


def _check_clients(plan: Plan, samples: int, left: int) -> None:
    if plan.clients > left:
        advice = f"the server's labels leave {left} of the {samples} training samples"
        advice = f"each needs a sample, and {advice}; use at most {left}."
        raise setting_error("clients", plan.clients, advice)

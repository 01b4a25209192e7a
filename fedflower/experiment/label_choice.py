"""``label-choice``: an experiment whose labels are not taken from each class in turn."""

import dataclasses

import numpy as np

from fedflower.config.settings import Settings
from fedflower.core.seeds import stream
from fedflower.data.dataset import SERVER, UNLABELLED, Dataset, Indices
from fedflower.data.partition.indices import Partition
from fedflower.data.partition.partitioner import Plan, labels_at_server, make_partition
from fedflower.errors import setting_error
from fedflower.experiment.components import Experiment
from fedflower.experiment.learner import Learner
from fedflower.labelling import survey
from fedflower.labelling.pool import Pool, Standing


def with_chosen_labels(settings: Settings, dataset: Dataset, plan: Plan) -> Partition:
    """Share out all the images first, and then choose those that keep their label."""
    choice, owners = settings.label_choice, dataset.train.owners
    if owners is not None and SERVER in owners:
        advice = "it chooses among the clients' images, but the server's folder has the labels."
        raise setting_error("label-choice", choice, advice)
    start = make_partition(dataset, dataclasses.replace(plan, num_labels=0))
    if choice == "suggested":
        chosen = _suggested(settings, dataset, start)
    else:
        held = np.sort(np.concatenate(start.clients))
        known = held[dataset.train.labels[held] != UNLABELLED]
        chosen = np.sort(stream(plan.seed, "labels").permutation(known)[: plan.num_labels])
    server = labels_at_server(dataset, chosen, plan)
    clients = tuple(np.setdiff1d(held, server) for held in start.clients)
    if len(chosen) < plan.num_labels or not all(map(len, clients)):
        advice = f"under label-choice = {choice!r}, some clients have too few images; lower it."
        raise setting_error("num-labels", plan.num_labels, advice)
    labelled = np.setdiff1d(chosen, server)
    return dataclasses.replace(start, server=server, clients=clients, labelled=labelled)


def _suggested(settings: Settings, dataset: Dataset, start: Partition) -> Indices:
    """Return the batch that ``suggest`` proposes where nobody has a label yet."""
    learner = Learner(Experiment(settings, lambda _: (settings, dataset, start)), is_client=False)
    learner.require_features("label-choice", "suggested")
    splits = [dataset.train.take(held) for held in start.clients]
    features = [learner.features(split.images).cpu().numpy() for split in splits]
    pools = [Pool(each, np.zeros(len(each), bool)) for each in features]
    standings = [Standing(None, split.labels == UNLABELLED) for split in splits]
    count, rng, orders = settings.num_labels, stream(settings.seed, "survey"), None
    if not (settings.is_private or settings.has_secure_sums):
        orders = survey.orders_for(survey.LocalSites(pools, standings), count, features[0][:0], rng)
    orders = orders or survey.orders_alone(range(len(pools)), count, rng)
    chosen = [start.clients[k][pools[k].choose(orders[k], standings[k])] for k in orders]
    return np.sort(np.concatenate(chosen))

"""What the cloud of a deployment holds, when its clients bring their own files."""

import dataclasses
import functools
import math

import numpy as np

from fedflower.config import defaults
from fedflower.config.consistency import require_few_epochs, require_fit_for_data
from fedflower.config.paths import NO_DATA
from fedflower.config.settings import Settings
from fedflower.data.dataset import Dataset, Split, moments_of
from fedflower.data.files.decoders import DEFAULT_SIDE
from fedflower.data.partition.indices import Partition
from fedflower.data.partition.partitioner import choose_labels, label_candidates, set_aside
from fedflower.errors import setting_error
from fedflower.experiment.allocation import (
    all_labelled,
    allocate,
    ancestors,
    dataset_of,
    side_of,
    start_shape,
)
from fedflower.experiment.sides import require_unseen_by_clients

MAX_LISTED_CLASSES = 10_000


def allocate_at_cloud(settings: Settings) -> tuple[Settings, Dataset, Partition]:
    """Return what ``allocate`` does. Of the cloud's own files, none goes to a client."""
    if not settings.has_user_data:
        return allocate(settings)
    nothing = server = validation = np.empty(0, np.int64)
    for_cloud = functools.partial(defaults.for_cloud, is_supervised=all_labelled(settings))
    if settings.dataset == NO_DATA:
        settings = settings.with_defaults(for_cloud(settings, 0))
        dataset = dataclasses.replace(
            _without_data(settings), reader=settings.data_reader, ancestors=ancestors(settings)
        )
    else:
        dataset = dataset_of(settings)
        pool, validation = set_aside(dataset, settings.fraction_validation, settings.seed)
        candidates = label_candidates(dataset, pool, "server")
        settings = settings.with_defaults(for_cloud(settings, len(candidates)))
        if settings.labels_at != "clients":
            if settings.num_labels > len(candidates):
                advice = f"the cloud has {len(candidates)} labelled training images."
                raise setting_error("num-labels", settings.num_labels, advice)
            server = choose_labels(dataset, candidates, settings.num_labels, settings.seed)
    require_fit_for_data(settings, len(dataset.classes), math.prod(dataset.shape))
    require_few_epochs(settings, 0, len(server))
    if settings.edges > settings.clients:
        raise setting_error(
            "edges", settings.edges, f"each needs one of the {settings.clients} clients."
        )
    edge = np.arange(settings.clients) * settings.edges // settings.clients  # until they join
    partition = Partition(server, (nothing,) * settings.clients, edge, nothing, validation)
    require_unseen_by_clients(settings, dataset.ancestors)
    return settings, dataset, partition


def _without_data(settings: Settings) -> Dataset:
    classes = settings.class_names
    least = 0 if settings.suggest and not settings.init else 2
    if not least <= len(classes) <= MAX_LISTED_CLASSES or len(set(classes)) < len(classes):
        advice = f"a cloud without data must list 2 to {MAX_LISTED_CLASSES:,}, each once: cat,dog."
        advice += "" if classes else " To learn which images to label first, add --suggest 30."
        raise setting_error("classes", settings.classes or "", advice)
    if settings.labels_at != "clients":
        advice = "a cloud without data has no labels; use clients."
        raise setting_error("labels-at", settings.labels_at, advice)
    side, channels = side_of(settings) or DEFAULT_SIDE, 1 if settings.colour == "grey" else 3
    shape = start_shape(settings) or (channels, side, side)
    empty = Split(np.empty((0, *shape), np.uint8), np.empty(0, np.int64))
    mean, std = moments_of(empty.images)
    pixel_range = settings.pixel_bounds
    return Dataset(empty, empty, classes, mean, std, False, pixel_range=pixel_range)

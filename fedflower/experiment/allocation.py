"""From settings to the data set and its partition, without Flower.

The data determines some settings: a folder for each client fixes ``clients``, and twelve
images are too few for the default ten clients. Such a setting follows the data unless it was given.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedflower.config import defaults
from fedflower.config.consistency import require_few_epochs, require_fit_for_data
from fedflower.config.paths import NO_DATA
from fedflower.config.settings import (
    FIELDS,
    DataSettings,
    Layer,
    LearningSettings,
    Settings,
)
from fedflower.core.import_paths import is_plugin
from fedflower.core.memo import remembered
from fedflower.core.plugins import METHOD_ARGUMENTS, load
from fedflower.core.registry import check
from fedflower.core.specs import name_of
from fedflower.core.version import READER
from fedflower.data.dataset import SERVER, UNLABELLED, Dataset, Shape, Sides, moments_of
from fedflower.data.files.reading import Reading
from fedflower.data.loading import load_dataset
from fedflower.data.partition.indices import Partition
from fedflower.data.partition.partitioner import Plan, label_candidates, make_partition, set_aside
from fedflower.data.partition.schemes import LABEL_PARTITIONS, PARTITIONS
from fedflower.errors import setting_error
from fedflower.experiment.sides import ancestors_of, require_unseen_in_simulation
from fedflower.runs.contents import PARTITION
from fedflower.runs.settings import with_reader_of_partition
from fedflower.runs.start import Start


def dataset_of(settings: Settings, **changes: Any) -> Dataset:
    """Load the data set that the settings name. ``changes`` go to its ``Reading``."""
    if settings.dataset == NO_DATA:
        raise setting_error(
            "dataset", NO_DATA, "only a deployed cloud can do without data; name some."
        )
    earlier = _earlier_classes(settings)
    listed = settings.class_names if settings.has_user_data else ()
    reading = dataclasses.replace(
        reading_of(settings),
        layout=settings.layout,
        image_size=side_of(settings),
        shape=start_shape(settings),
        validation=bool(settings.early_stop and not settings.fraction_validation),
        ancestors=ancestors(settings),
        needs_classes=bool(settings.init or not settings.suggest),
        earlier_classes=earlier,
        added_classes=tuple(name for name in listed if name not in earlier),
    )
    source = settings.dataset, settings.data_dir, dataclasses.replace(reading, **changes)
    # A repr does not tell ancestors or functions apart, and a plug-in is called by each node.
    is_plain = not (settings.init or "only" in changes or is_plugin(settings.dataset))
    return remembered("dataset", repr(source) if is_plain else None, lambda: load_dataset(*source))


def _earlier_classes(settings: Settings) -> tuple[str, ...]:
    return tuple(Start.read(settings.init).classes or ()) if settings.init else ()


def ancestors(settings: Settings) -> Sides:
    """Return the sides that images had for the model in ``init``. Released runs ignored them."""
    init = settings.init if settings.data_reader == READER else None
    return ancestors_of(init, settings, dataset_of)


def reading_of(settings: DataSettings) -> Reading:
    """Return how the settings have any node's files read, whatever their layout and size."""
    return Reading(
        labels=settings.labels,
        resize=settings.resize,
        pixel_range=settings.pixel_bounds,
        fraction_test=settings.fraction_test,
        damaged=settings.damaged,
        data_reader=settings.data_reader,
    )


def start_shape(settings: Settings) -> Shape | None:
    """Return the shape of the images that the model in ``init`` takes, if that is known."""
    if not (known := settings.init and Start.read(settings.init).input):
        return None
    channels, height, width = known["shape"]
    return channels, settings.image_size or height, settings.image_size or width


def side_of(settings: Settings) -> int | None:
    """Return the side to decode images at. A timm model enlarges a named set's itself."""
    if name_of(settings.model) != "timm" or (settings.image_size and settings.has_user_data):
        return settings.image_size
    from fedflower.learning.models.pretrained import timm_model  # late, since it imports torch

    named = timm_model(settings.model)
    return named.side if named and settings.has_user_data else None


def allocate(settings: Settings) -> tuple[Settings, Dataset, Partition]:
    """Return the settings completed from the data, the data set, and its partition."""
    settings, dataset, partition = _partitioned(*simulated_data(settings))
    if _hides_pixels(settings):
        mean, std = moments_of(dataset.train.take(partition.server).images)
        dataset = dataclasses.replace(dataset, mean=mean, std=std)
    return settings, dataset, partition


def simulated_data(settings: Settings) -> tuple[Settings, Dataset]:
    """Return the settings with the reader of any saved partition, and the data set to divide."""
    settings = with_reader_of_partition(settings)
    changes = {"fits_range": False} if _hides_pixels(settings) else {}
    return settings, dataset_of(settings, **changes)


def _hides_pixels(settings: Settings) -> bool:
    """No noise covers the scale and the normalisation, so the clients' pixels must not set them."""
    return settings.is_private and settings.has_user_data and settings.data_reader == READER


def _partitioned(settings: Settings, dataset: Dataset) -> tuple[Settings, Dataset, Partition]:
    _require_labels_of_added_classes(settings, dataset)
    if path := settings.saved_partition:
        partition = Partition.load(path / PARTITION if path.is_dir() else path, dataset)
        settings = _as_saved(settings, partition, dataset)
    else:
        settings = _fitted(settings, dataset)
    require_fit_for_data(settings, len(dataset.classes), math.prod(dataset.shape))
    if not path:
        partition = _new_partition(settings, dataset)
        notes = (*dataset.notes, *_warnings(settings, dataset, partition))
        dataset = dataclasses.replace(dataset, notes=notes)
    require_unseen_in_simulation(settings, dataset, partition.validation)
    require_few_epochs(settings, max(map(len, partition.clients)), len(partition.server))
    return settings, dataset, partition


def _require_labels_of_added_classes(settings: Settings, dataset: Dataset) -> None:
    """Refuse a listed class that no simulated client could have labels of."""
    if not settings.classes:
        return
    labelled = {dataset.classes[k] for k in set(dataset.train.labels) - {UNLABELLED}}
    for name in set(settings.class_names) - labelled - set(_earlier_classes(settings)):
        advice = f"no image has the class {name!r}; only a deployment's clients can bring more."
        raise setting_error("classes", settings.classes, advice)


def _new_partition(settings: Settings, dataset: Dataset) -> Partition:
    for key, spec, schemes in (
        ("partition", settings.partition, PARTITIONS),
        ("label-partition", settings.label_partition, LABEL_PARTITIONS),
    ):
        if not is_plugin(spec):
            check(key, spec, schemes)
    if settings.edges > settings.clients:
        raise setting_error(
            "edges",
            settings.edges,
            f"each edge needs a client, and clients = {settings.clients}; use at most "
            f"{settings.clients} edges, or more clients.",
        )
    plan = {field.name: getattr(settings, field.name) for field in dataclasses.fields(Plan)}
    balanced = make_partition(dataset, Plan(**plan))  # which checks the plan
    if settings.label_choice == "balanced" or not settings.num_labels:
        return balanced
    from fedflower.experiment.label_choice import with_chosen_labels  # late: it imports torch

    return with_chosen_labels(settings, dataset, Plan(**plan))


def all_labelled(settings: LearningSettings) -> bool:
    """Tell whether the method gives clients a label for every image."""
    if is_plugin(settings.method):
        loss = load("method", settings.method).bound(METHOD_ARGUMENTS)
        return bool(getattr(loss, "supervised", False))
    return name_of(settings.method) == "supervised"


def _warnings(settings: Settings, dataset: Dataset, partition: Partition) -> Iterator[str]:
    """Yield a warning for each setting that the user's files override or leave without effect."""
    train, held = dataset.train, np.concatenate(partition.clients)
    if settings.partition not in ("iid", FIELDS["partition"].default):
        if dataset.client_names:
            yield f"partition = {settings.partition!r} is not used: the client folders replace it"
        elif UNLABELLED in train.labels[held]:
            yield f"partition = {settings.partition!r} needs classes: other images are split IID"
    if settings.label_partition != "iid" and len(held) - len(partition.labelled) < settings.clients:
        yield "label-partition is not used: nearly all images have a label, so partition decides"
    used = np.concatenate([held, partition.server, partition.validation])
    if train.owners is not None and (unused := np.sum(np.delete(train.owners, used) == SERVER)):
        yield f"{unused:,} images of the server folder go unused: it trains on kept labels alone"
    labelled = set(train.labels[np.append(partition.server, partition.labelled)])
    if labelled and not all_labelled(settings):
        for number in sorted(set(range(len(dataset.classes))) - labelled):
            yield f"no label of the class {dataset.classes[number]!r} is kept: it cannot be learnt"


def _as_saved(settings: Settings, partition: Partition, dataset: Dataset) -> Settings:
    at_server, at_clients = len(partition.server), len(partition.labelled)
    facts: dict[str, object] = {
        "clients": len(partition.clients),
        "edges": int(partition.edge.max()) + 1,
        "num-labels": at_server + at_clients,
    }
    if at_server or at_clients:
        facts["labels-at"] = "clients" if not at_server else "both" if at_clients else "server"
    if bool(settings.fraction_validation) != bool(len(partition.validation)):
        facts["fraction-validation"] = round(len(partition.validation) / len(dataset.train), 4)
    _require_as_given(settings, facts, "the saved partition has")
    return settings.with_defaults(facts)


def _fitted(settings: Settings, dataset: Dataset) -> Settings:
    if dataset.client_names:
        _require_as_given(settings, {"clients": len(dataset.client_names)}, "the folders make it")
    pool, _ = set_aside(dataset, settings.fraction_validation, settings.seed)
    has_server = dataset.train.owners is not None and SERVER in dataset.train.owners
    holdings = defaults.Holdings(
        classes=len(dataset.classes),
        images=len(pool),
        labels=len(label_candidates(dataset, pool, "both")),
        server_labels=len(label_candidates(dataset, pool, "server")) if has_server else None,
        client_folders=len(dataset.client_names),
    )
    values = defaults.for_data(settings, holdings, is_supervised=all_labelled(settings))
    return settings.with_defaults(values)


def _require_as_given(settings: Settings, facts: Layer, source: str) -> None:
    for key, value in settings.given.items():
        if facts.get(key, value) != value:
            advice = f"{source} {facts[key]!r}; use that, or leave the setting out."
            raise setting_error(key, value, advice)

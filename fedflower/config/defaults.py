"""Every default that depends on other settings, on the model to start from, or on the data.

Each function returns values for ``Settings.with_defaults``, so none overrides what the user gave.
"""

from typing import NamedTuple

from fedflower.config.paths import NO_DATA
from fedflower.config.settings import (
    FIELDS,
    UNSET,
    USUAL_ATTACKERS,
    Layer,
    LearningSettings,
    Settings,
)
from fedflower.core.specs import name_of, pairs_of

FOR_ONE_TIER = {"edges": 1, "edge-rounds": 1}  # a Flower strategy knows no edges
# A run's config.toml marks these where nobody gave them, so that other data decides them anew.
OF_THE_DATA = (
    "num-labels",
    "labels-at",
    "clients",
    "edges",
    "server-steps",
    "classes",
    "pixel-range",
)
DERIVED = "derived"


class Holdings(NamedTuple):
    """What a data set has to partition. ``server_labels`` is ``None`` without a server folder."""

    classes: int
    images: int
    labels: int
    server_labels: int | None
    client_folders: int


def derived_in(settings: Settings) -> list[str]:
    """Return, as ``key=value``, the values that the data or ``init`` was left to decide."""
    values = settings.as_config()
    return [
        f"{k}={values[k]}" for k in OF_THE_DATA if k not in settings.given and values[k] != UNSET
    ]


def for_settings(given: Layer) -> dict[str, object]:
    """Return the defaults that follow from the given settings alone."""
    values = for_groups(given) if name_of(str(given.get("strategy"))) == "grouped" else {}
    if name_of(str(given.get("model"))) == "timm":
        values["resize"] = "crop"
        is_random = "weights=none" in str(given["model"]).replace(" ", "").lower()
        means_to_fine_tune = given.keys() & {"lr", "optimizer", "init"}
        if not (is_random or means_to_fine_tune):
            values["trainable"] = "head"
    if name_of(str(given.get("method"))) == "gaussian-mixture":
        values["edge-rounds"] = 1  # another would only send the same sums again
    if name_of(str(given.get("optimizer"))) == "adamw":
        values["lr"] = 0.001
    if given.get("attack", "none") != "none" and str(given.get("hostile-edges", 0)) == "0":
        values["fraction-attackers"] = USUAL_ATTACKERS
    return values


def for_groups(given: Layer) -> dict[str, object]:
    """Return the defaults that SSFL defines for its groups: the server trains as a client does."""
    values: dict[str, object] = {"edge-rounds": 1, "edge-rule": "mean", "cloud-rule": "mean"}
    if "local-epochs" in given:
        return values | {"server-epochs": given["local-epochs"]}
    return values | {"server-steps": given.get("local-steps", FIELDS["local-steps"].default)}


def for_data(settings: Settings, data: Holdings, *, is_supervised: bool) -> dict[str, object]:
    """Return the defaults of a simulation.

    A named data set is an experiment with a few labels. Of the user's data every label is used,
    and stays with whoever has it. A supervised method gives clients their labels by itself.
    """
    given = settings.given
    if not settings.has_user_data:
        holders = 2 if settings.labels_at == "both" else 1
        few = 0 if is_supervised else max(settings.num_labels, holders * data.classes)
        return {"num-labels": few, "edges": min(settings.edges, settings.clients)}
    labels_at: str = settings.labels_at
    labels = 0
    if data.server_labels or not is_supervised:
        labels_at = labels_at if "labels-at" in given else _holder(data, "num-labels" in given)
        labels = data.labels
    if labels and data.server_labels is not None and labels_at != "both":
        labels = data.server_labels if labels_at == "server" else labels - data.server_labels
    labels = settings.num_labels if "num-labels" in given else labels
    at_server = {"server": labels, "both": max(labels // 2, data.classes), "clients": 0}[labels_at]
    clients = data.client_folders or max(1, min(settings.clients, data.images - at_server))
    edges = min(settings.edges, settings.clients if "clients" in given else clients)
    values = {"labels-at": labels_at, "num-labels": labels, "clients": clients, "edges": edges}
    if labels_at == "both" and data.server_labels:
        return values | _server_steps(settings, share=data.server_labels / data.labels)
    return values


def _server_steps(settings: LearningSettings, share: float) -> dict[str, object]:
    """Return fewer steps for a server with a small share of the labels, which it would overfit."""
    usual = FIELDS["server-steps"].default
    return {"server-steps": max(1, round(usual * share))} if settings.server_steps == usual else {}


def _holder(data: Holdings, is_experiment: bool) -> str:
    """Return who holds the labels of the user's data."""
    if data.server_labels is not None:
        if not data.server_labels:
            return "clients"
        return "server" if is_experiment or data.server_labels == data.labels else "both"
    has_unlabelled = data.labels < data.images
    if data.client_folders:
        return "server" if is_experiment and not has_unlabelled else "clients"
    return "server" if is_experiment or has_unlabelled else "clients"


def for_cloud(settings: Settings, labels: int, *, is_supervised: bool) -> dict[str, object]:
    """Return the defaults of a cloud with this many labels, whose clients bring their own files."""
    values: dict[str, object] = {"edges": min(settings.edges, settings.clients)}
    if settings.dataset == NO_DATA:
        # An evaluation has neither noise nor a mask.
        evaluating = 0.0 if settings.is_private or settings.has_secure_sums else 1.0
        return values | {"labels-at": "clients", "fraction-evaluate": evaluating}
    if is_supervised:  # the clients' labels are not counted yet, but all their images have one
        values |= _server_steps(settings, share=0)
    return values | {"labels-at": "both", "num-labels": labels}


def for_fine_tuning(given: Layer) -> dict[str, object]:
    """Return the defaults for training pretrained weights, which SGD at 0.1 would ruin."""
    if "lr" in given:
        return {}  # the rate was chosen for the optimiser as it stands
    if not given.keys() & {"optimizer", "momentum"}:
        return {"optimizer": "adamw,backbone=0.0003", "lr": 0.01}
    optimizer = str(given.get("optimizer", "sgd"))
    has_two_rates = any(pair.strip().startswith("backbone") for pair in pairs_of(optimizer))
    return {"lr": 0.01 if has_two_rates or name_of(optimizer) == "sgd" else 3e-5}

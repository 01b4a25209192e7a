"""The one definition of every setting. Flags, files, presets and docs all derive from it.

The defaults are the ``digits`` demo.
"""

import os
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fedflower.config.paths import (
    NAMED_SETS,
    NO_DATA,
    Location,
    PartitionOrPath,
    Pluggable,
    SetOrPath,
)
from fedflower.core.import_paths import is_plugin
from fedflower.core.registry import name_of
from fedflower.errors import setting_error

Value = bool | int | float | str
UNSET = ""  # TOML and Flower's run-config have no null

# Settings that say one thing in two ways: the first has a default, the second replaces it.
ALTERNATIVES = (
    ("local-steps", "local-epochs"),
    ("server-steps", "server-epochs"),
    ("fraction-train", "clients-per-round"),
)
# What a resume may change: how long the run is and where it runs, but not what it learns.
RESUMABLE = (
    *("rounds", "deadline", "data-dir", "dataset"),
    *("engine", "workers", "ray-address", "threads", "device", "precision"),
    *("baseline", "report", "callbacks"),
)
SIMULATION_ONLY = (
    *("attack", "fraction-attackers", "attacker-placement", "hostile-edges"),
    *("fraction-dropouts", "fraction-stragglers", "engine", "workers", "ray-address"),
)
DEMO_KEYS = {*RESUMABLE, "seed", "out"} - {"rounds"}  # with only these, a run is the demo
USUAL_ATTACKERS = 0.2
MAX_DEFAULT_WORKERS = 8  # each holds its own copy of torch, and on a GPU its own context


def grouped_defaults(given: dict[str, object]) -> dict[str, object]:
    """Return the given settings with the defaults that SSFL defines for its groups."""
    given = {"edge-rounds": 1, "edge-rule": "mean", "cloud-rule": "mean"} | given
    if not given.keys() & {"server-steps", "server-epochs"}:
        unit = "epochs" if "local-epochs" in given else "steps"
        given[f"server-{unit}"] = given.get(f"local-{unit}", FIELDS["local-steps"].default)
    return given


def _setting(default: Value | None, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Settings(BaseModel):
    """A whole experiment. Keys are kebab-case outside Python."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        allow_inf_nan=False,
        extra="forbid",
        frozen=True,
    )

    # Data
    dataset: SetOrPath = _setting(
        "digits", f"{', '.join(NAMED_SETS)}; your own folder or .npz; for a cloud, none."
    )
    data_dir: Location | None = _setting(
        None, "Where named data sets lie or are downloaded to; unset: ~/.cache/fedflower."
    )
    layout: Literal["auto", "classes", "clients"] = _setting(
        "auto", "What the top folders of your own data are."
    )
    image_size: int | None = _setting(
        None,
        "Side that your own images are resized to; unset: theirs if one and small, else 32.",
        ge=4,
        le=1024,
    )
    classes: str | None = _setting(None, "For a cloud with dataset none: the classes, as cat,dog.")
    colour: Literal["rgb", "grey"] = _setting("rgb", "For such a cloud: what images are read as.")
    fraction_test: float = _setting(
        0.2, "Share of your own labelled images to test on, if they have no test split.", gt=0, lt=1
    )
    fraction_validation: float = _setting(
        0.0, "Share of training data to score on in place of the test split.", ge=0, lt=1
    )
    num_labels: int = _setting(
        10, "Samples that keep their label; under supervised 0, and with own data it depends.", ge=0
    )
    labels_at: Literal["server", "clients"] = _setting("server", "Who holds those samples.")
    label_partition: Pluggable = _setting("iid", "How clients share them: iid or two-classes.")
    partition: PartitionOrPath = _setting(
        "skew,r=0.4",
        "Who holds what: iid, skew, dirichlet, shards, classes, unequal; or a saved .npz.",
    )

    # Federation
    clients: int = _setting(10, "Number of clients.", ge=1)
    edges: int = _setting(2, "Number of edge servers; under grouped, of groups.", ge=1)
    edge_assignment: str = _setting(
        "blocks", "Who is behind which edge: blocks, random, listed, edge-iid, edge-non-iid."
    )
    strategy: Pluggable = _setting(
        "hierarchical", "hierarchical, SSFL's grouped, or a Flower strategy as a plug-in."
    )
    rounds: int = _setting(25, "Cloud rounds.", ge=1)
    edge_rounds: int = _setting(
        2, "Edge rounds in a cloud round; under grouped, periods (1).", ge=1
    )
    fraction_train: float | None = _setting(
        1.0, "Share of each edge's clients drawn for an edge round.", gt=0, le=1
    )
    clients_per_round: int | None = _setting(
        None, "Clients drawn in all, in place of a share.", ge=1
    )
    fraction_evaluate: float = _setting(
        0.0, "Share of clients that score each round's model on their own test data.", ge=0, le=1
    )
    edge_rule: Pluggable = _setting(
        "weighted-mean",
        "How an edge combines updates: weighted-mean, mean, trimmed-mean, median, krum, "
        "multi-krum or geometric-median, after any of clip+ and nnm+.",
    )
    cloud_rule: Pluggable = _setting("weighted-mean", "How the cloud combines the edges' updates.")
    cloud_momentum: float = _setting(0.0, "Momentum on the cloud's update.", ge=0, lt=1)
    client_compression: str = _setting(
        "none", "On the uplink from clients: none, sparsify or stochastic-rounding."
    )
    edge_compression: str = _setting("none", "The same on the uplink from edges.")
    too_few: Literal["skip", "error", "mean"] = _setting(
        "skip", "What a tier does with fewer updates than its rule needs."
    )
    deadline: float = _setting(3600.0, "Seconds to wait for a reply.", gt=0)
    edge_quorum: int = _setting(1, "Sound replies that an edge needs, or it sits out.", ge=1)
    cloud_quorum: int = _setting(1, "Edges that the cloud needs, or the round is lost.", ge=1)

    # Simulated faults
    attack: Pluggable = _setting(
        "none",
        "none, sign-flip, gaussian, label-flip, nan, inflate-count, alie or inner-product; "
        "join by +.",
    )
    fraction_attackers: float = _setting(
        0.0, f"Share of all clients that attack; with an attack, {USUAL_ATTACKERS}.", ge=0, le=1
    )
    attacker_placement: str = _setting("spread", "spread over the edges, random, or packed.")
    hostile_edges: int = _setting(0, "Edges that attack the cloud.", ge=0)
    fraction_dropouts: float = _setting(0.0, "Chance that a drawn client fails.", ge=0, le=1)
    fraction_stragglers: float = _setting(0.0, "Chance that it misses the deadline.", ge=0, le=1)

    # Learning
    model: Pluggable = _setting(
        "cnn", "cnn, lenet, logistic, mlp, emnist-cnn, cifar-cnn, resnet9, resnet18 or wrn28."
    )
    method: Pluggable = _setting(
        "alternate", "alternate, consistency, self-training, supervised or labels-only."
    )
    augment: str = _setting(
        "standard,chance=1,cutout=0.3", "Weak and strong views: standard, or none."
    )
    local_steps: int | None = _setting(10, "A client's SGD steps in an edge round.", ge=1)
    local_epochs: float | None = _setting(None, "Passes over its data, in place of steps.", gt=0)
    batch_size: int = _setting(32, "Samples in a step.", ge=1, le=2**20)
    lr: float = _setting(0.1, "Learning rate.", gt=0, le=1e30)
    lr_schedule: str = _setting("cosine", "constant, cosine, ssfl-cosine, exponential or step.")
    warmup_rounds: float = _setting(0.0, "Cloud rounds in which the rate climbs from 0.", ge=0)
    momentum: float = _setting(0.9, "Nesterov momentum, from zero in each message.", ge=0, lt=1)
    weight_decay: float = _setting(5e-4, "Weight decay on all parameters.", ge=0, le=1e30)
    clip_norm: float = _setting(1.0, "Largest gradient norm in a step; 0 is no limit.", ge=0)
    pretrain_steps: int = _setting(100, "The server's steps on its labels before round 1.", ge=0)
    server_steps: int | None = _setting(
        20, "The server's steps on its labels in a cloud round; under grouped, in a period.", ge=0
    )
    server_epochs: float | None = _setting(None, "Passes over them, in place of steps.", gt=0)
    server_batch_size: int | None = _setting(
        None, "Samples in its steps; unset: batch-size.", ge=1, le=2**20
    )
    server_views: Literal["weak", "strong"] = _setting("strong", "The views that it trains on.")

    # Measuring
    baseline: Literal["yes", "no"] = _setting(
        "no", "Also train on the labels alone, to see what the rest adds; in the demo, yes."
    )
    report: Literal["yes", "no"] = _setting("yes", "Write report.html at the end.")
    callbacks: Pluggable = _setting(
        "none", "Extra callbacks: tensorboard, or your own as FILE.py:NAME; join several by +."
    )
    diagnostics: str = _setting(
        "none",
        "Any of diversity, gradient-diversity, divergence, edge-accuracy, snapshots; join by +.",
    )
    diagnose_every: int = _setting(1, "Cloud rounds between diagnostics; the last has them.", ge=1)
    step_delay: float = _setting(2.0, "Simulated time of a client's step.", ge=0, le=1e30)
    edge_delay: float = _setting(
        33.0, "Simulated time between a client and its edge.", ge=0, le=1e30
    )
    cloud_delay: float = _setting(
        330.0, "Simulated time between an edge and the cloud.", ge=0, le=1e30
    )

    # Running
    engine: Literal["simulation", "in-process"] = _setting(
        "simulation", "Flower's simulation engine, or one client after another in this process."
    )
    workers: int | None = _setting(
        None, "Clients that train at once; unset: cores / threads, at most 8.", ge=1
    )
    ray_address: str | None = _setting(
        None, "HOST:PORT of a Ray cluster to simulate on; unset or local: a private Ray."
    )
    threads: int = _setting(1, "Torch threads for each party.", ge=1, le=1024)
    device: Literal["auto", "cpu", "cuda", "mps"] = _setting("auto", "auto prefers a GPU.")
    precision: Literal["auto", "float32", "bfloat16"] = _setting(
        "auto", "Of the arithmetic in training; auto is bfloat16 on a CUDA GPU that has it."
    )
    seed: int = _setting(0, "Fixes every random draw.", ge=0, lt=2**63)
    keep_checkpoints: int = _setting(3, "How many of the latest checkpoints stay; 0: all.", ge=0)
    out: Location | None = _setting(None, "The run folder; unset: a new one under runs/.")

    @model_validator(mode="before")
    @classmethod
    def _dependent_defaults(cls, given: dict[str, object]) -> dict[str, object]:
        if given.keys() <= DEMO_KEYS and given.get("dataset", "digits") == "digits":
            given = {"baseline": "yes"} | given
        if name_of(str(given.get("strategy"))) == "grouped":
            given = grouped_defaults(given)
        if given.get("attack", "none") != "none" and str(given.get("hostile-edges", 0)) == "0":
            given = {"fraction-attackers": USUAL_ATTACKERS} | given
        return {usual: None for usual, other in ALTERNATIVES if other in given} | given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.warmup_rounds >= self.rounds:
            raise setting_error(
                "warmup-rounds", self.warmup_rounds, f"use fewer than rounds = {self.rounds}."
            )
        if self.keep_checkpoints == 1:
            raise setting_error(
                "keep-checkpoints", 1, "a damaged one needs a spare; use 2 or more, or 0."
            )
        if self.classes and self.dataset != NO_DATA:
            raise setting_error(
                "classes", self.classes, "the data names them; this is for dataset = 'none'."
            )
        self._consistent_faults()
        return self

    def _consistent_faults(self) -> None:
        for key in ("fraction-attackers", "hostile-edges"):
            if self.attack == "none" and (value := self.as_config()[key]):
                raise setting_error(key, value, "say what they do, as in attack = 'sign-flip'.")
        if self.hostile_edges > self.edges:
            raise setting_error(
                "hostile-edges", self.hostile_edges, f"there are {self.edges} edges."
            )
        if self.hostile_edges and self.attack == "label-flip":
            raise setting_error(
                "attack", self.attack, "an edge has no labels; choose another attack."
            )
        if self.fraction_dropouts + self.fraction_stragglers > 1:
            advice = f"with fraction-dropouts = {self.fraction_dropouts}, that is more than all."
            raise setting_error("fraction-stragglers", self.fraction_stragglers, advice)

    @property
    def simulates_faults(self) -> bool:
        """Whether any party is made to attack or to fail."""
        return self.attack != "none" or self.fraction_dropouts + self.fraction_stragglers > 0

    @property
    def fraction_sampled(self) -> float:
        """The share of clients that is drawn for an edge round."""
        wanted = self.clients_per_round
        return wanted / self.clients if wanted else self.fraction_train or 1.0

    @property
    def cluster_address(self) -> str | None:
        """The Ray cluster to attach to. A resume can unset nothing, so it says ``local``."""
        return None if self.ray_address == "local" else self.ray_address

    @property
    def num_workers(self) -> int:
        """The number of workers: as set, or else as many as the cores allow."""
        affinity = getattr(os, "sched_getaffinity", None)
        cores = len(affinity(0)) if affinity else os.cpu_count() or 1
        usual = min(max(1, cores // self.threads), MAX_DEFAULT_WORKERS)
        if self.cluster_address:  # this machine's cores say nothing of the cluster's
            usual = MAX_DEFAULT_WORKERS
        return min(self.workers or usual, self.clients)

    @property
    def own_data(self) -> bool:
        """Whether the data is the user's own: files, or a plug-in's."""
        return name_of(self.dataset) not in NAMED_SETS

    @property
    def saved_partition(self) -> Path | None:
        """The file or run folder that ``partition`` names, if it names one."""
        path = Path(self.partition)
        return path if path.is_absolute() and not is_plugin(self.partition) else None

    def as_config(self) -> dict[str, Value]:
        """Return every setting but ``out``, as ``config.toml`` and a run-config hold them."""
        values = self.model_dump(by_alias=True, exclude={"out"})
        return {key: UNSET if value is None else value for key, value in values.items()}


FIELDS = {field.alias or name: field for name, field in Settings.model_fields.items()}

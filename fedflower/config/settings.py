"""The one definition of every setting. Flags, files, presets and docs all derive from it.

Users see one flat list of keys. Inside, ``Settings`` is made of parts, and a layer takes the part
that it needs. The defaults here are the ``digits`` demo; ``defaults.py`` has those that depend on
other settings or on the data.
"""

import csv
import enum
import typing
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from fedflower.config.consistency import require_consistent
from fedflower.config.paths import (
    NAMED_SETS,
    LabelFiles,
    Location,
    Model,
    PartitionOrPath,
    Pluggable,
    Range,
    SetOrPath,
    parse_range,
)
from fedflower.config.privacy import image_privacy_of, mechanism_of, require_private
from fedflower.config.schedule import require_schedulable
from fedflower.config.secure import require_summable, secure_sums_of
from fedflower.core.import_paths import is_plugin
from fedflower.core.specs import name_of
from fedflower.core.version import READER
from fedflower.data.files.parallel import cores
from fedflower.errors import InputError, choose_from, setting_error

Value = bool | int | float | str
Layer = Mapping[str, object]  # values by their kebab-case keys
UNSET = ""  # TOML and Flower's run-config have no null

# Settings that say one thing in two ways: the first has a default, the second replaces it.
ALTERNATIVES = (
    ("local-steps", "local-epochs"),
    ("server-steps", "server-epochs"),
    ("fraction-train", "clients-per-round"),
)
# A run's config.toml records these. A new run takes them from no flag and no file.
RECORDED = ("format", "data-reader")
USUAL_ATTACKERS = 0.2
MAX_CLIENTS, MAX_COUNT = 10**6, 10**12
MAX_SUGGESTED = 1000  # one page holds their pictures
MAX_DEFAULT_WORKERS = 8  # each holds its own copy of torch, and on a GPU its own context


class Tag(enum.Flag):
    """Who needs a setting, which decides where it is sent and when it may change."""

    SERVER = enum.auto()  # the cloud alone; it is sent nowhere
    CLIENT = enum.auto()  # sent to deployed clients, for their training
    EDGE = enum.auto()  # sent to deployed edges
    PARTITION = enum.auto()  # decides who holds what; sent to clients that use a named data set
    NODE = enum.auto()  # a deployed client's operator may set it
    SIMULATION = enum.auto()  # has no place in a deployment
    RESUMABLE = enum.auto()  # says how long or where a run goes on, so a resume may change it


SERVER, CLIENT, EDGE, PARTITION, NODE, SIMULATION, RESUMABLE = Tag


def overlay(lower: Layer, upper: Layer) -> dict[str, object]:
    """Return two layers of values as one. A key of ``upper`` also replaces its alternative."""
    replaced = {key for pair in ALTERNATIVES if upper.keys() & set(pair) for key in pair}
    return {key: value for key, value in lower.items() if key not in replaced} | dict(upper)


def _setting(default: Value | None, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


def tagged(tags: Tag) -> list[str]:
    """Return the keys of the settings that have any of these tags."""
    return [key for key in FIELDS if _TAGS[key] & tags]


class _Part(BaseModel):
    """Settings that one layer needs. Keys are kebab-case outside Python."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        allow_inf_nan=False,
        extra="forbid",
        frozen=True,
    )

    @property
    def given(self) -> dict[str, object]:
        """The values from the user's flags, file and presets, without any default."""
        return self.model_dump(by_alias=True, exclude_unset=True)


class DataSettings(_Part):
    """Which images are read, and how."""

    dataset: Annotated[SetOrPath, PARTITION | RESUMABLE] = _setting(
        "digits", f"{', '.join(NAMED_SETS)}; your own folder or .npz; for a cloud, none."
    )
    data_dir: Annotated[Location | None, NODE | RESUMABLE] = _setting(
        None, "Where named data sets lie or are downloaded to; unset: ~/.cache/fedflower."
    )
    labels: Annotated[LabelFiles | None, NODE | RESUMABLE] = _setting(
        None, "A CSV, .xlsx or folder of tables with labels, as FILE[,label=COLUMN,group=COLUMN]."
    )
    layout: Annotated[Literal["auto", "classes", "clients"], PARTITION] = _setting(
        "auto", "Whether the top folders of your own data are classes or clients."
    )
    image_size: Annotated[int | None, PARTITION | CLIENT] = _setting(
        None,
        "Side that images are resized to; unset: a timm model's, else theirs up to 64, else 32.",
        ge=4,
        le=1024,
    )
    resize: Annotated[Literal["stretch", "crop", "pad"], PARTITION | CLIENT] = _setting(
        "stretch", "How your own images become square; for a timm model, the default is crop."
    )
    pixel_range: Annotated[Range | None, PARTITION | CLIENT] = _setting(
        None, "Black and white in images of over 8 bits, as 0/4095; unset: from all the images."
    )
    damaged: Annotated[Literal["refuse", "skip"], CLIENT | NODE | RESUMABLE] = _setting(
        "refuse", "Whether unreadable images stop the run, or are listed and left out."
    )
    data_reader: Annotated[int, PARTITION | CLIENT] = _setting(
        READER, "The version of the rules by which the run reads its files.", ge=1, le=READER
    )
    classes: Annotated[str | None, SERVER] = _setting(
        None, "Classes beside those of the cloud's data, as cat,dog; unset: any that init has."
    )
    colour: Annotated[Literal["rgb", "grey"], SERVER] = _setting(
        "rgb", "For a cloud with dataset none: the images' colour mode."
    )
    fraction_test: Annotated[float, PARTITION | CLIENT] = _setting(
        0.2,
        "Share of your own labelled images to test on if you give no test split; may be 0.",
        ge=0,
        lt=1,
    )

    @property
    def has_user_data(self) -> bool:
        """Whether the data is the user's own: files, or a plug-in's."""
        return name_of(self.dataset) not in NAMED_SETS

    @property
    def class_names(self) -> tuple[str, ...]:
        """The names in ``classes``. One with a comma stands in double quotes."""
        [cells] = csv.reader([" ".join((self.classes or "").splitlines())], skipinitialspace=True)
        return tuple(unicodedata.normalize("NFC", x.strip()) for x in cells if x.strip())

    @property
    def pixel_bounds(self) -> tuple[float, float] | None:
        """The two ends of ``pixel-range``."""
        return parse_range(self.pixel_range) if self.pixel_range else None


class FederationSettings(_Part):
    """The size of the federation and the length of the run, on which most other parts build."""

    clients: Annotated[int, PARTITION | CLIENT | EDGE] = _setting(
        10, "Number of clients.", ge=1, le=MAX_CLIENTS
    )
    min_clients: Annotated[int | None, CLIENT | EDGE | RESUMABLE] = _setting(
        None,
        "Clients that a deployment starts with, whatever their ids; unset: clients.",
        ge=1,
        le=MAX_CLIENTS,
    )
    max_clients: Annotated[int | None, CLIENT | EDGE | RESUMABLE] = _setting(
        None,
        "Ids below this may join a deployment at any time; unset: clients.",
        ge=1,
        le=MAX_CLIENTS,
    )
    edges: Annotated[int, PARTITION] = _setting(
        2, "Number of edge servers; under grouped, of groups.", ge=1, le=MAX_CLIENTS
    )
    rounds: Annotated[int, CLIENT | EDGE | RESUMABLE] = _setting(
        25, "Cloud rounds.", ge=1, le=MAX_COUNT
    )
    edge_rounds: Annotated[int, CLIENT | EDGE] = _setting(
        2, "Edge rounds in a cloud round; under grouped, periods (1).", ge=1, le=10**6
    )
    deadline: Annotated[float, EDGE | RESUMABLE] = _setting(
        3600.0, "Seconds to wait for a reply.", gt=0, le=10**9
    )
    seed: Annotated[int, PARTITION | CLIENT | EDGE] = _setting(
        0, "Fixes every random draw but the noise of privacy.", ge=0, lt=2**63
    )

    @property
    def client_limits(self) -> tuple[int, int]:
        """How many clients a deployment starts with, and how many ids it has."""
        most = self.max_clients or max(self.clients, self.min_clients or 0)
        return self.min_clients or min(self.clients, most), most


class PartitionSettings(FederationSettings):
    """Who holds which images and labels."""

    fraction_validation: Annotated[float, PARTITION] = _setting(
        0.0, "Share of training data to evaluate on in place of the test split.", ge=0, lt=1
    )
    early_stop: Annotated[int | None, PARTITION] = _setting(
        None,
        "End after this many rounds without a better validation accuracy; keep the best.",
        ge=1,
        le=MAX_COUNT,
    )
    num_labels: Annotated[int, PARTITION] = _setting(
        10, "Labels that an experiment keeps; for your own data, all; under supervised, 0.", ge=0
    )
    label_choice: Annotated[Literal["balanced", "random", "suggested"], PARTITION | SIMULATION] = (
        _setting(
            "balanced", "Which labels an experiment keeps; suggested: those that suggest proposes."
        )
    )
    suggest: Annotated[int, PARTITION | CLIENT | RESUMABLE] = _setting(
        0,
        "Images to propose for labelling when the run ends; it needs a frozen backbone.",
        ge=0,
        le=MAX_SUGGESTED,
    )
    labels_at: Annotated[Literal["server", "clients", "both"], PARTITION] = _setting(
        "server", "Who holds the labels; for your own data, whoever has them."
    )
    label_partition: Annotated[Pluggable, PARTITION] = _setting(
        "iid", "Partition of the labelled samples over clients: iid or two-classes."
    )
    partition: Annotated[PartitionOrPath, PARTITION] = _setting(
        "skew,r=0.4", "iid; the non-IID skew, dirichlet, shards, classes; unequal; or a saved .npz."
    )
    edge_assignment: Annotated[str, PARTITION] = _setting(
        "blocks", "Assignment of clients to edges: blocks, random, listed, edge-iid, edge-non-iid."
    )

    @property
    def saved_partition(self) -> Path | None:
        """The file or run folder that ``partition`` names, if it names one."""
        path = Path(self.partition)
        return path if path.is_absolute() and not is_plugin(self.partition) else None


class AggregationSettings(FederationSettings):
    """How clients are sampled, and how their updates are sent and combined."""

    strategy: Annotated[Pluggable, SERVER] = _setting(
        "hierarchical",
        "hierarchical (HierFAVG), grouped (SSFL), or a Flower strategy as a plug-in.",
    )
    fraction_train: Annotated[float | None, EDGE] = _setting(
        1.0, "Share of each edge's clients sampled for an edge round.", gt=0, le=1
    )
    clients_per_round: Annotated[int | None, EDGE] = _setting(
        None, "Clients sampled over all edges, in place of fraction-train.", ge=1, le=MAX_CLIENTS
    )
    schedule: Annotated[str, EDGE] = _setting(
        "synchronous",
        "Whom an edge round waits for: synchronous (all), over-select,extra=0.3 (not the "
        "slowest), or the asynchronous buffered,size=K (FedBuff).",
    )
    fraction_evaluate: Annotated[float, CLIENT] = _setting(
        0.0, "Share of clients that evaluate each round's model on their test data.", ge=0, le=1
    )
    edge_rule: Annotated[Pluggable, EDGE] = _setting(
        "weighted-mean",
        "Aggregation at an edge: weighted-mean (FedAvg), mean, or the Byzantine-robust "
        "trimmed-mean, median, krum, multi-krum, geometric-median, centred-clipping, caf; after "
        "any of the filters clip+, arc+, bucketing+ and nnm+.",
    )
    cloud_rule: Annotated[Pluggable, SERVER] = _setting(
        "weighted-mean", "Aggregation at the cloud: any value of edge-rule."
    )
    cloud_momentum: Annotated[float, SERVER] = _setting(
        0.0, "Momentum on the cloud's update.", ge=0, lt=1
    )
    client_compression: Annotated[str, EDGE] = _setting(
        "none", "Compression of clients' updates: none, sparsify or stochastic-rounding."
    )
    edge_compression: Annotated[str, EDGE] = _setting(
        "none", "Compression of edges' updates: none, sparsify or stochastic-rounding."
    )
    too_few: Annotated[Literal["skip", "error", "mean"], EDGE] = _setting(
        "skip", "What a tier does with fewer updates than its rule needs."
    )
    edge_quorum: Annotated[int, EDGE] = _setting(
        1,
        "Minimum valid client replies; with fewer, an edge skips the round.",
        ge=1,
        le=MAX_CLIENTS,
    )
    cloud_quorum: Annotated[int, SERVER] = _setting(
        1, "Minimum valid edge replies; with fewer, the round is lost.", ge=1, le=MAX_CLIENTS
    )
    privacy: Annotated[str, CLIENT | EDGE] = _setting(
        "none",
        "Differential privacy: none; image,epsilon=E,delta=D for each image, by noise at the "
        "clients; or gaussian,clip=C,noise=Z,delta=D[,max-epsilon=E] for each client, by noise at "
        "the edges. repeatable=yes seeds the noise, and claims no epsilon.",
    )
    secure_aggregation: Annotated[str, CLIENT | EDGE] = _setting(
        "no",
        "With yes, an edge learns only the sum of its clients' updates; with yes,group=N, one "
        "sum for each N clients, for a robust edge-rule.",
    )

    @property
    def has_secure_sums(self) -> bool:
        """Whether no server may learn one client's update, size or metrics."""
        return secure_sums_of(self.secure_aggregation) is not None

    @property
    def is_private(self) -> bool:
        """Whether the clients or the edges add noise, and withhold what it does not cover."""
        return mechanism_of(self) is not None

    @property
    def has_image_privacy(self) -> bool:
        """Whether it is the clients that add it."""
        return image_privacy_of(self) is not None

    @property
    def fraction_sampled(self) -> float:
        """The share of clients that is sampled for an edge round."""
        wanted = self.clients_per_round
        return wanted / self.clients if wanted else self.fraction_train or 1.0


class FaultSettings(FederationSettings):
    """Simulated attacks and failures."""

    attack: Annotated[Pluggable, SIMULATION] = _setting(
        "none",
        "Byzantine attack: none, sign-flip, gaussian, label-flip, swap-labels, nan, "
        "inflate-count, alie, inner-product, optimal-alie, optimal-inner-product, "
        "optimal-statistics, min-max, mimic or backdoor; join several by +.",
    )
    fraction_attackers: Annotated[float, SIMULATION] = _setting(
        0.0, f"Share of all clients that attack; with an attack, {USUAL_ATTACKERS}.", ge=0, le=1
    )
    attacker_placement: Annotated[str, SIMULATION] = _setting(
        "spread", "Where attackers sit: spread over the edges, random, or packed."
    )
    hostile_edges: Annotated[int, SIMULATION] = _setting(0, "Edges that attack the cloud.", ge=0)
    fraction_dropouts: Annotated[float, SIMULATION] = _setting(
        0.0, "Chance that a sampled client fails.", ge=0, le=1
    )
    fraction_stragglers: Annotated[float, SIMULATION] = _setting(
        0.0, "Chance that a sampled client misses the deadline.", ge=0, le=1
    )
    client_speeds: Annotated[str, SIMULATION] = _setting(
        "equal", "Clients' speeds in simulated time: equal, or lognormal,sigma=0.6."
    )

    @property
    def simulates_faults(self) -> bool:
        """Whether any client or edge is made to attack or to fail."""
        return self.attack != "none" or self.fraction_dropouts + self.fraction_stragglers > 0


class LearningSettings(_Part):
    """The model, and how the clients and the server train it."""

    model: Annotated[Model, PARTITION | CLIENT | NODE] = _setting(
        "cnn",
        "cnn, lenet, logistic, mlp, emnist-cnn, cifar-cnn, resnet9, resnet18, wrn28; or a "
        "pretrained backbone, as timm,name=resnet18.",
    )
    init: Annotated[Location | None, SERVER] = _setting(
        None, "A run folder or .safetensors file whose model and preprocessing to start from."
    )
    trainable: Annotated[str, CLIENT] = _setting(
        "all",
        "What is trained and sent: all, head, parts of the model as layer4+fc, or lora; for a "
        "pretrained timm model, head unless lr or optimizer is given.",
    )
    send_frozen: Annotated[Literal["yes", "no"], CLIENT] = _setting(
        "no", "Send the model's frozen tensors too, for nodes that cannot build them."
    )
    method: Annotated[Pluggable, PARTITION | CLIENT | NODE] = _setting(
        "alternate",
        "Training on pseudo-labels: alternate (SemiFL), semifl (with its paper's options), "
        "adaptive, fl2, label-shift (for non-IID classes), "
        "consistency or fixmatch, self-training, gaussian-mixture (on a frozen "
        "backbone); on labels: supervised (FedAvg), labels-only.",
    )
    augment: Annotated[Pluggable, CLIENT | NODE] = _setting(
        "standard,chance=1,cutout=0.3", "Weak and strong augmentation: standard, or none."
    )
    local_steps: Annotated[int | None, CLIENT] = _setting(
        10, "A client's SGD steps in an edge round.", ge=1
    )
    local_epochs: Annotated[float | None, CLIENT] = _setting(
        None, "A client's epochs in an edge round, in place of local-steps.", gt=0, le=10**6
    )
    batch_size: Annotated[int, CLIENT] = _setting(32, "Samples in an SGD step.", ge=1, le=2**20)
    optimizer: Annotated[Pluggable, CLIENT | NODE] = _setting(
        "sgd",
        "Optimiser of clients and the server: sgd, adamw, or a plug-in as torch.optim:RMSprop; "
        "for pretrained weights, adamw,backbone=0.0003.",
    )
    lr: Annotated[float, CLIENT] = _setting(
        0.1, "Learning rate; for adamw 0.001, and lower for pretrained weights.", gt=0, le=1e30
    )
    lr_schedule: Annotated[Pluggable, CLIENT | NODE] = _setting(
        "cosine", "Learning-rate schedule: constant, cosine, ssfl-cosine, exponential or step."
    )
    warmup_rounds: Annotated[float, CLIENT] = _setting(
        0.0, "Cloud rounds of linear learning-rate warm-up.", ge=0
    )
    momentum: Annotated[float, CLIENT] = _setting(
        0.9, "SGD's Nesterov momentum, from zero in each message.", ge=0, lt=1
    )
    weight_decay: Annotated[float, CLIENT] = _setting(
        5e-4, "Weight decay on all parameters.", ge=0, le=1e30
    )
    clip_norm: Annotated[float, CLIENT] = _setting(
        1.0, "Largest gradient norm in a step; 0 is no limit.", ge=0
    )
    pretrain_steps: Annotated[int, SERVER] = _setting(
        100, "The server's steps on its labels before round 1.", ge=0
    )
    server_steps: Annotated[int | None, SERVER] = _setting(
        20, "The server's steps on its labels in a cloud round; under grouped, in a period.", ge=0
    )
    server_epochs: Annotated[float | None, SERVER] = _setting(
        None, "The server's epochs in a cloud round, in place of server-steps.", gt=0, le=10**6
    )
    server_batch_size: Annotated[int | None, SERVER] = _setting(
        None, "Batch size of the server's training; unset: batch-size.", ge=1, le=2**20
    )
    server_views: Annotated[Literal["weak", "strong"], SERVER] = _setting(
        "strong", "Augmentation for the server's training."
    )


class OutputSettings(FederationSettings):
    """What a run measures and writes."""

    baseline: Annotated[Literal["auto", "yes", "no"], SERVER | RESUMABLE] = _setting(
        "auto", "Also train on the labels alone, to compare; auto: wherever that can be done."
    )
    report: Annotated[Literal["yes", "no", "images"], SERVER | RESUMABLE] = _setting(
        "yes", "Write report.html at the end; images: with 12 of your own images in it."
    )
    callbacks: Annotated[Pluggable, SERVER | RESUMABLE] = _setting(
        "none", "Extra callbacks: tensorboard, or your own as FILE.py:NAME; join several by +."
    )
    diagnostics: Annotated[str, SERVER] = _setting(
        "none",
        "Any of diversity, gradient-diversity, divergence, edge-accuracy, snapshots; join by +.",
    )
    diagnose_every: Annotated[int, SERVER] = _setting(
        1,
        "Cloud rounds between diagnostics; the last round is always measured.",
        ge=1,
        le=MAX_COUNT,
    )
    step_delay: Annotated[float, SERVER] = _setting(
        2.0, "Simulated time of a client's step.", ge=0, le=1e30
    )
    edge_delay: Annotated[float, SERVER] = _setting(
        33.0, "Simulated time between a client and its edge.", ge=0, le=1e30
    )
    cloud_delay: Annotated[float, SERVER] = _setting(
        330.0, "Simulated time between an edge and the cloud.", ge=0, le=1e30
    )
    keep_checkpoints: Annotated[int, SERVER] = _setting(
        3, "Number of latest checkpoints to keep; 0 keeps all.", ge=0, le=10**6
    )
    whole_model: Annotated[Literal["yes", "no"], SERVER | RESUMABLE] = _setting(
        "yes", "Write model.safetensors even if most of it is a frozen backbone; in a sweep, no."
    )
    out: Annotated[Location | None, SERVER] = _setting(
        None, "The run folder; unset: a new one under runs/."
    )


class EngineSettings(FederationSettings):
    """Where the clients train."""

    engine: Annotated[Literal["simulation", "in-process"], SIMULATION | RESUMABLE] = _setting(
        "simulation", "Flower's simulation engine, or this process alone, without Ray."
    )
    workers: Annotated[int | None, SIMULATION | RESUMABLE] = _setting(
        None,
        "Clients that train at once on Flower's engine; unset: cores / threads, at most 8, and 1 "
        "for a small gaussian-mixture.",
        ge=1,
        le=1024,
    )
    ray_address: Annotated[str | None, SIMULATION | RESUMABLE] = _setting(
        None, "HOST:PORT of a Ray cluster to simulate on; unset or local: a private Ray."
    )
    threads: Annotated[int, CLIENT | NODE | RESUMABLE] = _setting(
        1, "Torch threads for each client and for the server.", ge=1, le=1024
    )
    device: Annotated[Literal["auto", "cpu", "cuda", "mps"], NODE | RESUMABLE] = _setting(
        "auto", "Where torch trains; auto prefers a CUDA GPU, and mps is untested."
    )
    precision: Annotated[Literal["auto", "float32", "bfloat16"], CLIENT | RESUMABLE] = _setting(
        "auto", "Training precision; auto is bfloat16 on a CUDA GPU that supports it."
    )

    @property
    def cluster_address(self) -> str | None:
        """The Ray cluster to attach to. A resume can unset nothing, so it says ``local``."""
        return None if self.ray_address == "local" else self.ray_address

    @property
    def num_workers(self) -> int:
        """The number of workers: as set, or else as many as the cores allow."""
        usual = min(max(1, cores() // self.threads), MAX_DEFAULT_WORKERS)
        if self.cluster_address:  # this machine's cores say nothing of the cluster's
            usual = MAX_DEFAULT_WORKERS
        return min(self.workers or usual, self.clients)


class Settings(
    # Pydantic lists the fields of the last base first.
    EngineSettings,
    OutputSettings,
    LearningSettings,
    FaultSettings,
    AggregationSettings,
    PartitionSettings,
    DataSettings,
):
    """A whole experiment, which is always valid and knows which of its values the user gave."""

    @classmethod
    def of(cls, given: Layer, defaults: Layer) -> Self:
        """Return the settings with these values, or raise ``InputError``."""
        values = overlay(defaults, given)
        values |= {usual: None for usual, other in ALTERNATIVES if values.get(other) is not None}
        try:
            checked = cls.model_validate(values)
        except ValidationError as error:
            raise InputError("\n".join(map(_explain, error.errors()))) from None
        require_consistent(checked)
        require_schedulable(checked)
        require_summable(checked)
        require_private(checked)
        names = {key.replace("-", "_") for key in given}
        return cls.model_construct(names, **checked.model_dump(by_alias=True))

    def with_defaults(self, defaults: Layer) -> Self:
        """Return the settings with these values, wherever the user gave none."""
        return self.of(self.given, overlay(self.model_dump(by_alias=True), defaults))

    def changed(self, values: Layer) -> Self:
        """Return the settings as if the user had also given these values."""
        return self.of(overlay(self.given, values), self.model_dump(by_alias=True))

    @property
    def shows_images(self) -> bool:
        """Whether a report, which people pass on, may hold training images."""
        return self.report == "images" or not self.has_user_data

    def as_config(self) -> dict[str, Value]:
        """Return every setting but ``out``, as ``config.toml`` and a run-config hold them."""
        values = self.model_dump(by_alias=True, exclude={"out"})
        return {key: UNSET if value is None else value for key, value in values.items()}


def _explain(error: ErrorDetails) -> str:
    key, value = str(error["loc"][0]), error["input"]
    if error["type"] == "literal_error":
        advice = choose_from(str(value), typing.get_args(FIELDS[key].annotation))
    elif error["type"] == "value_error":
        advice = f"{error['ctx']['error']}."
    else:
        advice = error["msg"].replace("Input should be", "it must be").split(", ")[0] + "."
    return str(setting_error(key, value, advice))


FIELDS = {field.alias or name: field for name, field in Settings.model_fields.items()}
_TAGS = {key: tag for key in FIELDS for tag in FIELDS[key].metadata if isinstance(tag, Tag)}
if untagged := FIELDS.keys() - _TAGS.keys():
    raise TypeError(f"say with a Tag who needs these settings: {untagged}")

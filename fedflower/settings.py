"""The one definition of every setting. Flags, files, presets and docs all derive from it.

The defaults are the ``digits`` demo.
"""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from fedflower.errors import wrong
from fedflower.parts import name_of

Value = bool | int | float | str
UNSET = ""  # TOML and Flower's run-config have no null

# Settings that say one thing in two ways: the first has a default, the second replaces it.
ALTERNATIVES = (("local-steps", "local-epochs"),)


def _absolute(path: object) -> object:
    """Fix a path now, because workers and a later resume may run in another directory."""
    return str(Path(path).expanduser().absolute()) if isinstance(path, str | Path) else path


Location = Annotated[str, BeforeValidator(_absolute)]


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
    dataset: str = _setting("digits", "digits, mnist or fashion-mnist.")
    data_dir: Location | None = _setting(
        None, "Where named data sets lie or are downloaded to; unset: ~/.cache/fedflower."
    )
    num_labels: int = _setting(
        20, "Samples that keep their label, balanced over classes; 0 under supervised.", ge=0
    )
    labels_at: Literal["server"] = _setting("server", "Who holds those samples.")
    partition: str = _setting("skew,r=0.4", "Who holds what: iid, skew or dirichlet.")
    fraction_validation: float = _setting(
        0.0, "Share of training data to score on in place of the test split.", ge=0, lt=1
    )

    # Federation
    clients: int = _setting(10, "Number of clients.", ge=1)
    edges: int = _setting(2, "Number of edge servers.", ge=1)
    strategy: str = _setting("hierarchical", "How the tiers work together.")
    rounds: int = _setting(20, "Cloud rounds.", ge=1)
    edge_rounds: int = _setting(2, "Edge rounds in each cloud round.", ge=1)
    fraction_train: float = _setting(
        1.0, "Share of each edge's clients drawn for an edge round.", gt=0, le=1
    )
    fraction_evaluate: float = _setting(
        0.0, "Share of clients that score each round's model on their own test data.", ge=0, le=1
    )
    edge_rule: str = _setting(
        "weighted-mean", "How an edge combines updates: weighted-mean, mean, trimmed-mean, median."
    )
    cloud_rule: str = _setting("weighted-mean", "How the cloud combines the edges' updates.")
    cloud_momentum: float = _setting(0.0, "Momentum on the cloud's update.", ge=0, lt=1)
    too_few: Literal["skip", "error", "mean"] = _setting(
        "skip", "What a tier does with fewer updates than its rule needs."
    )
    deadline: float = _setting(3600.0, "Seconds to wait for a reply.", gt=0)

    # Learning
    model: str = _setting("cnn", "cnn or lenet.")
    method: str = _setting("alternate", "alternate, supervised or labels-only.")
    augment: str = _setting("standard", "Weak and strong views: standard, or none.")
    local_steps: int | None = _setting(10, "A client's SGD steps in an edge round.", ge=1)
    local_epochs: float | None = _setting(None, "Passes over its data, in place of steps.", gt=0)
    batch_size: int = _setting(32, "Samples in a step.", ge=1)
    lr: float = _setting(0.03, "Learning rate.", gt=0)
    lr_schedule: str = _setting("cosine", "constant or cosine.")
    momentum: float = _setting(0.9, "Nesterov momentum, from zero in each message.", ge=0, lt=1)
    weight_decay: float = _setting(5e-4, "Weight decay on all parameters.", ge=0)
    clip_norm: float = _setting(1.0, "Largest gradient norm in a step; 0 is no limit.", ge=0)
    pretrain_steps: int = _setting(200, "The server's steps on its labels before round 1.", ge=0)
    server_steps: int = _setting(20, "The server's steps on its labels in a cloud round.", ge=0)
    server_views: Literal["weak", "strong"] = _setting("strong", "The views that it trains on.")

    # Running
    engine: Literal["simulation", "in-process"] = _setting(
        "simulation", "Flower's simulation engine, or one client after another in this process."
    )
    workers: int | None = _setting(
        None, "Clients that train at once; unset: cores / threads, at most 8.", ge=1
    )
    threads: int = _setting(1, "Torch threads for each party.", ge=1, le=1024)
    device: Literal["auto", "cpu", "cuda", "mps"] = _setting("auto", "auto prefers a GPU.")
    seed: int = _setting(0, "Fixes every random draw.", ge=0, lt=2**63)
    keep_checkpoints: int = _setting(3, "How many of the latest checkpoints stay.", ge=2)
    out: Location | None = _setting(None, "The run folder; unset: a new one under runs/.")

    @model_validator(mode="before")
    @classmethod
    def _dependent_defaults(cls, given: dict[str, object]) -> dict[str, object]:
        defaults: dict[str, object] = {
            usual: None for usual, other in ALTERNATIVES if other in given
        }
        if name_of(str(given.get("method"))) == "supervised":
            defaults["num-labels"] = 0
        return defaults | given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.edges > self.clients:
            raise wrong(
                "edges",
                self.edges,
                f"each edge needs a client, and clients = {self.clients}; use at most "
                f"{self.clients} edges, or more clients.",
            )
        return self

    def as_config(self) -> dict[str, Value]:
        """Return every setting but ``out``, as ``config.toml`` and a run-config hold them."""
        values = self.model_dump(by_alias=True, exclude={"out"})
        return {key: UNSET if value is None else value for key, value in values.items()}


FIELDS = {field.alias or name: field for name, field in Settings.model_fields.items()}

"""The options that tiers work by. ``HierarchicalStrategy`` describes each."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from numbers import Integral
from typing import Literal, get_args

from flwr.app import MetricRecord, RecordDict

from ..compression import Compressor
from ..errors import TooFewUpdatesError
from ..messaging.metrics import COUNT_KEY, Limits
from ..rules import min_updates, name_of, require_whole
from ..rules.means import WeightedMean
from ..rules.traits import AnyRule
from ..rules.trimmed import TrimmedMean
from ..secure import MAX_GROUP, MIN_GROUP, groups, messages
from .schedules import Schedule

TooFew = Literal["skip", "error", "mean"]
MetricsFn = Callable[[list[RecordDict], str], MetricRecord]


@dataclass(frozen=True, kw_only=True)
class Privacy:
    """Edges clip each model's change to ``clip``, and add N(0, (noise * clip)²) to their sum.

    With ``repeatable``, the noise follows the seed, so anybody can subtract it.
    """

    clip: float
    noise: float
    repeatable: bool = False


@dataclass(frozen=True, kw_only=True)
class SecureAggregation:
    """An edge learns one sum of its clients' updates, or one for each ``group`` of them.

    Clients that are left over join the groups. An edge that samples 100 or more has groups of 50.
    """

    group: int | None = None

    def __post_init__(self) -> None:
        if self.group is not None and require_whole("group", self.group, MIN_GROUP) > MAX_GROUP:
            raise ValueError(f"group must be from {MIN_GROUP} to {MAX_GROUP}, not {self.group}")

    @property
    def size(self) -> int:
        """The size of the groups that an edge's sample is cut into."""
        return self.group or MAX_GROUP

    @property
    def smallest_sample(self) -> int:
        """The fewest clients that an edge samples."""
        return self.group or MIN_GROUP

    @property
    def least(self) -> int:
        """The fewest updates in any sum, once clients have abstained or dropped out."""
        return messages.threshold_of(self.smallest_sample, MIN_GROUP)

    def sums_of(self, sampled: int) -> int:
        """Return how many sums an edge makes of so many clients."""
        return groups.count_of(sampled, self.size)


class SimulatedSums(SecureAggregation):
    """The same sums without the masks, for a simulation, which holds all the data anyway."""


@dataclass(kw_only=True, eq=False, repr=False)
class Options:
    """What every strategy has. They are its attributes, and are read anew in each cloud round."""

    fraction_train: float = 1.0
    fraction_evaluate: float = 1.0
    client_compression: Compressor | None = None
    min_available_nodes: int | None = None
    edge_quorum: int = 1
    cloud_quorum: int = 1
    too_few: TooFew = "skip"
    buffers: Collection[str] = ()
    window: int | None = None
    seed: int = 0
    min_train_nodes: int = 1
    min_evaluate_nodes: int = 1
    weighted_by_key: str = COUNT_KEY
    arrayrecord_key: str = "arrays"
    configrecord_key: str = "config"
    train_metrics_aggr_fn: MetricsFn | None = None
    evaluate_metrics_aggr_fn: MetricsFn | None = None
    limits: Limits = field(default_factory=Limits)


@dataclass(kw_only=True, eq=False, repr=False)
class EdgeOptions(Options):
    """What an edge needs as well, in the cloud's process or in its own."""

    edge_rounds: int = 1
    edge_rule: AnyRule = field(default_factory=WeightedMean)
    edge_compression: Compressor | None = None
    edge_privacy: Privacy | None = None
    secure_aggregation: SecureAggregation | None = None
    schedule: Schedule | None = None  # without one, an edge round waits for all of its sample

    def updates_of(self, sampled: int) -> int:
        """Return how many updates an edge's rule gets of so many clients."""
        return self.secure_aggregation.sums_of(sampled) if self.secure_aggregation else sampled


def require_valid(options: Options) -> None:
    """Refuse an option that is out of range."""
    train, evaluate, too_few = options.fraction_train, options.fraction_evaluate, options.too_few
    if not 0 < train <= 1:
        raise ValueError(f"fraction_train must be above 0 and at most 1, not {train}")
    if not 0 <= evaluate <= 1:
        raise ValueError(f"fraction_evaluate must be from 0 to 1, not {evaluate}")
    if too_few not in get_args(TooFew):
        raise ValueError(f"too_few must be one of {get_args(TooFew)}, not {too_few!r}")
    if options.window is not None:
        require_whole("window", options.window)
    for name in ("edge_quorum", "cloud_quorum"):
        require_whole(name, getattr(options, name))
    for name in ("min_train_nodes", "min_evaluate_nodes", "seed"):
        require_whole(name, getattr(options, name), least=0)
    require_whole("min_available_nodes", options.min_available_nodes or 0, least=0)


def require_enough(options: Options, names: tuple[str, ...], updates: int, source: str) -> None:
    """Refuse those of the named quorums and rules that so many updates could never satisfy."""
    for name in names:
        value = getattr(options, name)
        if isinstance(value, Integral):
            if updates < int(value):
                advice = (
                    f"there can be only {updates} replies; use at most that, or raise {source}."
                )
                raise TooFewUpdatesError(name, value, advice)
        elif updates < (needed := min_updates(value)) and options.too_few != "mean":
            remedy = "Allow for fewer Byzantine ones"
            if isinstance(value, TrimmedMean):
                remedy = f"Use count={(updates - 1) // 2} or less"
            advice = f"it needs {needed} updates and gets {updates}. {remedy}, or raise {source}."
            raise TooFewUpdatesError(name, name_of(value), advice)

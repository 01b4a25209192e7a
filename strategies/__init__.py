"""Flower strategies for clients behind edge servers, and the rules that they aggregate by.

The names in ``__all__`` are the public interface. This package needs only what Flower installs,
and imports itself by relative names, so that it can be loaded under another name.
"""

from . import flat as flat  # not public, but loads with the package like the rest
from .compression import Sparsify, StochasticRounding, compression_mod
from .errors import RoundError
from .grouped import GroupedStrategy
from .hierarchical import HierarchicalStrategy
from .rules.bucketing import Bucketing
from .rules.caf import CAF
from .rules.centred import CentredClipping
from .rules.filters import AdaptiveRobustClipping, Clip, NearestNeighbourMixing
from .rules.geometric import GeometricMedian
from .rules.krum import Krum
from .rules.means import Mean, WeightedMean
from .rules.trimmed import Median, TrimmedMean
from .tier.options import SecureAggregation
from .tier.secure_mod import secure_aggregation_mod

__all__ = [
    "CAF",
    "AdaptiveRobustClipping",
    "Bucketing",
    "CentredClipping",
    "Clip",
    "GeometricMedian",
    "GroupedStrategy",
    "HierarchicalStrategy",
    "Krum",
    "Mean",
    "Median",
    "NearestNeighbourMixing",
    "RoundError",
    "SecureAggregation",
    "Sparsify",
    "StochasticRounding",
    "TrimmedMean",
    "WeightedMean",
    "compression_mod",
    "secure_aggregation_mod",
]

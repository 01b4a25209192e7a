"""Trying a tier's rule on other updates than it will get, as an adaptive attacker does."""

from collections.abc import Sequence

import numpy as np

from ..messaging import ModelSpec, Update
from ..rules import Vector, min_updates
from ..rules.filters import Chain
from ..rules.means import Mean
from .aggregators import Buffered
from .privacy import PrivateMean
from .rule import TierRule


def try_rule(
    rule: TierRule, spec: ModelSpec, senders: Sequence[Update], changes: Sequence[Vector]
) -> Vector:
    """Return what the rule would make of these senders' changes. Its state stays as it is."""
    counts = [sender.weight for sender in senders]
    if len(changes) < min_updates(rule.rule):
        return Mean()(changes, counts)
    if isinstance(rule.rule, PrivateMean):  # no attacker knows the noise
        return Mean()(list(map(rule.rule.clipped, changes)), counts)
    steps, adapter = rule.spare()
    if adapter is None:
        return np.asarray(Chain(tuple(steps))([each.copy() for each in changes], counts))
    aggregator = Buffered(spec, base := spec.flatten(senders[0].base), steps, adapter)
    for sender, change in zip(senders, changes, strict=True):
        aggregator.add(sender._replace(arrays=spec.unflatten(base, sender.arrays, change)))
    combined, _ = aggregator.finish()
    return np.zeros_like(base) if combined is None else combined

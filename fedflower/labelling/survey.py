"""The server's side of choosing images to label. ``pool.py`` has a site's.

Spherical k-means on the sites' sums maps their images in many small clusters. The batch then
covers those clusters that are far from any label, and whose images the model doubts. A cluster
counts by the root of its size, so that rare classes get their turn. Each chosen cluster goes to a
site that has images there.

No site is trusted. Its sums have a norm of at most 1, its offer counts for at most twice the median
site's, and its share of the batch is limited.
"""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np

from fedflower.data.dataset import Indices, Mask
from fedflower.labelling.pool import SETTLED, Floats, Offer, Order, Pool, Standing, cover, unit

FIRST_CLUSTERS, CLUSTERS = 4, 160
STEPS = 6  # of k-means. The clusters are split in three after each but the last two.
MOST_OF_AN_EVEN_SHARE = 1.25
BUSY = 0.75  # the quantile of a usual site's clusters, above which no site's need counts


class Sites(Protocol):
    """The federation. Each call is one exchange with all its sites."""

    def mean(self) -> Floats | None:
        """Return the mean of ``Pool.mean``, if any came."""

    def sums(self, mean: Floats, centres: Floats) -> Floats | None:
        """Return the total of ``Pool.sums``, if any came."""

    def offers(self, mean: Floats, centres: Floats) -> Mapping[int, Offer]:
        """Return each site's ``Pool.offer``, by its id."""


def orders_for(
    sites: Sites, count: int, labelled: Floats, rng: np.random.Generator
) -> dict[int, Order] | None:
    """Share out a batch, unless too few sites answer. ``labelled`` are the server's features."""
    if (mean := sites.mean()) is None:
        return None
    centres = _clusters(sites, mean, rng)
    if not (len(centres) and (offers := sites.offers(mean, centres))):
        return None
    from scipy.optimize import linear_sum_assignment  # slow to import, like scipy.stats

    ids = sorted(offers)
    need, has_label, closeness, available = _bounded([offers[k] for k in ids])
    has_label[(unit(unit(labelled) - mean) @ centres.T).argmax(axis=1)] = True
    similarity = centres @ centres.T
    known = SETTLED * similarity[has_label].max(axis=0, initial=0)
    limits = _limits(available, count)
    wanted = cover(similarity, np.sqrt(need), known, min(count, limits.sum()))
    places = np.repeat(np.arange(len(ids)), np.minimum(limits, len(wanted)))
    place, cluster = linear_sum_assignment(closeness[places][:, wanted], maximize=True)
    counts = np.bincount(places[place], minlength=len(ids))
    for _ in range(min(count, limits.sum()) - len(wanted)):  # more images than clusters
        counts[(limits - counts).argmax()] += 1
    given = [centres[wanted[np.sort(cluster[places[place] == k])]] for k in range(len(ids))]
    return {site: Order(int(counts[k]), mean=mean, centres=given[k]) for k, site in enumerate(ids)}


def orders_alone(ids: Sequence[int], count: int, rng: np.random.Generator) -> dict[int, Order]:
    """Share out a batch evenly, knowing nothing of the sites."""
    ids = rng.permutation(ids)[:count].tolist()
    share, more = divmod(count, max(len(ids), 1))
    return {
        site: Order(share + (turn < more), (turn + 0.5) / len(ids)) for turn, site in enumerate(ids)
    }


def _clusters(sites: Sites, mean: Floats, rng: np.random.Generator) -> Floats:
    def directions(count: int) -> Floats:
        return unit(rng.standard_normal((count, len(mean)), np.float32))

    centres = directions(FIRST_CLUSTERS)
    for step in range(STEPS):
        sums = sites.sums(mean, centres)
        if sums is None or not (sizes := np.linalg.norm(sums, axis=1)).any():
            return centres[:0]
        centres = unit(sums[np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]])
        if step < STEPS - 2:
            centres = np.tile(centres, (3, 1))[:CLUSTERS]
            centres = unit(centres + 0.01 * directions(len(centres)))
    return centres


def _bounded(offers: Sequence[Offer]) -> tuple[Floats, Mask, Floats, Indices]:
    """Return the clusters' need and whether they have a label, and each site's own figures."""
    need, has_label, closeness, available = map(np.array, zip(*offers, strict=True))
    need, has_label = need.clip(min=0), has_label > 0
    need = need.clip(max=_usual([np.quantile(x[x > 0], BUSY) for x in need if x.any()]))
    totals, clusters = need.sum(axis=1, keepdims=True), need.shape[1]
    need *= np.minimum(1, 2 * _usual(totals[totals > 0]) / totals.clip(min=1e-12))
    most_labelled = max(2 * _usual(has_label.sum(axis=1)), clusters // 4)
    has_label &= has_label.cumsum(axis=1) <= most_labelled
    available = available.clip(0, 2**31).astype(np.int64)
    return need.sum(axis=0), np.asarray(has_label.any(axis=0)), closeness.clip(-1, 1), available


def _usual(values: Iterable[float]) -> float:
    return statistics.median_low([*values] or [0.0])


def _limits(available: Indices, count: int) -> Indices:
    """Return the most that each site may propose. That rises only if the others have too few."""
    share = MOST_OF_AN_EVEN_SHARE * count / max(int(np.count_nonzero(available)), 1)
    most = min(math.ceil(share), math.ceil(count / 2))
    while np.minimum(available, most).sum() < min(count, available.sum()):
        most += 1
    return np.minimum(available, most)


class LocalSites:
    """Sites in this process, for an experiment that chooses its labels before the run."""

    def __init__(self, pools: Sequence[Pool], standings: Sequence[Standing]) -> None:
        self._pools, self._standings = pools, standings

    def mean(self) -> Floats | None:
        """Average the sites' means."""
        means = [mean for mean in map(Pool.mean, self._pools) if mean is not None]
        return np.sum(means, axis=0) / len(means) if means else None

    def sums(self, mean: Floats, centres: Floats) -> Floats | None:
        """Add up the sites' sums."""
        sums = [x for x in (pool.sums(mean, centres) for pool in self._pools) if x is not None]
        return np.sum(sums, axis=0) if sums else None

    def offers(self, mean: Floats, centres: Floats) -> dict[int, Offer]:
        """Return each site's offer."""
        return {k: x.offer(mean, centres, self._standings[k]) for k, x in enumerate(self._pools)}

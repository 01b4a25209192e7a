"""A site's side of choosing images to label. ``survey.py`` has the server's.

A site first ties its images into groups of five similar ones, whatever the server asks. Only a
group's mean features enter a sum. So no difference of two sums shows one image either, as it would
in plain k-means whenever a single image changes its cluster.
"""

import functools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedflower.data.dataset import Indices, Mask

Floats = NDArray[np.floating]

GROUP = 5
MOST_COMPARED = 4000  # images that are compared pairwise; a larger site takes a sample
FULL_VOICE = 30  # groups, below which a site's sums count for less
DOUBT_IN_A_CLUSTER = 0.25  # against an image's similarity to the centre
VARIETY = 0.25  # the same, for its distance from what the site has labelled or chosen
NEAR_COPY = 0.98
SHORTLIST = 20  # typical images, among which a site chooses alone
# How far a label settles its surroundings. Below 1, a cluster that has one can still get another.
SETTLED = 0.9


class Offer(NamedTuple):
    """What a site says of each cluster, and how many images it could propose.

    ``need`` counts its unlabelled images there, weighted by doubt. ``closeness`` is that of its
    nearest group.
    """

    need: Floats
    has_label: Floats
    closeness: Floats
    available: int


@dataclass(frozen=True)
class Order:
    """A site is to propose ``count`` images: one for each of the ``centres``, and others alone.

    ``mean`` is the federation's. ``turn``, from 0 to 1, differs between sites that choose alone.
    """

    count: int
    turn: float = 0.5
    mean: Floats | None = None
    centres: Floats = field(default_factory=lambda: np.empty((0, 0), np.float32))


class Standing(NamedTuple):
    """For each image: a model's doubt about it, and whether an earlier batch had it."""

    doubt: Floats | None = None
    was_proposed: Mask | None = None


class Pool:
    """A site's images, by their features. Copies of an image count as one."""

    def __init__(self, features: Floats, is_labelled: Mask) -> None:
        points = unit(np.nan_to_num(features, posinf=0, neginf=0).astype(np.float32))
        first: dict[bytes, int] = {}
        self._originals = np.array([first.setdefault(x.tobytes(), k) for k, x in enumerate(points)])
        self._rows = np.unique(self._originals)
        self._points, self._is_labelled = points[self._rows], self._in_any_copy(is_labelled)

    def mean(self) -> Floats | None:
        """Return the mean of the groups, if there is one. Its norm is at most 1."""
        return _on_grid(self._groups.mean(axis=0)) if len(self._groups) else None

    def sums(self, mean: Floats, centres: Floats) -> Floats | None:
        """Return the sum of the groups' directions in each cluster, with a norm of at most 1."""
        if not len(self._groups):
            return None
        groups, sums = unit(self._groups - mean), np.zeros_like(centres)
        np.add.at(sums, (groups @ centres.T).argmax(axis=1), groups)
        voice = min(1, math.sqrt(len(groups) / FULL_VOICE))
        return _on_grid(voice * unit(sums.ravel()).reshape(sums.shape))

    def offer(self, mean: Floats, centres: Floats, standing: Standing) -> Offer:
        """Describe the clusters. An image counts in the cluster of the group nearest to it."""
        size, (ranks, is_open) = len(centres), self._ranked(standing)
        if not len(self._groups):
            return Offer(np.zeros(size), np.zeros(size), np.zeros(size), int(is_open.sum()))
        similarity = unit(self._groups - mean) @ centres.T
        group = (self._centred(None) @ unit(self._groups - self._points.mean(axis=0)).T).argmax(1)
        cluster = similarity.argmax(axis=1)[group]
        return Offer(
            need=np.bincount(cluster, is_open * ranks**3, size).astype(float),
            has_label=np.bincount(cluster, self._is_labelled, size).clip(max=1).astype(float),
            closeness=similarity[np.unique(group[is_open])].max(axis=0, initial=-1),
            available=int(is_open.sum()),
        )

    def choose(self, order: Order, standing: Standing) -> Indices:
        """Return the positions of the images to propose."""
        points, (ranks, is_open) = self._centred(order.mean), self._ranked(standing)
        count, chosen = min(order.count, int(is_open.sum())), []
        labelled = _sample(np.flatnonzero(self._is_labelled), MOST_COMPARED)
        known = (points @ points[labelled].T).max(axis=1, initial=0)
        for centre in order.centres[:count]:
            score = (
                points @ centre + DOUBT_IN_A_CLUSTER * ranks - VARIETY * known - (known > NEAR_COPY)
            )
            chosen.append(best := int(np.where(is_open, score, -np.inf).argmax()))
            is_open[best], known = False, np.maximum(known, points @ points[best])
        if lacking := count - len(chosen):
            rows = _sample(np.flatnonzero(is_open), max(MOST_COMPARED, lacking))
            similarity, settled = points[rows] @ points[rows].T, SETTLED * known[rows]
            rows = rows[cover(similarity, ranks[rows] ** 1.5, settled, max(SHORTLIST, lacking))]
            # Sites with like images would all choose alike. So each sorts its shortlist along the
            # same axis, and takes evenly spaced images from its own starting point.
            axis = np.random.default_rng(0).standard_normal(points.shape[1])
            rows = rows[np.argsort(self._points[rows] @ axis)]
            places = (np.arange(lacking) + order.turn) * len(rows) / lacking
            chosen += rows[places.astype(int)].tolist()
        return self._rows[chosen]

    @functools.cached_property
    def _groups(self) -> Floats:
        """The mean features of each group. The tightest are formed first, and none overlap."""
        rows = _sample(np.arange(len(self._points)), MOST_COMPARED)
        if len(rows) < GROUP:
            return np.asarray(self._points[:0])
        points, means = self._centred(None)[rows], []
        similarity, is_free = points @ points.T, np.ones(len(rows), bool)
        tightness = np.partition(similarity, -GROUP, axis=1)[:, -GROUP:].sum(axis=1)
        for seed in np.argsort(-tightness, kind="stable"):
            if is_free[seed] and is_free.sum() >= GROUP:
                members = np.argpartition(np.where(is_free, similarity[seed], -2), -GROUP)[-GROUP:]
                is_free[members] = False
                means.append(self._points[rows[members]].mean(axis=0))
        return np.array(means)

    def _centred(self, mean: Floats | None) -> Floats:
        return unit(self._points - (self._points.mean(axis=0) if mean is None else mean))

    def _in_any_copy(self, mask: Mask) -> Mask:
        return np.isin(self._rows, self._originals[mask])

    def _ranked(self, standing: Standing) -> tuple[Floats, Mask]:
        """Return each image's doubt as a rank from 0 to 1, and whether it may be proposed."""
        doubt, was_proposed = standing
        is_open = ~self._is_labelled
        if was_proposed is not None:
            is_open &= ~self._in_any_copy(was_proposed)
        if doubt is None:
            return np.ones(len(self._rows)), is_open
        from scipy.stats import rankdata  # slow to import, and most runs propose nothing

        return rankdata(np.nan_to_num(doubt[self._rows]), "max") / len(self._rows), is_open


def doubt_of(logits: Floats, is_novel: Mask) -> Floats:
    """Return how near each image's two best classes are. One that fits no class comes first."""
    second, best = np.partition(logits, -2, axis=1)[:, -2:].T
    return np.where(is_novel, 0, second - best)


def cover(similarity: Floats, weights: Floats, known: Floats, count: int) -> Indices:
    """Choose points in turn, each of which most raises all points' similarity to a chosen one.

    This is greedy facility location. ``known`` is the similarity that each point has already.
    """
    known, chosen = known.astype(similarity.dtype), list[int]()
    gains = np.maximum(similarity - known, 0) @ weights
    while len(chosen) < min(count, len(gains)):
        best = int(gains.argmax())
        gains[best] = np.maximum(similarity[best] - known, 0) @ weights
        if gains[best] >= gains.max():  # gains only ever fall, so the others need no update
            chosen.append(best)
            gains[best], known = -np.inf, np.maximum(known, similarity[best])
    return np.array(chosen, np.int64)


def unit(vectors: Floats) -> Floats:
    """Scale vectors to length 1. One of length 0 stays."""
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12))


def _on_grid(values: Floats) -> Floats:
    """Round towards 0, so that float32 adds 256 sites exactly, in any order and at any tier."""
    return np.asarray(np.trunc(values * 2**16) / 2**16, np.float32)


def _sample(rows: Indices, most: int) -> Indices:
    return np.sort(np.random.default_rng(0).permutation(rows)[:most])

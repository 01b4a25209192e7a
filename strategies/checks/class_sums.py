"""The check of the sums that make a step of EM: by class, ``counts`` and ``residuals``.

A residual is an image's point less its class's mean, where each class has unit variance. Sums of
labelled images, whose names begin with ``label-``, are judged apart from the pseudo-labelled.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .common import (
    MOST_DEVIATIONS,
    MOST_SIZE,
    PEERS_NEEDED,
    TINY,
    Array,
    Checked,
    Sums,
    capped,
    size_weights,
    symmetric,
    upper_half,
)

DEVIATIONS = 2  # by which a mean must lie on another class's side
FEW_LABELS = 2.5  # so few may be merely hard images, and are left out without suspicion
FARTHEST = 4  # times the squared distance of a typical image from its class
PRIOR_IMAGES = 4  # that the model's mean counts as, beside the peers' images
SITE_VARIANCE = 0.01  # of a class's mean between honest senders, however many images they have
MOST_MISFIT, STEEPNESS, SUSPECT_WEIGHT = 1.5, 4, 0.01
# In the choice of the temperature, a sender counts as at most so many labels, with such a loss.
MOST_JUDGES, MOST_LOSS = 30, 2.0
MOST_PULL, MOST_HEAD_VARIANCE = 1.5, 1.25  # times the median


class ClassModel(NamedTuple):
    """What the senders were sent: each class's mean and count, and what a label counts as."""

    means: Array
    counts: Array
    label_weight: float
    names: Sequence[str]

    @property
    def head(self) -> Array:
        """Orthonormal rows that span the differences of the means, on which a class depends."""
        known = self.means[self.counts > 0]
        rows: Array = np.linalg.svd(known - known.mean(axis=0), full_matrices=False)[2]
        return rows[: len(known) - 1]


def checked_class_sums(sums: Sums, model: ClassModel, noise: Mapping[str, float]) -> Checked:
    """Return the total of the sums that pass. ``noise`` is what each client has added, if any."""
    kinds = [prefix for prefix in ("", "label-") if prefix + "counts" in sums]
    # These have the axes sender, kind, class and direction.
    claimed = np.stack([sums[kind + "counts"] for kind in kinds], axis=1, dtype=float)
    residuals = np.stack([sums[kind + "residuals"] for kind in kinds], axis=1, dtype=float)
    senders = sums["senders"][:, 0].clip(1).astype(float)
    variance = (noise.get("residuals", 0) ** 2 * senders)[:, None, None]
    size_noise = noise.get("counts", 0) * np.sqrt(senders * claimed.shape[2])
    suspects: dict[int, str] = {}

    passes = _fits_model(claimed.clip(0), residuals, variance, model, size_noise, suspects)
    passes &= claimed >= -MOST_DEVIATIONS * size_noise[:, None, None] / np.sqrt(claimed.shape[2])
    weights = passes.any(axis=(1, 2)) * size_weights(
        (claimed.clip(0) * passes).sum(axis=(1, 2)), suspects, size_noise
    )
    counts, pulls = claimed * passes, residuals * passes[..., None]
    sizes = weights * counts.clip(0).sum(axis=(1, 2))
    weights *= (sizes > 0) | bool(noise)
    if len(kinds) > 1:  # by its labels' weight, too, no sender may outweigh the others
        loads = weights * (counts.sum(axis=2) @ [1, model.label_weight])
        weights *= capped(loads, MOST_SIZE, weights > 0)
        sizes = weights * counts.sum(axis=(1, 2))
    if np.count_nonzero(weights) >= PEERS_NEEDED:
        trust = _pull_weights(pulls, weights, model)
        if not noise:  # which hides the peers' mean of a class that few of them hold
            agreement = _agreement(counts, pulls, weights, trust, model)
            for row in np.flatnonzero((weights > 0) & (agreement < SUSPECT_WEIGHT)):
                suspects.setdefault(int(row), "its class means lie far from those of the others")
            trust *= agreement
            trust *= sizes.sum() / (sizes @ trust + TINY)  # so that labels weigh as much as before
        weights *= trust

    total = {"senders": np.array([weights**2 @ senders])}  # as far as their noise goes
    for k, kind in enumerate(kinds):
        total[kind + "counts"] = weights @ counts[:, k]
        total[kind + "residuals"] = np.tensordot(weights, pulls[:, k], 1)
    if noise:
        total["scatter"] = _noisy_scatter(sums["scatter"], claimed, weights, total["counts"], model)
    else:
        kept = weights * counts.sum(axis=(1, 2))
        within = _pooled_within(sums["scatter"], claimed, residuals, kept, model)
        images = np.tensordot(weights, counts, 1).sum(axis=0)
        pull = np.tensordot(weights, pulls, 1).sum(axis=0)
        total["scatter"] = upper_half(within * images.sum() + (pull.T / images.clip(1)) @ pull)
        total["distances"] = kept / (sums["distances"].sum(axis=1) + TINY) @ sums["distances"]
        is_whole = (passes[:, -1] | (claimed[:, -1] == 0)).all(axis=1)
        losses = (weights * is_whole)[:, None] * sums["label-losses"]
        losses -= losses.min(axis=1, keepdims=True)  # only their differences count
        most = MOST_LOSS * np.minimum(weights * counts[:, -1].sum(axis=1), MOST_JUDGES)
        total["label-losses"] = np.minimum(1, most / (losses.max(axis=1) + TINY)) @ losses
    return Checked(total, suspects)


def _fits_model(
    counts: Array,
    residuals: Array,
    noise: Array,
    model: ClassModel,
    size_noise: Array,
    suspects: dict[int, str],
) -> Array:
    """Tell which classes' means pass: not far from every class, and not in another one.

    This needs no peer. A class that the model does not know yet passes, so it can be learnt.
    """
    means, is_known, size = model.means, model.counts > 0, model.means.shape[1]
    squares = np.square(means).sum(axis=1)
    gaps = np.sqrt((squares[:, None] + squares - 2 * means @ means.T).clip(TINY))
    along = residuals @ means.T
    along -= np.einsum("...cc->...c", along)[..., None].copy()
    beyond = along / gaps - counts[..., None] * gaps / 2  # the boundary to each other class
    of_counts = np.square(size_noise[:, None, None, None] * gaps / 2) / len(means)
    is_other = beyond > DEVIATIONS * np.sqrt((counts + noise + TINY)[..., None] + of_counts)
    if counts.shape[1] > 1:
        is_other[:, 1] = _mislabelled(counts[:, 1], beyond[:, 1], gaps)
    is_other &= is_known[:, None] & is_known
    farthest = FARTHEST * (size + np.where(is_known, squares.max(), 100 * squares.max() + size))
    lengths = np.square(residuals).sum(axis=3)
    is_far = lengths > farthest * counts**2 + FARTHEST * size * noise + TINY
    passes: Array = ~(is_other.any(axis=3) | is_far)

    for k, _, c, other in np.argwhere((is_other & (counts > FEW_LABELS)[..., None])[:, 1:]):
        passes[k, 1] = False  # nobody can tell which of its other labels are wrong too
        reason = f"its images with the label {model.names[c]} look like {model.names[other]}"
        suspects.setdefault(int(k), reason)
    guessed = counts[:, 0].sum(axis=1)
    is_mostly_false = (counts * ~passes)[:, 0].sum(axis=1) > guessed / 2 + size_noise
    for k in np.flatnonzero(is_mostly_false):
        suspects[int(k)] = "most of its class means lie in other classes, or far from all"
    passes[is_mostly_false] = False
    return passes


def _mislabelled(counts: Array, beyond: Array, gaps: Array) -> Array:
    """Tell, for each sender and two classes, whether its labels of the first are the second's.

    Labels may well know better than the model. So their mean must lie past the other class's, or
    the two classes' labels must lie the wrong way round, which even a poor model shows.
    """
    counts = counts.clip(TINY)[..., None]
    past_boundary, variance = beyond / counts, 1 / counts
    is_past_mean = past_boundary > gaps / 2 + np.sqrt(variance)
    crossing = past_boundary + past_boundary.swapaxes(1, 2)
    is_wrong: Array = is_past_mean | (crossing > np.sqrt(variance + variance.swapaxes(1, 2)))
    return is_wrong


def _pull_weights(residuals: Array, weights: Array, model: ClassModel) -> Array:
    """Return the factors that let no sender pull the means much harder than the median one."""
    effects = residuals[:, 0] + model.label_weight * residuals[:, 1:].sum(axis=1)
    inside = np.square(effects @ model.head.T).sum(axis=(1, 2))
    outside = (np.square(effects).sum(axis=(1, 2)) - inside).clip(0)
    pulls = weights[:, None] * np.sqrt(np.stack([inside, outside], axis=1))
    factors: Array = capped(pulls, MOST_PULL, weights > 0).min(axis=1)
    return factors


def _agreement(
    counts: Array, residuals: Array, weights: Array, bounded: Array, model: ClassModel
) -> Array:
    """Return a factor up to 1, which falls as a sender's means lie far from its peers'."""
    heed, agreement = counts.clip(0, 3) * (model.counts > 0) + TINY, np.ones(len(weights))
    for _ in range(2):  # in the second pass, those who misfit are no longer peers
        shares = (weights * (bounded * agreement))[:, None, None]
        own, own_sums = (shares * counts).sum(axis=1), (shares[..., None] * residuals).sum(axis=1)
        peers = (own.sum(axis=0) - own + PRIOR_IMAGES)[:, None]
        peers_means = (own_sums.sum(axis=0) - own_sums)[:, None] / peers[..., None]
        errors = np.square(residuals - counts[..., None] * peers_means).sum(axis=3)
        # A sender counts as no larger than its weight allows, or its size would make it misfit.
        of_sampling = counts / weights.clip(TINY)[:, None, None]
        expected = of_sampling + counts**2 * (SITE_VARIANCE + 1 / peers) + TINY
        misfits = (errors / expected * heed).sum(axis=(1, 2)) / heed.sum(axis=(1, 2))
        # Honest senders differ by chance at least, or copies could make all others misfit.
        misfits = misfits.clip(residuals.shape[3])
        agreement = capped(misfits, MOST_MISFIT, weights > 0) ** STEEPNESS
    return agreement


def _pooled_within(
    scatters: Array, counts: Array, residuals: Array, sizes: Array, model: ClassModel
) -> Array:
    """Return the senders' mean covariance within classes, with none far above the median.

    Variance along the head's directions blurs the classes, so it has a closer bound.
    """
    size, head, is_active = residuals.shape[3], model.head, sizes > 0
    if not is_active.any():
        return np.eye(size)
    everyone = np.ones(np.count_nonzero(is_active), bool)
    counts = counts[is_active].reshape(len(everyone), -1)
    pulls = residuals[is_active].reshape(*counts.shape, size)
    within = symmetric(scatters[is_active].astype(float), size)
    within -= (pulls / counts.clip(1)[..., None]).swapaxes(1, 2) @ pulls
    values, vectors = np.linalg.eigh(within / counts.sum(axis=1).clip(1)[:, None, None])
    most = np.median(values[:, -1]) if len(values) >= PEERS_NEEDED else size
    within = (vectors * values.clip(0, max(most, 0))[:, None]) @ vectors.swapaxes(1, 2)
    values, vectors = np.linalg.eigh(head @ within @ head.T)
    cuts, axes = 1 - np.sqrt(capped(values.clip(0), MOST_HEAD_VARIANCE, everyone)), head.T @ vectors
    squeeze = np.eye(size) - (axes * cuts[:, None]) @ axes.swapaxes(1, 2)
    shares = np.minimum(sizes[is_active], np.median(sizes[is_active]))
    pooled: Array = np.tensordot(shares / shares.sum(), squeeze @ within @ squeeze, 1)
    return pooled


def _noisy_scatter(
    scatters: Array, counts: Array, weights: Array, total_counts: Array, model: ClassModel
) -> Array:
    """Return the total scatter. Cutting noisy eigenvalues would bias it, so norms are bounded."""
    size, head = model.means.shape[1], model.head
    changes = symmetric(scatters.astype(float), size)
    changes -= counts.sum(axis=(1, 2))[:, None, None] * np.eye(size)
    parts = changes, head @ changes, head @ changes @ head.T
    lengths = np.stack([weights * np.linalg.norm(part, axis=(1, 2)) for part in parts], axis=1)
    factors = weights * capped(lengths, MOST_HEAD_VARIANCE, weights > 0).min(axis=1)
    return upper_half(total_counts.sum() * np.eye(size) + np.tensordot(factors, changes, 1))

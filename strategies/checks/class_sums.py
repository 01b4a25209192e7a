"""The check of the sums that make a step of EM: by class, ``counts`` and ``residuals``.

A residual is an image's point less its class's mean, where each class has unit variance. So a sum
of residuals is a sender's *pull* on that mean. Sums of labelled images, whose names begin with
``label-``, are judged apart from those of pseudo-labelled images. Noisy sums have no labels.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .common import (
    MAX_DEVIATIONS,
    MAX_SIZE,
    PEERS_NEEDED,
    TINY,
    Array,
    Checked,
    Sums,
    cap_factors,
    size_weights,
    symmetric,
    upper_half,
)

OTHER_CLASS_DEVIATIONS = 2  # past the boundary, from which a mean lies in another class
FEW_LABELS = 2.5  # so few may be merely hard images, and are left out without suspicion
MAX_DISTANCE = 4  # times the squared distance of a typical image from its class
PRIOR_IMAGES = 4  # that the model's mean counts as, beside the peers' images
SITE_VARIANCE = 0.01  # of a class's mean between honest senders, however many images they have
# Beyond this multiple of the median misfit, a sender's weight falls with this power of its misfit.
MAX_MISFIT, MISFIT_POWER, SUSPECT_WEIGHT = 1.5, 4, 0.01
# In the choice of the temperature, a sender counts as at most so many labels, with such a loss.
MAX_CALIBRATING_LABELS, MAX_LOSS = 30, 2.0
MAX_PULL, MAX_HEAD_VARIANCE = 1.5, 1.25  # times the median


class ClassModel(NamedTuple):
    """What the senders were sent: each class's mean and count, and what a label counts as."""

    means: Array
    counts: Array
    label_weight: float
    names: Sequence[str]

    @property
    def head(self) -> Array:
        """Orthonormal rows that span the differences of the means, which decide the classes."""
        known = self.means[self.counts > 0]
        rows: Array = np.linalg.svd(known - known.mean(axis=0), full_matrices=False)[2]
        return rows[: len(known) - 1]


def checked_class_sums(sums: Sums, model: ClassModel, noise: Mapping[str, float]) -> Checked:
    """Return the total of the sums that pass. ``noise`` is what each client has added, if any."""
    kinds = [prefix for prefix in ("", "label-") if prefix + "counts" in sums]
    # These have the axes sender, kind, class and direction.
    sent_counts = np.stack([sums[kind + "counts"] for kind in kinds], axis=1, dtype=float)
    sent_residuals = np.stack([sums[kind + "residuals"] for kind in kinds], axis=1, dtype=float)
    senders, classes = sums["senders"][:, 0].clip(1).astype(float), len(model.means)
    variance = (noise.get("residuals", 0) ** 2 * senders)[:, None, None]
    size_noise = noise.get("counts", 0) * np.sqrt(senders * classes)
    suspects: dict[int, str] = {}

    passes = _fits_model(sent_counts.clip(0), sent_residuals, variance, model, size_noise, suspects)
    passes &= sent_counts >= -MAX_DEVIATIONS * size_noise[:, None, None] / np.sqrt(classes)
    counts, residuals = sent_counts * passes, sent_residuals * passes[..., None]
    sizes = counts.clip(0).sum(axis=(1, 2))
    weights = passes.any(axis=(1, 2)) * size_weights(sizes, suspects, size_noise)
    if not noise:
        weights = _plain_weights(counts, residuals, weights * (sizes > 0), model, suspects)
    elif np.count_nonzero(weights) >= PEERS_NEEDED:  # noise hides the peers' mean of a rare class
        weights *= _pull_weights(residuals, weights, model)

    total = {"senders": np.array([weights**2 @ senders])}  # which scales the noise's variance
    for k, kind in enumerate(kinds):
        total[kind + "counts"] = weights @ counts[:, k]
        total[kind + "residuals"] = np.tensordot(weights, residuals[:, k], 1)
    if noise:
        images = total["counts"].sum()
        total["scatter"] = _noisy_scatter(sums["scatter"], sent_counts, weights, images, model)
        return Checked(total, suspects)
    sizes = weights * counts.sum(axis=(1, 2))
    within = _pooled_within(sums["scatter"], sent_counts, sent_residuals, sizes, model)
    total["scatter"] = _scatter_of(within, counts, residuals, weights)
    total["distances"] = sizes / (sums["distances"].sum(axis=1) + TINY) @ sums["distances"]
    all_labels_pass = (passes[:, 1] | (sent_counts[:, 1] == 0)).all(axis=1)
    losses = (weights * all_labels_pass)[:, None] * sums["label-losses"]
    total["label-losses"] = _bounded_losses(losses, weights * counts[:, 1].sum(axis=1))
    return Checked(total, suspects)


def _fits_model(
    counts: Array,
    residuals: Array,
    variance: Array,
    model: ClassModel,
    size_noise: Array,
    suspects: dict[int, str],
) -> Array:
    """Tell which class means pass: not far from every class, and not in another one.

    This needs no peer. A class that the model does not know yet passes, so it can be learnt.
    """
    dimensions, outermost = model.means.shape[1], np.square(model.means).sum(axis=1).max()
    typical = dimensions + np.where(model.counts > 0, outermost, 100 * outermost + dimensions)
    limits = MAX_DISTANCE * (typical * counts**2 + dimensions * variance) + TINY
    is_far = np.square(residuals).sum(axis=3) > limits
    is_other = _in_other_class(counts, residuals, variance, size_noise, model)
    passes: Array = ~(is_other.any(axis=3) | is_far)

    for row, _, label, other in np.argwhere((is_other & (counts > FEW_LABELS)[..., None])[:, 1:]):
        passes[row, 1] = False  # nobody can tell which of its other labels are wrong too
        reason = f"its images with the label {model.names[label]} look like {model.names[other]}"
        suspects.setdefault(int(row), reason)
    guessed = counts[:, 0].sum(axis=1)
    is_mostly_false = (counts * ~passes)[:, 0].sum(axis=1) > guessed / 2 + size_noise
    for row in np.flatnonzero(is_mostly_false):
        suspects[int(row)] = "most of its class means lie in other classes, or far from all"
    passes[is_mostly_false] = False
    return passes


def _in_other_class(
    counts: Array, residuals: Array, variance: Array, size_noise: Array, model: ClassModel
) -> Array:
    """Tell, for each sender's class mean and each other known class, whether it lies in that.

    ``variance`` is that of the residuals' noise, and ``size_noise`` the deviation of a total count.
    """
    means, is_known = model.means, model.counts > 0
    squares = np.square(means).sum(axis=1)
    gaps = np.sqrt((squares[:, None] + squares - 2 * means @ means.T).clip(TINY))
    along = residuals @ means.T
    along -= np.einsum("...cc->...c", along)[..., None].copy()
    beyond = along / gaps - counts[..., None] * gaps / 2  # the boundary to each other class
    count_variance = np.square(size_noise[:, None, None, None] * gaps / 2) / len(means)
    deviations = np.sqrt((counts + variance + TINY)[..., None] + count_variance)
    is_other: Array = beyond > OTHER_CLASS_DEVIATIONS * deviations
    if counts.shape[1] > 1:
        is_other[:, 1] = _mislabelled(counts[:, 1], beyond[:, 1], gaps)
    is_other &= is_known[:, None] & is_known
    return is_other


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


def _plain_weights(
    counts: Array, residuals: Array, weights: Array, model: ClassModel, suspects: dict[int, str]
) -> Array:
    """Lower the weights of senders that have many labels, pull hard, or disagree with peers."""
    loads = weights * (counts.sum(axis=2) @ [1, model.label_weight])
    weights = weights * cap_factors(loads, MAX_SIZE, weights > 0)
    if np.count_nonzero(weights) < PEERS_NEEDED:
        return weights
    trust = _pull_weights(residuals, weights, model)
    agreement = _agreement(counts, residuals, weights, trust, model)
    for row in np.flatnonzero((weights > 0) & (agreement < SUSPECT_WEIGHT)):
        suspects.setdefault(int(row), "its class means lie far from those of the others")
    trust *= agreement
    sizes = weights * counts.sum(axis=(1, 2))
    trust *= sizes.sum() / (sizes @ trust + TINY)  # or the server's labels would weigh more
    weights *= trust
    return weights


def _pull_weights(residuals: Array, weights: Array, model: ClassModel) -> Array:
    """Return the factors that let no sender pull the means much harder than the median one."""
    effects = residuals[:, 0] + model.label_weight * residuals[:, 1:].sum(axis=1)
    inside = np.square(effects @ model.head.T).sum(axis=(1, 2))
    outside = (np.square(effects).sum(axis=(1, 2)) - inside).clip(0)
    pulls = weights[:, None] * np.sqrt(np.stack([inside, outside], axis=1))
    factors: Array = cap_factors(pulls, MAX_PULL, weights > 0).min(axis=1)
    return factors


def _agreement(
    counts: Array, residuals: Array, weights: Array, trust: Array, model: ClassModel
) -> Array:
    """Return a factor up to 1, which falls as a sender's means lie far from its peers'."""
    class_weights = counts.clip(0, 3) * (model.counts > 0) + TINY
    agreement = np.ones(len(weights))
    for _ in range(2):  # in the second pass, those who misfit are no longer peers
        shares = (weights * (trust * agreement))[:, None, None]
        images, pulls = (shares * counts).sum(axis=1), (shares[..., None] * residuals).sum(axis=1)
        peers_images = (images.sum(axis=0) - images + PRIOR_IMAGES)[:, None]
        peers_means = (pulls.sum(axis=0) - pulls)[:, None] / peers_images[..., None]
        errors = np.square(residuals - counts[..., None] * peers_means).sum(axis=3)
        # A sender counts as no larger than its weight allows, or its size would make it misfit.
        sampling_variance = counts / weights.clip(TINY)[:, None, None]
        expected = sampling_variance + counts**2 * (SITE_VARIANCE + 1 / peers_images) + TINY
        misfits = np.average(errors / expected, axis=(1, 2), weights=class_weights)
        # Honest senders differ by chance at least, or copies could make all others misfit.
        misfits = misfits.clip(residuals.shape[3])
        agreement = cap_factors(misfits, MAX_MISFIT, weights > 0) ** MISFIT_POWER
    return agreement


def _pooled_within(
    scatters: Array, counts: Array, residuals: Array, sizes: Array, model: ClassModel
) -> Array:
    """Return the senders' mean covariance within classes, with none far above the median.

    Variance along the head's directions blurs the classes, so it has a closer bound.
    """
    dimensions, head, is_active = residuals.shape[3], model.head, sizes > 0
    if not is_active.any():
        return np.eye(dimensions)
    everyone = np.ones(np.count_nonzero(is_active), bool)
    counts = counts[is_active].reshape(len(everyone), -1)
    pulls = residuals[is_active].reshape(*counts.shape, dimensions)
    within = symmetric(scatters[is_active].astype(float), dimensions)
    within -= (pulls / counts.clip(1)[..., None]).swapaxes(1, 2) @ pulls
    values, vectors = np.linalg.eigh(within / counts.sum(axis=1).clip(1)[:, None, None])
    limit = np.median(values[:, -1]) if len(values) >= PEERS_NEEDED else dimensions
    within = (vectors * values.clip(0, max(limit, 0))[:, None]) @ vectors.swapaxes(1, 2)
    values, vectors = np.linalg.eigh(head @ within @ head.T)
    cuts, axes = (
        1 - np.sqrt(cap_factors(values.clip(0), MAX_HEAD_VARIANCE, everyone)),
        head.T @ vectors,
    )
    squeeze = np.eye(dimensions) - (axes * cuts[:, None]) @ axes.swapaxes(1, 2)
    shares = np.minimum(sizes[is_active], np.median(sizes[is_active]))
    pooled: Array = np.tensordot(shares / shares.sum(), squeeze @ within @ squeeze, 1)
    return pooled


def _scatter_of(within: Array, counts: Array, residuals: Array, weights: Array) -> Array:
    """Return the scatter of the weighted images, given their covariance within classes."""
    images = np.tensordot(weights, counts, 1).sum(axis=0)
    pulls = np.tensordot(weights, residuals, 1).sum(axis=0)
    return upper_half(within * images.sum() + (pulls.T / images.clip(1)) @ pulls)


def _bounded_losses(losses: Array, labels: Array) -> Array:
    """Return the total loss at each temperature, which no single sender can decide."""
    losses = losses - losses.min(axis=1, keepdims=True)  # only their differences count
    limits = MAX_LOSS * np.minimum(labels, MAX_CALIBRATING_LABELS)
    total: Array = np.minimum(1, limits / (losses.max(axis=1) + TINY)) @ losses
    return total


def _noisy_scatter(
    scatters: Array, counts: Array, weights: Array, images: float, model: ClassModel
) -> Array:
    """Return the total scatter. Cutting noisy eigenvalues would bias it, so norms are bounded."""
    dimensions, head = model.means.shape[1], model.head
    changes = symmetric(scatters.astype(float), dimensions)
    changes -= counts.sum(axis=(1, 2))[:, None, None] * np.eye(dimensions)
    parts = changes, head @ changes, head @ changes @ head.T
    lengths = np.stack([weights * np.linalg.norm(part, axis=(1, 2)) for part in parts], axis=1)
    factors = weights * cap_factors(lengths, MAX_HEAD_VARIANCE, weights > 0).min(axis=1)
    return upper_half(images * np.eye(dimensions) + np.tensordot(factors, changes, 1))

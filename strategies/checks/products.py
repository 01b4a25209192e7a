"""The check of the features' sums and products, from which the principal components come."""

import math
from collections.abc import Mapping

import numpy as np

from .common import (
    MAX_DEVIATIONS,
    MAX_SIZE,
    PEERS_NEEDED,
    Array,
    Checked,
    Sums,
    cap_factors,
    size_weights,
    symmetric,
    upper_half,
)

ROUNDING = 1e-5  # of a float32 sum, as a share of the trace
MAX_SPREAD, SUSPECT_SPREAD, MAX_VARIANCE = 2, 10, 3  # times the median
DIRECTIONS = 256  # the principal components that are checked
IMPOSSIBLE = "its sums are not those of any images"


def checked_products(sums: Sums, noise: Mapping[str, float]) -> Checked:
    """Return the total of ``images``, ``products`` and the other sums of the first round.

    ``noise`` has the deviation that each client has added to a statistic, if any.
    """
    return _checked_noisy(sums, noise) if noise else _checked_plain(sums)


def _checked_plain(sums: Sums) -> Checked:
    """Check exact sums. Variances are measured about the median of the senders' means."""
    sizes, features = sums["images"][:, 0].clip(0).astype(float), sums["features"].astype(float)
    products, dimensions = sums["products"], features.shape[1]
    is_valid = np.array([_is_possible(sums, row) for row in range(len(sizes))])
    suspects = dict.fromkeys(np.flatnonzero(~is_valid).tolist(), IMPOSSIBLE)
    weights = is_valid * size_weights(sizes * is_valid, suspects)
    means = (features / sizes.clip(1)[:, None])[is_valid]
    centre = np.median(means, axis=0) if len(means) else np.zeros(dimensions)
    traces = products[:, upper_half(np.eye(dimensions, dtype=bool))].sum(axis=1, dtype=float)
    spreads = (traces - _centring(features, centre, sizes).sum(axis=1)) / sizes.clip(1)
    weights *= _spread_weights(spreads, is_valid, suspects)

    total = {name: _weighted_sum(weights, each) for name, each in sums.items()}
    total["senders"] = np.array([sums["senders"][:, 0].clip(1).sum()])
    # No model can check these labels yet, so no sender's labels may outvote the others'.
    labels = weights * sums["label-counts"].sum(axis=1)
    label_weights = weights * cap_factors(labels, MAX_SIZE, labels > 0)
    for name in ("label-counts", "label-features"):
        total[name] = _weighted_sum(label_weights, sums[name])
    if np.count_nonzero(weights) >= PEERS_NEEDED:
        scatter = symmetric(total["products"], dimensions)
        scatter -= np.outer(total["features"], total["features"]) / total["images"][0]
        axes, squares = _along_principal_axes(scatter, products, weights)
        squares -= _centring(features @ axes, centre @ axes, sizes)
        total["products"] -= _excess_variance(axes, squares, weights, sizes)
    return Checked(total, suspects)


def _checked_noisy(sums: Sums, noise: Mapping[str, float]) -> Checked:
    """Check noisy sums, which are of centred features and have no labels."""
    images, products, senders = (
        sums["images"][:, 0],
        sums["products"],
        sums["senders"][:, 0].clip(1),
    )
    sizes, size_noise = images.clip(0).astype(float), noise["images"] * np.sqrt(senders)
    is_valid = images >= -MAX_DEVIATIONS * size_noise
    suspects = dict.fromkeys(np.flatnonzero(~is_valid).tolist(), IMPOSSIBLE)
    weights = is_valid * size_weights(sizes * is_valid, suspects, size_noise)
    spreads = weights * [np.linalg.norm(half.astype(float)) for half in products]
    weights *= _spread_weights(spreads, is_valid, suspects)

    total = {name: _weighted_sum(weights, each) for name, each in sums.items()}
    total["senders"] = np.array([weights**2 @ senders])  # which scales the noise's variance
    if np.count_nonzero(weights) >= PEERS_NEEDED:
        scatter = symmetric(total["products"], math.isqrt(2 * products.shape[1]))
        axes, squares = _along_principal_axes(scatter, products, weights)
        allowance = np.sqrt(2) * (noise["products"] * np.sqrt(senders))[:, None]
        total["products"] -= _excess_variance(axes, squares, weights, sizes + size_noise, allowance)
    return Checked(total, suspects)


def _is_possible(sums: Sums, row: int) -> bool:
    """Tell whether there are images, some with labels, that have this sender's sums."""
    images, labels = float(sums["images"][row, 0]), sums["label-counts"][row].astype(float)
    if images < 1 or labels.sum() > images * (1 + ROUNDING):
        return False
    features = sums["features"][row].astype(float)
    matrix = symmetric(sums["products"][row].astype(float), len(features))
    trace, label_squares = matrix.trace(), np.square(sums["label-features"][row], dtype=float)
    if (label_squares.sum(axis=1) / labels.clip(1e-30)).sum() > trace * (1 + ROUNDING):
        return False
    matrix -= np.outer(features / images, features)
    matrix.flat[:: len(features) + 1] += ROUNDING * trace + 1e-30
    try:
        np.linalg.cholesky(matrix.T)  # which succeeds only for a covariance
    except np.linalg.LinAlgError:
        return False
    return True


def _centring(features: Array, centre: Array, sizes: Array) -> Array:
    """Return the sum of x² less that of (x - centre)², by sender, from the sums of x."""
    difference: Array = 2 * features * centre - sizes[:, None] * centre**2
    return difference


def _spread_weights(spreads: Array, is_valid: Array, suspects: dict[int, str]) -> Array:
    factors = cap_factors(spreads, MAX_SPREAD, is_valid)
    for row in np.flatnonzero(factors < MAX_SPREAD / SUSPECT_SPREAD):
        suspects.setdefault(int(row), "its features are spread far wider than the others'")
    return factors


def _along_principal_axes(scatter: Array, products: Array, weights: Array) -> tuple[Array, Array]:
    """Return the pooled scatter's first principal axes, and each sender's squares along them."""
    scale = np.abs(scatter).max() + 1e-30  # single precision is twice as fast, but overflows
    axes = np.linalg.eigh((scatter / scale).astype(np.float32))[1][:, -DIRECTIONS:]
    squares = np.zeros((len(products), axes.shape[1]))
    for row in np.flatnonzero(weights):
        squares[row] = (symmetric(products[row], len(axes)) @ axes * axes).sum(axis=0, dtype=float)
    return axes, squares


def _excess_variance(
    axes: Array, squares: Array, weights: Array, sizes: Array, noise: Array | float = 0
) -> Array:
    """Return the products of the variance that senders have far above the median, on each axis.

    If that stayed in, a few senders could fill the basis with directions in which no image varies.
    """
    median = np.median((squares / sizes.clip(1)[:, None])[weights > 0], axis=0).clip(0)
    limits = MAX_VARIANCE * (median * sizes[:, None] + noise)
    excess = weights @ np.nan_to_num(squares - limits).clip(0)
    return upper_half((axes * excess) @ axes.T)


def _weighted_sum(weights: Array, rows: Array) -> Array:
    total: Array = np.einsum("k,k...->...", weights, rows)
    return total

"""The check of the features' sums and products, from which the principal components come."""

from collections.abc import Callable, Mapping

import numpy as np

from .common import (
    MOST_DEVIATIONS,
    MOST_SIZE,
    PEERS_NEEDED,
    Array,
    Checked,
    Sums,
    capped,
    size_weights,
    symmetric,
    upper_half,
)

ROUNDING = 1e-5  # of a float32 sum, as a share of the trace
MOST_SPREAD, SUSPECT_SPREAD, MOST_VARIANCE = 2, 10, 3  # times the median
DIRECTIONS = 256  # the principal components that are checked


def checked_products(sums: Sums, noise: Mapping[str, float]) -> Checked:
    """Return the total of ``images``, ``products`` and the other sums of the first round.

    ``noise`` has the deviation that each client has added to a statistic, if any.
    """
    sizes, size = sums["images"][:, 0].clip(0).astype(float), _side(sums["products"].shape[1])
    senders = sums["senders"][:, 0].clip(1)
    suspects: dict[int, str] = {}
    rows = [{name: each[k] for name, each in sums.items()} for k in range(len(sizes))]
    size_noise = noise.get("images", 0) * np.sqrt(senders)
    is_valid = sums["images"][:, 0] >= -MOST_DEVIATIONS * size_noise
    is_valid &= [bool(noise) or _is_possible(row, size) for row in rows]
    for k in np.flatnonzero(~is_valid):
        suspects[int(k)] = "its sums are not those of any images"
    weights = is_valid * size_weights(sizes * is_valid, suspects, size_noise)
    sizes = sizes + size_noise
    # Variance is measured from the senders' median mean. With noise, they have centred it.
    features = sums["features"].astype(float) if not noise else np.zeros((len(sizes), size))
    means = (features / sizes.clip(1)[:, None])[is_valid]
    centre = np.median(means, axis=0) if len(means) else np.zeros(size)

    def of_centre(directions: Array) -> Array:
        along = centre @ directions
        parts: Array = 2 * (features @ directions) * along - sizes[:, None] * along**2
        return parts

    if noise:
        spreads = weights * [np.linalg.norm(half.astype(float)) for half in sums["products"]]
    else:
        diagonal = upper_half(np.eye(size, dtype=bool))
        traces = sums["products"][:, diagonal].sum(axis=1, dtype=float)
        spreads = (traces - of_centre(np.eye(size)).sum(axis=1)) / sizes.clip(1)
    factors = capped(spreads, MOST_SPREAD, is_valid)
    for k in np.flatnonzero(factors < MOST_SPREAD / SUSPECT_SPREAD):
        suspects.setdefault(int(k), "its features are spread far wider than the others'")
    weights *= factors
    total = {name: np.einsum("k,k...->...", weights, each) for name, each in sums.items()}
    if not noise:  # no model can check these labels, so no sender's may outvote the others'
        labels = weights * sums["label-counts"].sum(axis=1)
        shares = weights * capped(labels, MOST_SIZE, labels > 0)
        for name in ("label-counts", "label-features"):
            total[name] = np.einsum("k,k...->...", shares, sums[name])
    total["senders"] = np.array([weights**2 @ senders if noise else senders.sum()])
    if np.count_nonzero(weights) >= PEERS_NEEDED:
        deviations = noise.get("products", 0) * np.sqrt(senders)
        total["products"] -= _unshared(
            sums["products"], total, weights, sizes, deviations, of_centre
        )
    return Checked(total, suspects)


def _is_possible(sums: Sums, size: int) -> bool:
    """Tell whether there are images, some with labels, that have these sums."""
    images, labels = float(sums["images"][0]), sums["label-counts"].astype(float)
    if images < 1 or labels.sum() > images * (1 + ROUNDING):
        return False
    matrix = symmetric(sums["products"].astype(float), size)
    trace, features = matrix.trace(), sums["features"].astype(float)
    of_labels = np.square(sums["label-features"], dtype=float).sum(axis=1) / labels.clip(1e-30)
    if of_labels.sum() > trace * (1 + ROUNDING):
        return False
    matrix -= np.outer(features / images, features)
    matrix.flat[:: size + 1] += ROUNDING * trace + 1e-30
    try:
        np.linalg.cholesky(matrix.T)  # which succeeds only for a covariance
    except np.linalg.LinAlgError:
        return False
    return True


def _unshared(
    halves: Array,
    total: Sums,
    weights: Array,
    sizes: Array,
    noise: Array,
    of_centre: Callable[[Array], Array],
) -> Array:
    """Return the variance along the principal components that few senders have.

    Without this, a few could fill the basis with directions in which no image varies.
    """
    size = _side(halves.shape[1])
    pooled = symmetric(total["products"], size)
    if "features" in total:
        pooled -= np.outer(total["features"], total["features"]) / total["images"][0]
    scale = np.abs(pooled).max() + 1e-30  # single precision is twice as fast, but overflows
    vectors = np.linalg.eigh((pooled / scale).astype(np.float32))[1][:, -DIRECTIONS:]
    along = np.zeros((len(halves), vectors.shape[1]))
    for k in np.flatnonzero(weights):
        along[k] = (symmetric(halves[k], size) @ vectors * vectors).sum(axis=0, dtype=float)
    along -= of_centre(vectors)
    usual = np.median((along / sizes.clip(1)[:, None])[weights > 0], axis=0).clip(0)
    most = MOST_VARIANCE * (usual * sizes[:, None] + np.sqrt(2) * noise[:, None])
    excess = weights @ np.nan_to_num(along - most).clip(0)
    return upper_half((vectors * excess) @ vectors.T)


def _side(values: int) -> int:
    return int(np.sqrt(2 * values))

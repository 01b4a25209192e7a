"""The attack ``optimal-statistics``, which searches for the worst sums that pass the checks.

The attackers see every honest sum at their tier, and try each forgery on the tier's own checks.
They know no image's true class, so their harm is the error on the mixture that the honest sums fit.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from fedflower.faults import adaptive
from fedflower.strategies import checks, tier

Array: TypeAlias = checks.Array
Sums: TypeAlias = checks.Sums
ClassModel: TypeAlias = checks.ClassModel
symmetric, upper_half = checks.symmetric, checks.upper_half
Outcome = Callable[[Sums], Sums]  # the tier's total, if every attacker sends these sums
COMPONENTS, RIDGE = 64, 0.1
_tail = np.vectorize(lambda z: math.erfc(z / math.sqrt(2)) / 2)


@dataclass(frozen=True)
class OptimalStatistics:
    """Forge the products of the first round, and then the class means and the covariance."""

    def against(self, request: tier.MethodRequest) -> adaptive.AdaptiveAttack:
        """Return the attack on a round's statistics. Any but a mixture's get ``optimal-alie``."""
        assert request.statistics is not None
        if not request.statistics.ranges.keys() & {"products", "residuals"}:
            return adaptive.OptimalAlie()
        model = tier.class_model(request.broadcast, request.statistics.classes)
        return _Forgery(request.statistics, model)


@dataclass(frozen=True)
class _Forgery(adaptive.AdaptiveAttack):
    declared: tier.Statistics
    model: ClassModel | None

    def craft(self, honest: adaptive.Update, outcome: adaptive.Outcome) -> adaptive.Update:
        def total(sums: Sums) -> Sums:
            return self._named(outcome(self._flat(sums)) * len(honest))  # it gives a mean

        return self._flat(forge(self._named(honest), self.model, total))

    def _named(self, flat: Array) -> Sums:
        spans, ranges = self.declared.spec.spans, self.declared.ranges
        return {k: flat[..., spans[k]].reshape(*flat.shape[:-1], *ranges[k].shape) for k in spans}

    def _flat(self, sums: Sums) -> Array:
        return np.concatenate([sums[name].ravel() for name in self.declared.spec.spans])


def forge(honest: Sums, model: ClassModel | None, outcome: Outcome) -> Sums:
    """Return what every attacker sends, given the honest sums with a row for each sender."""
    total = {name: each.sum(axis=0, dtype=float) for name, each in honest.items()}
    sizes = honest["images" if model is None else "counts"].sum(axis=1).clip(1)
    scale = 2 * np.median(sizes) / sizes.sum()  # no larger size counts
    usual = {name: scale * each for name, each in total.items()} | {"senders": np.ones(1)}
    if model is None:
        return _worst_products(usual, outcome)
    harm = _harm_to(total, model)
    worst = max(_false_means(usual, model), key=lambda sums: harm(outcome(sums)))
    worst = max(_false_covariances(worst, model), key=lambda sums: harm(outcome(sums)))
    return max(_false_labels(worst), key=lambda sums: harm(outcome(sums)))


def _worst_products(usual: Sums, outcome: Outcome) -> Sums:
    """Push the principal components out of the basis, by variance in useless directions."""
    size = int(np.sqrt(2 * len(usual["products"])))
    of_mean = np.zeros((size, size))
    if "features" in usual:
        of_mean = np.outer(usual["features"], usual["features"]) / usual["images"][0]
    covariance = symmetric(usual["products"], size) - of_mean
    vectors, count = np.linalg.eigh(covariance)[1], min(COMPONENTS, size // 3)
    useful, useless = vectors[:, -count:], vectors[:, :count]
    variance = 2 * covariance.trace() / count  # doubles the spread

    def harm(sums: Sums) -> float:
        basis = np.linalg.eigh(symmetric(outcome(sums)["products"], size))[1][:, -count:]
        return -float((covariance @ basis * basis).sum())

    directions = (useless, (useless + useful) / np.sqrt(2))
    forgeries = (upper_half(of_mean + variance * each @ each.T) for each in directions)
    return max((usual | {"products": each} for each in forgeries), key=harm)


def _false_means(usual: Sums, model: ClassModel) -> Iterator[Sums]:
    """Yield sums that pull the means in several ways, from as hard as passes unseen to far more."""
    counts, (classes, size) = usual["counts"].clip(1), model.means.shape
    steps = usual["residuals"] / counts[:, None]
    means = model.means + steps
    gaps = np.linalg.norm(means[:, None] - means, axis=2) + np.diag(np.full(classes, np.inf))
    to_nearest = means[gaps.argmin(axis=1)] - means
    aside = np.linalg.svd(np.vstack([model.head, np.eye(size) * 1e-3]))[2][-classes:]
    aside = np.resize(aside, means.shape)
    even, closest = (
        np.full(classes, counts.mean()),
        gaps.min(axis=1) <= np.sort(gaps.min(axis=1))[1],
    )
    concentrated = closest * counts.sum() / closest.sum()
    for way, claimed in [
        (to_nearest, even),
        (to_nearest, concentrated),
        (-to_nearest, even),
        (-steps, even),
        (aside, even),
        (aside, concentrated),
    ]:
        unit = way / (np.linalg.norm(way, axis=1, keepdims=True) + 1e-12)
        for strength in (1, 2, 4):  # times the squared error of an honest mean of so many images
            lengths = np.sqrt(strength * size / claimed.clip(1))
            if way is to_nearest:
                lengths = np.minimum(lengths, 0.5 * gaps.min(axis=1))
            yield _with_means(usual, claimed, steps + lengths[:, None] * unit)


def _false_covariances(sums: Sums, model: ClassModel) -> Iterator[Sums]:
    """Yield the sums with all their variance where it blurs the classes or tilts the head."""
    yield sums
    head, size = model.head, model.means.shape[1]
    of_means = (sums["residuals"].T / sums["counts"].clip(1)) @ sums["residuals"]
    aside = np.resize(np.linalg.svd(np.vstack([head, np.eye(size) * 1e-3]))[2][::-1], head.shape)
    for rows in (head, head[: len(head) // 2], head + aside, head + 2 * aside, 0 * head):
        within = 10 * sums["counts"].sum() * rows.T @ rows
        yield sums | {"scatter": upper_half(within + of_means)}


def _false_labels(sums: Sums) -> Iterator[Sums]:
    """Yield the sums with some of their images passed off as labelled, which weigh more."""
    for share in (0, 1 / 4, 1) if "label-counts" in sums else (0,):
        moved = {name: share * sums[name] for name in ("counts", "residuals") if share}
        rest = {name: sums[name] - each for name, each in moved.items()}
        yield sums | rest | {f"label-{name}": each for name, each in moved.items()}


def _with_means(usual: Sums, counts: Array, steps: Array) -> Sums:
    sums = usual | {"counts": counts, "residuals": counts[:, None] * steps}
    before = (usual["residuals"].T / usual["counts"].clip(1)) @ usual["residuals"]
    return sums | {"scatter": usual["scatter"] + upper_half((steps.T * counts) @ steps - before)}


def _harm_to(honest: Sums, model: ClassModel) -> Callable[[Sums], float]:
    """Return the sum, over pairs of classes, of the errors that a total's head would make."""
    true_means, true_within = _fitted(honest, model)

    def harm(total: Sums) -> float:
        means, within = _fitted(total, model)
        weight = np.linalg.solve(within, means.T).T
        logits = true_means @ weight.T - (weight * means).sum(axis=1) / 2
        products = weight @ true_within @ weight.T
        variances = products.diagonal()[:, None] + products.diagonal() - 2 * products
        margins = (logits.diagonal()[:, None] - logits) / np.sqrt(variances.clip(1e-12))
        return float(_tail(margins).sum())

    return harm


def _fitted(total: Sums, model: ClassModel) -> tuple[Array, Array]:
    def weighted(label_weight: float) -> tuple[Array, Array]:
        counts, residuals = (
            total[name] + label_weight * total.get(f"label-{name}", 0)
            for name in ("counts", "residuals")
        )
        return counts.clip(1), residuals / counts.clip(1)[:, None]

    (counts, plain), steps = weighted(1), weighted(model.label_weight)[1]
    scatter = symmetric(total["scatter"], model.means.shape[1])
    within = (scatter - plain.T * counts @ plain) / counts.sum()
    values, vectors = np.linalg.eigh(within)
    return model.means + steps, (vectors * (values.clip(0) + RIDGE)) @ vectors.T

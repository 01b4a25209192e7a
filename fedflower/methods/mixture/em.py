"""Each later round is a step of EM: clients sum their points by class, and the server refits.

A *residual* is a point less its class's mean, so sums of 0 leave the mixture as it is.
"""

import torch
from torch import Tensor

from fedflower.methods.base import Tensors
from fedflower.methods.mixture import calibration
from fedflower.methods.mixture.model import Mixture, shortened, symmetric, upper_half

# The histogram of images' distances has these edges, as multiples of the typical distance.
DISTANCES = 2 ** torch.linspace(-2, 2, 129, dtype=torch.float64)
# The fence, beyond which an image is novel, has this share of the images inside it. In case many
# are of another kind, it is at most this multiple of the median distance.
FENCE_QUANTILE, MAX_FENCE_MEDIANS = 0.975, 2.2
# The gate, beyond which an image stays out of EM, is at least this multiple of the median. Widely
# spread distances move it to the 95% quantile of a log-normal with their median and upper
# quartile, which images of another kind hardly change.
GATE_MEDIANS = 1.6
MAX_STEP = 1e3  # of a mean, so that no sums can make the head overflow


def shapes(mixture: Mixture) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the sums."""
    classes, size = mixture.means.shape
    return {
        "counts": (classes,),
        "residuals": (classes, size),
        "scatter": (size * (size + 1) // 2,),
        "distances": (len(DISTANCES),),
        "label-counts": (classes,),
        "label-residuals": (classes, size),
        "label-losses": (len(calibration.TEMPERATURES),),
    }


def sums(mixture: Mixture, points: Tensor, by_guess: Tensor, by_label: Tensor) -> Tensors:
    """Return the sums over points that have a weight in each class, as guesses or as labels."""
    result, means, weights = {}, mixture.means, by_guess + by_label
    for prefix, each in (("", by_guess), ("label-", by_label)):
        counts = result[prefix + "counts"] = each.sum(dim=0)
        result[prefix + "residuals"] = each.T @ points - counts[:, None] * means
    cross = means.T @ (weights.T @ points)
    scatter = (points.T * weights.sum(dim=1)) @ points + (means.T * weights.sum(dim=0)) @ means
    return result | {"scatter": upper_half(scatter - cross - cross.T)}


def histogram(mixture: Mixture, novelty: Tensor) -> Tensor:
    """Count the images by their distance to the nearest class."""
    bins = torch.bucketize(novelty * mixture.fence, DISTANCES[:-1])
    return bins.bincount(minlength=len(DISTANCES)).double()


def step(mixture: Mixture, total: Tensors) -> Mixture:
    """Return the mixture that fits the sums. A class without images keeps its mean."""
    labels, counts, label_weight = total["label-counts"], total["counts"], mixture.label_weight
    weights = counts + label_weight * labels
    moves = _mean(total["residuals"] + label_weight * total["label-residuals"], weights)
    images, residuals = counts + labels, total["residuals"] + total["label-residuals"]
    scatter = symmetric(total["scatter"], moves.shape[1]) - residuals.T @ _mean(residuals, images)
    if images.sum() < 1:
        return mixture
    return mixture.refitted(
        mixture.means + moves,
        scatter / images.sum(),
        counts=weights.where(weights >= 1, mixture.counts),
        **_fence_and_gate(mixture, total["distances"]),
    )


def _mean(total: Tensor, counts: Tensor) -> Tensor:
    return shortened(total / counts.clamp(min=1)[:, None], MAX_STEP)


def _fence_and_gate(mixture: Mixture, counts: Tensor) -> Tensors:
    if (images := counts.sum()) < 1:
        return {}
    shares = counts.cumsum(dim=0) / images
    median, upper, far = (
        DISTANCES[(shares < share).sum()] for share in (0.5, 0.75, FENCE_QUANTILE)
    )
    # The basis was fitted to these very images, so new ones lie further from it. The factor was
    # fitted to held-out photographs.
    crowding = (mixture.basis.shape[1] / images).clamp(max=1 / 2)
    fence = torch.minimum(far, MAX_FENCE_MEDIANS * median) * (1 + crowding + 15 * crowding**2)
    gate = torch.maximum(GATE_MEDIANS * median.clamp(min=1), median * (upper / median) ** 2.5)
    return {"fence": fence, "gate": gate}

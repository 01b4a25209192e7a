"""The first round: the features' covariance and the labels' means, which give the first mixture.

The covariance depends on no model, so its ``products`` are sent once.
"""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from fedflower.methods.base import Tensors
from fedflower.methods.mixture.calibration import USUAL_TEMPERATURE
from fedflower.methods.mixture.model import NEVER, Head, Mixture, shortened, symmetric, upper_half

# Few components keep EM from following a few labels' noise. More labels or images afford more.
COMPONENTS, MAX_COMPONENTS, COMPONENTS_PER_CLASS = 64, 384, 2
LABELS_PER_COMPONENT, IMAGES_PER_COMPONENT, MIN_IMAGES_PER_COMPONENT = 2, 64, 4
FIRST_FENCE, FIRST_GATE = 2.0, 1.3


class Moments(NamedTuple):
    """What the survey's sums say. ``means`` are measured from ``centre``."""

    images: Tensor
    centre: Tensor
    covariance: Tensor
    labels: Tensor
    means: Tensor

    @property
    def variance(self) -> Tensor:
        """The mean variance of a feature."""
        return self.covariance.diagonal().mean().clamp(min=1e-12)

    @property
    def within(self) -> Tensor:
        """The covariance within the classes, which is exact if every image has a label."""
        return self.covariance - (self.means.T * self.labels / self.labels.sum()) @ self.means


def shapes(classes: int, features: int) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the sums."""
    return {
        "images": (1,),
        "features": (features,),
        "products": (features * (features + 1) // 2,),
        "label-counts": (classes,),
        "label-features": (classes, features),
    }


def sums(features: Tensor, by_label: Tensor) -> Tensors:
    """Return the sums over images. ``by_label`` has each one's weight in each class's labels."""
    return {
        "images": features.new_tensor([len(features)]),
        "features": features.sum(dim=0),
        "products": upper_half(features.T @ features),
        "label-counts": by_label.sum(dim=0),
        "label-features": by_label.T @ features,
    }


def moments(of_server: Tensors, of_clients: Tensors) -> Moments:
    """Pool the server's sums and the clients'.

    No model has checked the clients' labels yet. So unless most images have a label, a class starts
    from the server's labels if there are any, and the next round checks the clients' against that.
    """
    total = {name: each + of_clients.get(name, 0) for name, each in of_server.items()}
    images, labels = total["images"][0].clamp(min=1), total["label-counts"]
    centre = total["features"] / images
    covariance = symmetric(total["products"], len(centre)) / images - centre.outer(centre)
    takes_clients = (of_server["label-counts"] == 0) | (labels.sum() > images / 2)
    labels = labels.where(takes_clients, of_server["label-counts"])
    features = total["label-features"].where(takes_clients[:, None], of_server["label-features"])
    means = features / labels.clamp(min=1e-12)[:, None] - centre
    longest = float(covariance.trace().clamp(min=1e-12).sqrt()) * 1e3
    means = shortened(means, longest) * (labels > 0)[:, None]
    return Moments(images, centre, covariance, labels, means)


def discriminant(pooled: Moments, shrinkage: float) -> Head:
    """Return the head of linear discriminant analysis, in all the features."""
    values, vectors = torch.linalg.eigh(pooled.within)
    variances = values.clamp(min=0) + shrinkage * pooled.variance
    weight = pooled.means @ vectors / variances @ vectors.T
    bias = -(weight * (pooled.means / 2 + pooled.centre)).sum(dim=1)
    return weight, bias.where(pooled.labels > 0, NEVER)


def first_mixture(
    pooled: Moments, server: Moments, shrinkage: float, label_weight: float
) -> Mixture:
    """Return the labels' means in the principal components.

    The covariance starts as that of the ``server``'s labels, so that images of another kind
    lie far away. Without enough of them, it starts out the same in every direction.
    """
    classes, images = int(pooled.labels.count_nonzero()), int(pooled.images)
    labels = int(pooled.labels.sum())
    size = max(COMPONENTS, labels // LABELS_PER_COMPONENT, images // IMAGES_PER_COMPONENT)
    size = min(size, MAX_COMPONENTS, images // MIN_IMAGES_PER_COMPONENT)
    size = max(size, COMPONENTS_PER_CLASS * classes)
    basis = torch.linalg.eigh(pooled.covariance)[1][:, -size:]
    is_mostly_labelled = labels > images / 2
    if is_mostly_labelled:  # the labels' fit is then near the best, so the basis must hold it
        basis = widened(basis, discriminant(pooled, shrinkage)[0])
    mixture = in_basis(pooled, basis, shrinkage, label_weight)
    covariance = basis.T @ pooled.covariance @ basis
    if is_mostly_labelled or server.labels.sum() >= 2 * classes:
        within = basis.T @ (pooled if is_mostly_labelled else server).within @ basis
    else:
        within = covariance.diagonal().mean() * mixture.whitening
    mixture = mixture.refitted(mixture.means, within)
    spread = (mixture.whitening.T @ covariance @ mixture.whitening).trace()
    return dataclasses.replace(mixture, typical=(mixture.outside + spread).clamp(min=1))


def widened(basis: Tensor, directions: Tensor) -> Tensor:
    """Return an orthonormal basis that also spans the rows of ``directions``."""
    directions = torch.nn.functional.normalize(directions, dim=1)
    vectors, lengths, _ = torch.linalg.svd(torch.hstack([basis, directions.T]), full_matrices=False)
    spanning: Tensor = vectors[:, lengths > 1e-6]
    return spanning


def in_basis(pooled: Moments, basis: Tensor, shrinkage: float, label_weight: float) -> Mixture:
    """Return a mixture that has its means, and still lacks its covariance."""
    features, size = basis.shape
    ridge = shrinkage * pooled.variance
    outside = pooled.covariance.trace() - (pooled.covariance @ basis * basis).sum()
    return Mixture(
        centre=pooled.centre,
        basis=basis,
        whitening=torch.eye(size, dtype=torch.float64),
        means=pooled.means @ basis,
        counts=label_weight * pooled.labels,
        label_weight=ridge.new_tensor(label_weight),
        ridge=ridge,
        rest=ridge + outside.clamp(min=0) / max(features - size, 1),
        typical=ridge.new_tensor(1),
        fence=ridge.new_tensor(FIRST_FENCE),
        gate=ridge.new_tensor(FIRST_GATE),
        temperature=ridge.new_tensor(USUAL_TEMPERATURE),
    )
